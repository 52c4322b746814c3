"""Fixtures for jobs on several hosts."""

import contextlib

import pytest
from namespaces import Network, enter, obstacle


@pytest.fixture
def make_network(tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(
            contextlib.closing(Network(tmp_path, *args, **kwargs))
        )


@pytest.fixture
def on_hosts(cluster):
    """Makes a puppet on each of the given hosts of a network."""

    def spawn(network, *numbers):
        puppets = cluster.spawn(len(numbers))
        for puppet, number in zip(puppets, numbers, strict=True):
            puppet.run(enter, network.hosts[number].pid)
            puppet.setenv(GRADWIRE_INTERFACE=None)
        return puppets

    return spawn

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
    """Makes a process on each of the given hosts of a network."""

    def spawn(network, *numbers):
        processes = cluster.spawn(len(numbers))
        for process, number in zip(processes, numbers, strict=True):
            process.run(enter, network.hosts[number].pid)
            process.setenv(GRADWIRE_INTERFACE=None)
        return processes

    return spawn

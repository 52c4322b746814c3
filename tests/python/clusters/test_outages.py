"""A cable is pulled: for good, or for less than the failure timeout."""

import time
from pathlib import Path

import pytest
import torch
from puppets import await_nothing_held, echo, finish_all, join_all, shut_down

from gradwire import WorkerLost, autograd, rpc

MASTER = "tcp://master:29500"


def gradient_through(name):
    leaf = torch.ones(1 << 20, requires_grad=True)
    with autograd.context():
        rpc.rpc_sync(name, torch.mul, (leaf, 3)).sum().backward()
    return leaf.grad.unique().tolist()


def test_a_partition_loses_the_other_side_and_each_side_goes_on(make_network, on_hosts):
    network = make_network(3)
    workers = join_all(on_hosts(network, 0, 1, 2, 2), init_method=MASTER, failure_timeout=2)
    w0, w1, w2, _ = workers
    assert w0.run(gradient_through, "w2") == [3]
    network.cut(2)
    # A call that outlived the failure timeout by half would end in CallTimeout instead.
    for caller, callee in [(w0, "w2"), (w2, "w0"), (w1, "w3")]:
        caller.begin(rpc.rpc_sync, callee, echo, (1,), timeout=3)
    for caller in (w0, w2, w1):
        with pytest.raises(WorkerLost, match="silent for the failure timeout of 2000 ms"):
            caller.finish()
    assert w0.run(gradient_through, "w1") == w2.run(gradient_through, "w3") == [3]
    await_nothing_held(*workers)
    shut_down(*workers)


def test_a_shorter_outage_heals_open_links_and_those_that_are_dialled_in_it(make_network, on_hosts):
    network = make_network(3)
    workers = join_all(on_hosts(network, 0, 1, 2), init_method=MASTER)
    w0, w1, w2 = workers
    assert w0.run(gradient_through, "w2") == [3]
    network.cut(2)
    w0.begin(gradient_through, "w2")
    w1.begin(gradient_through, "w2")
    time.sleep(4)  # the fault itself; after 3 s the kernel reports that there is no route
    assert w0.is_busy()
    assert w1.is_busy()
    network.mend(2)
    assert finish_all([w0, w1]) == [[3], [3]]
    await_nothing_held(*workers)
    shut_down(w0, w1, w2)


@pytest.mark.skipif(
    not Path("/proc/sys/net/ipv4/tcp_rto_max_ms").exists(),
    reason="this kernel cannot limit the pause between TCP's tries",
)
def test_an_outage_heals_that_ends_while_tcp_would_pause_past_the_timeout(make_network, on_hosts):
    network = make_network(2)
    w0, w1 = join_all(on_hosts(network, 0, 1), init_method=MASTER, failure_timeout=12)
    w0.call("w1", echo, 1)
    network.cut(1)
    w0.begin_call("w1", echo, 2)
    w1.begin_call("w0", echo, 3)
    time.sleep(8)  # the fault itself; left alone, TCP tries after about 6.5 s and then 13 s
    network.mend(1)
    assert finish_all([w0, w1]) == [2, 3]

"""A cable is pulled: for good, or for less than the failure timeout."""

import time
from pathlib import Path

import pytest
import torch
from namespaces import MASTER

from callees import echo
from gradwire import WorkerLost, autograd, rpc
from worker_process import await_nothing_held, finish_all, join_all, shut_down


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
    # After 3 s the kernel reports that there is no route. Left alone, TCP tries after about 6.5 s
    # and then 13 s, which is too late here, but only newer kernels can limit that pause.
    can_limit_pause = Path("/proc/sys/net/ipv4/tcp_rto_max_ms").exists()
    network = make_network(4)
    workers = join_all(on_hosts(network, 0, 1, 2, 3), init_method=MASTER, failure_timeout=12)
    w0, w1, w2, w3 = workers
    assert w0.run(gradient_through, "w2") == [3]
    assert w2.call("w3", echo, 1) == 1
    network.cut(2)
    w0.begin(gradient_through, "w2")
    w1.begin(gradient_through, "w2")
    w2.begin_call("w3", echo, 2)
    w3.begin_call("w2", echo, 3)
    time.sleep(8 if can_limit_pause else 4)  # the fault itself
    assert all(each.is_busy() for each in workers)
    network.mend(2)
    assert finish_all(workers) == [[3], [3], 2, 3]
    await_nothing_held(*workers)
    shut_down(*workers)

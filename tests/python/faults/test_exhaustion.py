"""Running out of descriptors, address space or shared memory gives a fallback or a clear error."""

import contextlib
import os
import resource

import pytest
import torch

from callees import echo, echoes_a_large_tensor, link_kind
from gradwire import CallTimeout, WorkerLost, rpc
from procfs import leave_address_space
from worker_process import WorkerState, join_all, shut_down

LARGE = 1 << 21  # floats


def use_up_descriptors(spare=0):
    most = max(map(int, os.listdir("/proc/self/fd"))) + 32
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    WorkerState.descriptors = []
    with contextlib.suppress(OSError):
        while True:
            WorkerState.descriptors.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(WorkerState.descriptors.pop())


def free_descriptors():
    while WorkerState.descriptors:
        os.close(WorkerState.descriptors.pop())


def limit_shared_memory(size):
    """Reserving more then fails, as it does when the machine has no more."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_joining_without_descriptors_says_so(cluster):
    w0 = cluster.process()
    w0.run(use_up_descriptors)
    with pytest.raises(RuntimeError, match="Too many open files.*ulimit -n"):
        w0.join("w0", 0, 1)
    w0.run(free_descriptors)
    assert w0.join("w0", 0, 1).call("w0", echo, 1) == 1


def test_dialling_without_descriptors_says_so(cluster):
    w0, w1 = cluster.job(2)
    w0.run(use_up_descriptors)
    with pytest.raises(WorkerLost, match="Too many open files.*ulimit -n"):
        w0.call("w1", echo, 1)
    w0.run(free_descriptors)
    shut_down(w0, w1)


@pytest.mark.parametrize("spare", [1, 2, 4])
@pytest.mark.parametrize("poor", [0, 1])
def test_a_link_with_too_few_descriptors_for_shared_memory_takes_tcp(cluster, poor, spare):
    workers = cluster.job(2)
    workers[poor].run(use_up_descriptors, spare)
    assert workers[0].call("w1", link_kind, "w0") == "tls"


def test_a_worker_accepts_again_once_it_has_descriptors(cluster):
    w0, w1 = cluster.job(2)
    w1.run(use_up_descriptors)
    with pytest.raises(CallTimeout):
        w0.run(rpc.rpc_sync, "w1", echo, (1,), timeout=0.2)
    w1.run(free_descriptors)
    assert w0.call("w1", echo, 2) == 2


def test_an_open_link_needs_no_more_descriptors(cluster, transport):
    w0, w1 = cluster.job(2, transport=transport)
    assert w0.call("w1", torch.neg, torch.ones(())) == -1
    w1.run(use_up_descriptors)
    assert w0.run(echoes_a_large_tensor, "w1", LARGE)
    shut_down(w0, w1)


def test_an_open_link_survives_when_no_descriptor_can_be_had_at_all(cluster, transport):
    w0, w1 = cluster.job(2, transport=transport)
    assert w0.call("w1", torch.neg, torch.ones(())) == -1
    w1.run(resource.setrlimit, resource.RLIMIT_NOFILE, (0, 0))
    for size in (LARGE // 100, LARGE, LARGE):
        assert w0.run(echoes_a_large_tensor, "w1", size)


def test_idle_memory_leaves_room_for_messages_under_ulimit_v(cluster, transport):
    def send_growing_tensors():
        ones = torch.ones(48 << 18)
        return [rpc.rpc_sync("w1", len, (ones[: mib << 18],)) >> 18 for mib in sizes]

    sizes = [4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48]
    w0, w1 = cluster.job(2, transport=transport, num_worker_threads=1)
    assert w0.call("w1", len, torch.ones(1)) == 1
    w1.run(leave_address_space, 160 << 20)
    assert w0.run(send_growing_tensors) == sizes


def test_both_ends_are_told_of_a_message_that_finds_no_memory(cluster, transport):
    w0, w1 = cluster.job(2, transport=transport)
    assert w0.call("w1", len, torch.ones(1)) == 1
    w1.run(leave_address_space, 32 << 20)
    why = "no memory for a message from it.*ulimit -v"
    with pytest.raises(WorkerLost, match=f"'w1'.*closed the link.*{why}"):
        w0.run(lambda: rpc.rpc_sync("w1", len, (torch.ones(64 << 18),)))
    with pytest.raises(WorkerLost, match=f"'w0'.*{why}"):
        w1.call("w0", echo, 1)


def test_a_peer_that_could_not_be_dialled_is_told_why(cluster):
    w0, w1 = cluster.job(2)
    w0.run(use_up_descriptors)
    with pytest.raises(WorkerLost):
        w0.call("w1", echo, 1)
    w0.run(free_descriptors)
    with pytest.raises(WorkerLost, match="closed the link.*Too many open files"):
        w1.call("w0", echo, 1)


@pytest.mark.parametrize(("size", "kind"), [(0, "tls"), (4096, "tls"), (1 << 20, "shm")])
def test_large_tensors_travel_when_shared_memory_is_short(cluster, size, kind):
    w0, w1 = cluster.spawn(2)
    w1.run(limit_shared_memory, size)
    join_all([w0, w1])
    assert w0.run(echoes_a_large_tensor, "w1", LARGE)
    assert w0.run(link_kind, "w1") == kind
    shut_down(w0, w1)

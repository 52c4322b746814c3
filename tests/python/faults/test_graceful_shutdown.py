"""shutdown() waits for all work everywhere, and leaves nothing behind."""

import os
import socket

import pytest
import torch

import procfs
from callees import echo
from gradwire import CallTimeout, WorkerLost, autograd, rpc
from jobs import eventually
from worker_process import WorkerState, await_block, block, finish_all, join_all, shut_down


def relay(hops, world_size):
    """Passes itself on without waiting, so that no worker is busy for long."""
    WorkerState.hops = [*getattr(WorkerState, "hops", []), hops]
    if hops > 0:
        rpc.rpc_async((rpc.get_worker_info().id + 1) % world_size, relay, (hops - 1, world_size))


def test_it_waits_for_calls_that_nobody_waits_for(cluster, transport):
    workers = cluster.job(3, transport=transport)
    for each in workers[1:]:
        each.begin(rpc.shutdown)
    workers[0].run(lambda: (relay(300, 3), rpc.shutdown()))
    finish_all(workers[1:])
    hops = [hop for each in workers for hop in each.run(lambda: WorkerState.hops)]
    assert sorted(hops) == list(range(301))


def test_it_waits_for_callbacks_and_the_calls_that_they_make(cluster):
    def chain(count):
        WorkerState.left = count
        if count > 0:
            rpc.rpc_async("w1", echo, (count - 1,)).then(lambda done: chain(done.value()))

    w0, w1 = cluster.job(2)
    w1.begin(rpc.shutdown)
    w0.run(lambda: (chain(200), rpc.shutdown()))
    w1.finish()
    assert w0.run(lambda: WorkerState.left) == 0


def test_a_worker_serves_until_the_last_one_has_called_it(cluster):
    w0, w1, w2 = cluster.job(3)
    w0.begin(rpc.shutdown)
    w1.begin(rpc.shutdown)
    for number in range(50):
        assert w2.call(number % 2, echo, number) == number
    assert w0.is_busy() and w1.is_busy()
    shut_down(w2)
    finish_all([w0, w1])


def test_its_timeout_names_the_worker_that_is_late(cluster):
    w0, w1 = cluster.job(2)
    with pytest.raises(CallTimeout, match="worker 'w1' has not finished its part of shutdown"):
        w0.run(rpc.shutdown, timeout=0.5)
    shut_down(w1)


def test_leaving_at_once_fails_the_calls_of_others(cluster, transport):
    w0, w1 = cluster.job(2, transport=transport)
    w0.begin_call("w1", block)
    w1.run(await_block)
    w1.begin(rpc.shutdown, graceful=False)
    with pytest.raises(WorkerLost, match="'w1'.*it has shut down"):
        w0.finish()
    shut_down(w0)


def test_a_handler_cannot_wait_for_its_own_end(cluster):
    w0, w1 = cluster.job(2)
    with pytest.raises(RuntimeError, match="cannot be called from one"):
        w0.call("w1", rpc.shutdown)
    shut_down(w0, w1)


def work_hard():
    large = torch.ones(1 << 20, requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [rpc.remote("w1", torch.sin, (large,)).to_here().sum()])


@pytest.mark.parametrize("graceful", [True, False])
def test_no_descriptor_thread_or_shared_memory_is_left(cluster, transport, graceful):
    def holdings():
        return [
            (procfs.descriptors(pid), procfs.threads(pid), "gradwire (deleted)" in maps)
            for pid, maps in ((each.pid, procfs.mappings(each.pid)) for each in workers)
        ]

    def run_job():
        join_all(workers, transport=transport)[0].run(work_hard)
        finish_all([each.begin(rpc.shutdown, graceful) for each in workers])

    workers = cluster.spawn(2)
    for each in workers:
        each.run(start_what_torch_keeps)
    before = holdings()
    for _ in range(2):
        run_job()
        eventually(lambda: holdings() == before, lambda: f"{before} became {holdings()}")


def start_what_torch_keeps():
    """The first backward pass, and the first store, of a process open things for good."""
    torch.ones(1, requires_grad=True).sum().backward()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )


def test_shared_memory_has_no_name_that_could_stay_in_dev_shm(cluster):
    w0, w1 = cluster.job(2)
    w0.run(work_hard)
    for each in (w0, w1):
        opened = procfs.mappings(each.pid) + str(procfs.descriptors(each.pid))
        inherited = procfs.mappings(os.getpid()) + str(procfs.descriptors(os.getpid()))
        assert "/memfd:gradwire" in opened
        assert opened.count("/dev/shm") <= inherited.count("/dev/shm")

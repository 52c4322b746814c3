"""A fork after init_rpc harms neither side."""

import multiprocessing
import os
import signal

import pytest
import torch

from callees import echo
from gradwire import WorkerLost, rpc
from worker_process import WAIT_LIMIT, WorkerState, await_block, block, join_all, release, shut_down

FORK = multiprocessing.get_context("fork")
LARGE = 1 << 18


class Child:
    """A forked child that waits to be told before it runs `body`."""

    def __init__(self, body):
        self._pipe, theirs = FORK.Pipe()

        def run():
            self._pipe.close()
            theirs.recv()
            theirs.send(body())

        self._process = FORK.Process(target=run)
        self._process.start()
        theirs.close()

    def finish(self):
        self._pipe.send(None)
        result = self._pipe.recv()
        self._process.join()
        assert self._process.exitcode == 0
        return result


def fork_a_sleeper():
    pid = os.fork()
    if pid == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(4 * WAIT_LIMIT))
        signal.pause()
    return pid


@pytest.fixture
def leave_a_child():
    pids = []
    yield lambda process: pids.append(process.run(fork_a_sleeper))
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def fetch(value):
    return rpc.rpc_sync("w1", torch.full, ((LARGE,), value))


def test_a_data_loader_feeds_remote_calls(cluster, transport):
    def train():
        rpc.rpc_sync("w1", echo, (0,))
        loader = torch.utils.data.DataLoader(
            fetch(1.0).view(4, -1), num_workers=1, multiprocessing_context="fork"
        )
        return [
            rpc.rpc_sync("w1", torch.sum, (batch,)).item() for _ in range(2) for batch in loader
        ]

    w0, w1 = cluster.job(2, transport=transport)
    assert w0.run(train) == [LARGE // 4] * 8
    shut_down(w0, w1)


def test_a_child_does_not_hide_the_death_of_its_parent(cluster, transport, leave_a_child):
    w0, w1, w2 = cluster.job(3, transport=transport, failure_timeout=0, rpc_timeout=0)
    w0.begin_call("w1", block)
    w1.run(await_block)
    leave_a_child(w1)
    w1.kill()
    for each in (w0, w2.begin_call("w1", echo, 1)):
        with pytest.raises(WorkerLost, match="'w1'"):
            each.finish()
    shut_down(w0, w2)


def test_a_child_of_rank_0_does_not_keep_the_port_of_the_store(cluster, leave_a_child):
    workers = cluster.job(2)
    leave_a_child(workers[0])
    shut_down(*workers)
    assert join_all(workers)[0].call("w1", echo, 1) == 1


def test_a_tensor_held_at_a_fork_is_not_overwritten_by_later_messages(cluster, transport):
    def scenario():
        rpc.rpc_sync("w1", echo, (0,))
        tensors = [fetch(1.0)]
        child = Child(lambda: tensors.pop().unique().tolist())
        tensors.clear()
        later = [fetch(2.0).unique().tolist() for _ in range(4)]
        return child.finish(), later

    w0, _ = cluster.job(2, transport=transport)
    assert w0.run(scenario) == ([1.0], [[2.0]] * 4)


def test_parent_and_child_do_not_see_each_others_writes_to_a_received_tensor(cluster, transport):
    def scenario():
        tensor = fetch(1.0)
        child = Child(lambda: tensor.add_(10).unique().tolist())
        tensor.add_(1)
        return child.finish(), tensor.unique().tolist()

    w0, _ = cluster.job(2, transport=transport)
    assert w0.run(scenario) == ([11.0], [2.0])


def test_a_data_loader_that_augments_in_place_leaves_a_fetched_dataset_alone(cluster):
    def epoch_means():
        loader = torch.utils.data.DataLoader(
            fetch(0.0).view(1, -1),
            collate_fn=lambda rows: rows[0].add_(1).mean().item(),
            num_workers=1,
            multiprocessing_context="fork",
        )
        return [mean for _ in range(3) for mean in loader]

    w0, _ = cluster.job(2)
    assert w0.run(epoch_means) == [1.0] * 3


def test_a_child_that_drops_things_frees_nothing_of_its_parent(cluster, transport):
    def scenario():
        things = [rpc.remote("w1", echo, (7,)), rpc.RRef(8)]
        things += [things[0].to_here(), fetch(1.0)]
        Child(things.clear).finish()
        fetch(2.0)
        return things[0].to_here(), things[1].to_here(), things[-1].unique().tolist()

    w0, w1 = cluster.job(2, transport=transport)
    assert w0.run(scenario) == (7, 8, [1.0])
    shut_down(w0, w1)


@pytest.mark.parametrize(
    "use",
    [
        lambda: rpc.rpc_sync("w1", echo, (1,)),
        lambda: rpc.shutdown(),
        lambda: WorkerState.future.wait(),
        lambda: WorkerState.remote.to_here(),
        lambda: WorkerState.remote.rpc_sync().bit_length(),
        lambda: WorkerState.unborn.local_value(),
    ],
    ids=["call", "shutdown", "future", "fetch", "method", "local_value"],
)
def test_a_child_cannot_use_the_worker_of_its_parent(cluster, use):
    def refusal():
        with pytest.raises(RuntimeError) as caught:
            use()
        return str(caught.value)

    def scenario():
        WorkerState.future = rpc.rpc_async("w1", block)
        WorkerState.remote = rpc.remote("w1", echo, (7,))
        WorkerState.unborn = rpc.remote("w0", block)
        return Child(refusal).finish()

    w0, w1 = cluster.job(2)
    assert "forked process cannot use" in w0.run(scenario)
    for each in (w0, w1):
        each.run(release)
    shut_down(w0, w1)


def test_a_child_can_join_as_a_worker_of_its_own(cluster):
    def visit():
        rpc.init_rpc("child", rank=1, rpc_backend_options=options)
        pid = rpc.rpc_sync("w0", os.getpid)
        rpc.shutdown()
        return pid

    options = rpc.Options(init_method=cluster.url)
    (w0,) = cluster.dynamic_job(1)
    assert w0.run(lambda: Child(visit).finish()) == w0.pid

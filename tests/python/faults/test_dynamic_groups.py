"""Without a world size, workers come and go."""

import os

import pytest

from callees import echo
from gradwire import WorkerLost, _worker, rpc
from jobs import eventually
from worker_process import WorkerState, await_block, block, finish_all, release, shut_down


def names():
    return [name for name, _ in _worker.worker().members()]


def test_workers_that_join_at_once_all_reach_each_other(cluster, transport):
    workers = cluster.spawn(4)
    for rank, each in enumerate(workers):
        each.begin_join(f"w{rank}", rank, transport=transport)
    finish_all(workers)
    for each in workers:
        assert [each.call(rank, os.getpid) for rank in range(4)] == [w.pid for w in workers]
    shut_down(*workers)


def test_a_replacement_takes_the_name_but_not_the_references(cluster, transport):
    w0, old, w2 = cluster.dynamic_job(3, transport=transport)
    w0.run(lambda: setattr(WorkerState, "value", rpc.rpc_sync("w1", rpc.RRef, (1,))))
    old.kill()
    new = cluster.process().join("w1", 1, transport=transport)
    for each in (w0, w2):
        assert each.call("w1", os.getpid) == each.call(1, os.getpid) == new.pid
    assert new.call("w2", os.getpid) == w2.pid
    for use in (
        lambda: WorkerState.value.to_here(),
        lambda: WorkerState.value.rpc_sync().bit_length(),
        lambda: rpc.rpc_sync("w1", lambda value: value.to_here(), (WorkerState.value,)),
    ):
        with pytest.raises(WorkerLost, match="Lost worker 'w1'"):
            w0.run(use)
    shut_down(w0, new, w2)


def test_a_silent_worker_can_be_replaced(cluster):
    w0, old = cluster.dynamic_job(2, failure_timeout=2)
    old.stop()
    new = cluster.process().join("w1", 1, failure_timeout=2)
    assert w0.call("w1", os.getpid) == new.pid


@pytest.mark.parametrize(
    ("name", "rank", "world_size", "key", "message"),
    [
        ("w1", 2, None, None, "its name is not unique"),
        ("w2", 1, None, None, "its rank is not unique"),
        ("w2", 2, 3, None, "Give a world size to every worker or to none"),
        ("w2", 2, None, "another", "different key"),
    ],
)
def test_a_refused_worker_harms_nobody(cluster, name, rank, world_size, key, message):
    w0, w1 = cluster.dynamic_job(2)
    refused = cluster.process().setenv(GRADWIRE_KEY=key or os.environ["GRADWIRE_KEY"])
    with pytest.raises(RuntimeError, match=message):
        refused.join(name, rank, world_size)
    w2 = cluster.process().join("w2", 2)
    for each in (w0, w2):
        assert each.call("w1", os.getpid) == each.call(1, os.getpid) == w1.pid
        assert each.run(names) == ["w0", "w1", "w2"]


def test_a_worker_leaves_without_the_others_and_can_come_back(cluster):
    w0, w1 = cluster.dynamic_job(2)
    for number in range(3):
        shut_down(w1)
        assert w0.run(names) == ["w0"]
        with pytest.raises(WorkerLost, match="'w1'"):
            w0.call("w1", echo, number)
        w1.join("w1", 1)
        assert w0.call("w1", echo, number) == number


def test_a_leaving_worker_finishes_the_calls_that_it_has_begun(cluster):
    w0, w1 = cluster.dynamic_job(2)
    w0.run(lambda: setattr(WorkerState, "answer", rpc.rpc_async("w1", lambda: block() or "done")))
    w1.run(await_block)
    w1.begin(rpc.shutdown)
    assert w0.call("w1", echo, 1) == 1
    assert w1.is_busy()
    w0.call("w1", release)
    assert w0.run(lambda: WorkerState.answer.wait()) == "done"
    w1.finish()


def test_the_members_go_on_without_the_store_but_nobody_can_join(cluster):
    w0, w1, w2 = cluster.dynamic_job(3)
    w0.kill()
    eventually(lambda: w1.run(names) == ["w1", "w2"])
    assert w1.call("w2", echo, 1) == 1
    with pytest.raises(RuntimeError, match="rank 0's store .* cannot be reached"):
        cluster.process().join("w3", 3, join_timeout=0.2)
    shut_down(w1, w2)


def test_with_a_file_even_rank_0_can_be_replaced(cluster, tmp_path):
    init_method = f"file://{tmp_path}/store"
    old, w1 = cluster.dynamic_job(2, init_method=init_method)
    old.kill()
    new = cluster.process().join("w0", 0, init_method=init_method)
    assert w1.call("w0", os.getpid) == new.pid

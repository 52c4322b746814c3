"""Joining in a store that torchrun keeps while it kills workers and starts them again."""

import pytest

from callees import echo
from worker_process import finish_all, host_store, shut_down


@pytest.fixture(autouse=True)
def torchruns_store(cluster):
    cluster.process().run(host_store, cluster.port)


def start(cluster, rank, size, restarts=0, **options):
    process = cluster.process().setenv(TORCHELASTIC_RESTART_COUNT=restarts)
    return process.begin_join("w{rank}", rank, size, **options)


def use_and_leave(*workers):
    finish_all(workers)
    for rank, each in enumerate(workers):
        assert each.call(f"w{(rank + 1) % len(workers)}", echo, rank) == rank
    shut_down(*workers)


def test_nodes_that_count_restarts_differently_meet(cluster):
    use_and_leave(start(cluster, 0, 2, restarts=0), start(cluster, 1, 2, restarts=1))


@pytest.mark.parametrize("size_before", [2, 3])
def test_nobody_joins_a_rank_0_that_was_killed_while_it_waited(cluster, size_before):
    killed = start(cluster, 0, size_before)
    cluster.await_records(1, attempt=1)
    killed.kill()
    with pytest.raises(RuntimeError, match="rank 0 never came within 200 ms"):
        start(cluster, 1, 2, join_timeout=0.2).finish()
    w1 = start(cluster, 1, 2)
    use_and_leave(start(cluster, 0, 2), w1)


def test_a_waiting_worker_follows_rank_0_into_its_next_attempt(cluster):
    killed, w1 = start(cluster, 0, 3), start(cluster, 1, 3)
    cluster.await_records(2, attempt=1)
    killed.kill()
    w0 = start(cluster, 0, 3)
    cluster.await_records(2, attempt=2)
    use_and_leave(w0, w1, start(cluster, 2, 3))


def test_a_second_rank_0_is_named(cluster):
    first = start(cluster, 0, 2)
    cluster.await_records(1, attempt=1)
    start(cluster, 0, 2)
    with pytest.raises(RuntimeError, match="the rank 0 is not unique"):
        first.finish()

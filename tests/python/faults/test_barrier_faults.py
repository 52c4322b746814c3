"""Barriers whose members die, leave, fall silent or are replaced."""

import pytest

from gradwire import CallTimeout, WorkerLost, _worker, rpc
from gradwire.rpc._collectives import all_gather
from jobs import eventually
from worker_process import await_nothing_held, finish_all, shut_down

NAMES = ["w0", "w1", "w2"]


def await_open_round(leader):
    """The leader itself must not be waiting."""
    eventually(lambda: leader.run(lambda: _worker.worker().counts()["barriers"]))


def barrier_and_gather(workers):
    finish_all([each.begin(rpc.barrier, NAMES) for each in workers])
    gathered = finish_all([each.begin(all_gather, each.pid, NAMES, 0) for each in workers])
    assert gathered == [dict(zip(NAMES, (each.pid for each in workers), strict=True))] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_replacement_takes_part_in_later_barriers_and_gathers(cluster, victim):
    # Rank 0 keeps the store, so it is no member.
    host = cluster.process().join("host", 0)
    workers = [cluster.process().join(name, rank) for rank, name in enumerate(NAMES, 1)]
    barrier_and_gather(workers)
    workers[2].begin(rpc.barrier, NAMES)
    await_open_round(workers[0])
    workers[victim].kill()
    for each in (workers[2], workers[1 - victim].begin(rpc.barrier, NAMES)):
        with pytest.raises(WorkerLost, match=f"Lost worker 'w{victim}'"):
            each.finish()
    workers[victim] = cluster.process().join(NAMES[victim], victim + 1)
    barrier_and_gather(workers)
    await_nothing_held(*workers)
    shut_down(host, *workers)


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_member_that_leaves_a_dynamic_group_fails_it(cluster, leaver):
    workers = cluster.dynamic_job(3)
    workers[2].begin(rpc.barrier, NAMES)
    await_open_round(workers[0])
    shut_down(workers[leaver])
    with pytest.raises(WorkerLost, match=f"Lost worker 'w{leaver}'"):
        workers[2].finish()
    finish_all([workers[rank].begin(rpc.barrier) for rank in (1 - leaver, 2)])


def test_the_death_of_an_outsider_does_not_fail_it(cluster):
    w0, w1, w2 = cluster.job(3)
    w2.begin(rpc.barrier, ["w1", "w2"])
    await_open_round(w1)
    w0.kill()
    with pytest.raises(WorkerLost):
        w1.call("w0", abs, 1)
    finish_all([w1.begin(rpc.barrier, ["w1", "w2"]), w2])


def test_a_timeout_holds_while_the_leader_is_silent_and_the_turns_stay_in_step(cluster):
    w0, w1 = cluster.job(2)
    finish_all([each.begin(rpc.barrier) for each in (w0, w1)])
    w0.stop()
    with pytest.raises(CallTimeout, match="waiting for worker 'w0'"):
        w1.run(rpc.barrier, None, 0.05)
    w0.resume()
    w1.call("w0", abs, 1)  # follows the barrier's messages
    with pytest.raises(CallTimeout, match="waiting for worker 'w0'"):
        w0.run(rpc.barrier)
    finish_all([each.begin(rpc.barrier) for each in (w0, w1)])
    shut_down(w0, w1)

"""Barriers and gathers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradwire
from callees import die
from gradwire import _worker, rpc
from gradwire.rpc._collectives import all_gather
from jobs import eventually, job, joiner, run_processes

arrivals = []


def arrive(step):
    arrivals.append(step)


def count_arrivals(step):
    return arrivals.count(step)


def rounds_kept():
    """The threads that wait here, and the open rounds that this worker leads."""
    return _worker.worker().counts()["barriers"]


def run_members(count, member, killed=(), graceful=True):
    join = joiner(count)

    def body(rank):
        join(rank)
        member(rank)
        rpc.shutdown(graceful)

    run_processes(count, body, killed)


def test_nobody_passes_before_everybody_has_arrived():
    def member(rank):
        for step in range(20):
            rpc.rpc_sync("w1", arrive, (step,))
            rpc.barrier()
            assert rpc.rpc_sync("w1", count_arrivals, (step,)) == 3
        assert rounds_kept() == 0

    run_members(3, member)


def test_a_worker_may_leave_abruptly_right_after_it():
    def member(rank):
        rpc.barrier()  # raises WorkerLost if a close message overtakes the barrier's end
        assert rounds_kept() == 0

    run_members(4, member, graceful=False)


@job(workers=3, num_worker_threads=1)
def test_functions_can_meet_on_workers_that_are_waiting_in_shutdown():
    members = ["w1", 2]
    first = rpc.rpc_async("w2", rpc.barrier, (members,))
    eventually(lambda: rpc.rpc_sync("w1", rounds_kept))
    assert not first.done()
    rpc.rpc_sync("w1", rpc.barrier, ([rpc.get_worker_info("w2"), "w1"],))
    first.wait()


@job()
@pytest.mark.parametrize("early", ["w0", "w1"])
def test_a_member_waits_until_the_other_comes(early):
    late = {"w0": "w1", "w1": "w0"}[early]
    waiting = rpc.rpc_async(early, rpc.barrier)
    eventually(rounds_kept)
    assert not waiting.done()
    rpc.rpc_sync(late, rpc.barrier)
    waiting.wait()


@job()
@pytest.mark.parametrize(("early", "late"), [("w0", "w1"), ("w1", "w0")])
def test_a_timeout_fails_it_for_latecomers_too_and_the_next_one_works(early, late):
    for name in (early, late):
        with pytest.raises(gradwire.CallTimeout, match=f"waiting for worker '{late}'") as caught:
            rpc.rpc_sync(name, rpc.barrier, (None, 0.05 if name == early else 0))
        assert caught.value.worker == late
    other = rpc.rpc_async("w1", rpc.barrier)
    rpc.barrier()
    other.wait()
    assert rounds_kept() == rpc.rpc_sync("w1", rounds_kept) == 0


@job()
@pytest.mark.parametrize(("early", "absent"), [("w0", "w1"), ("w1", "w0")])
def test_an_abandoned_barrier_leaves_nothing_and_does_not_hold_up_shutdown(early, absent):
    with pytest.raises(gradwire.CallTimeout):
        rpc.rpc_sync(early, rpc.barrier, (None, 0.05))
    eventually(lambda: rpc.rpc_sync(absent, rounds_kept) == 0)
    with pytest.raises(gradwire.CallTimeout):
        rpc.rpc_sync(early, rpc.barrier, (None, 0.05))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_member_is_named_to_every_other(victim):
    def member(rank):
        if rank == victim:
            eventually(lambda: rpc.rpc_sync(0, rounds_kept))
            die()
        with pytest.raises(gradwire.WorkerLost) as caught:
            rpc.barrier()
        assert caught.value.worker == f"w{victim}"
        rpc.barrier({0, 1, 2} - {victim})

    run_members(3, member, killed=[victim], graceful=False)


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_ends_the_wait_and_tells_the_others(interrupted):
    def interrupt_once_waiting():
        eventually(rounds_kept)
        os.kill(os.getpid(), signal.SIGINT)

    def member(rank):
        if rank == interrupted:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=interrupt_once_waiting).start()
            with pytest.raises(KeyboardInterrupt):
                rpc.barrier()
            with pytest.raises(RuntimeError, match=f"'w{rank}' gave up.*KeyboardInterrupt"):
                rpc.rpc_sync(1 - rank, rpc.barrier)

    run_members(2, member)


@job()
def test_bad_arguments_are_refused_without_using_up_a_turn():
    for arguments, kind, text in [
        ((["w1"],), ValueError, "'w0' is not one of"),
        (("w0",), TypeError, "a list of workers"),
        ((["w0", "nobody"],), RuntimeError, "nobody"),
        ((None, -3), ValueError, "0 or more"),
        ((None, "soon"), TypeError, "number of seconds"),
    ]:
        with pytest.raises(kind, match=text):
            rpc.barrier(*arguments)
    other = rpc.rpc_async("w1", rpc.barrier)
    rpc.barrier()
    other.wait()


@pytest.mark.parametrize("waiter", [0, 1])
def test_an_abrupt_shutdown_ends_the_wait_of_another_thread(waiter):
    def body(rank):
        join(rank)
        if rank != waiter:
            rpc.shutdown()
            return
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(rpc.barrier)
            eventually(rounds_kept)
            rpc.shutdown(graceful=False)
            assert isinstance(waiting.exception(), RuntimeError)

    join = joiner(2)
    run_processes(2, body)


@job(workers=3)
def test_a_members_timeout_names_the_one_that_is_absent_to_everyone():
    leader = rpc.rpc_async("w0", rpc.barrier)
    eventually(lambda: rounds_kept() == 2)
    member = rpc.rpc_async("w1", rpc.barrier, (None, 0.05))
    for waiting in (member, leader):
        with pytest.raises(gradwire.CallTimeout) as caught:
            waiting.wait()
        assert caught.value.worker == "w2"


@job(workers=3)
def test_the_status_says_who_waits_for_whom():
    waiting = [rpc.rpc_async(name, rpc.barrier) for name in ("w0", "w2")]

    def rows():
        calls = gradwire.status().calls
        return [(call.caller, call.callee) for call in calls if call.function == "barrier"]

    eventually(lambda: sorted(rows()) == [("w0", "w1"), ("w2", "w1")], rows)
    rpc.rpc_sync("w1", rpc.barrier)
    assert [each.wait() for each in waiting] == [None, None]
    assert rows() == []


def test_threads_of_one_worker_take_turns():
    def member(rank):
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(rpc.barrier, [None] * 40)) == [None] * 40
        assert rounds_kept() == 0

    run_members(3, member)


def test_a_gather_gives_every_value_and_a_value_that_cannot_be_sent_fails_it_for_all():
    def member(rank):
        with pytest.raises(RuntimeError, match="pickle"):
            all_gather(threading.Lock() if rank == 1 else rank, None, 0)
        assert all_gather({rank}, None, 0) == {"w0": {0}, "w1": {1}, "w2": {2}}

    run_members(3, member, graceful=False)


def test_a_barrier_is_a_gather_of_none():
    def member(rank):
        for value in (None, "something", None):
            if rank == 1:
                assert all_gather(value, None, 0) == {"w0": None, "w1": value, "w2": None}
            else:
                rpc.barrier()
        assert rounds_kept() == 0

    run_members(3, member, graceful=False)


def test_gathers_of_several_threads_keep_their_values_apart():
    def member(rank):
        with ThreadPoolExecutor(4) as threads:
            gathered = list(threads.map(lambda n: all_gather(n, None, 0), range(20)))
        assert [each[f"w{rank}"] for each in gathered] == list(range(20))
        rows = sorted(tuple(each.values()) for each in gathered)
        assert list(all_gather(rows, None, 0).values()) == [rows] * 3

    run_members(3, member)


@job(workers=3)
def test_barriers_of_overlapping_groups_do_not_meet():
    pair = rpc.rpc_async("w1", rpc.barrier, (["w0", "w1"],))
    everybody = [rpc.rpc_async(name, rpc.barrier) for name in ("w1", "w2")]
    eventually(lambda: rounds_kept() == 2)
    rpc.barrier()
    assert [each.wait() for each in everybody] == [None, None]
    assert not pair.done()
    rpc.barrier(["w0", "w1"])
    pair.wait()

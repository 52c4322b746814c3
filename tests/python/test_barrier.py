import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradwire
from gradwire import _rounds, rpc
from jobs import eventually, free_port, job, run_processes

arrivals = []


def arrive(step):
    arrivals.append(step)


def count_arrivals(step):
    return arrivals.count(step)


def rounds_kept():
    rounds = _rounds.current()
    return len(rounds._open) + len(rounds._early)


def is_visited():
    return bool(_rounds.current()._early)


def run_members(count, member, killed=(), graceful=True):
    options = rpc.Options(init_method=f"tcp://127.0.0.1:{free_port()}")

    def body(rank):
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=count, rpc_backend_options=options)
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
    run_members(4, lambda rank: rpc.barrier(), graceful=False)


@job(workers=3, num_worker_threads=1)
def test_functions_can_meet_on_workers_that_are_waiting_in_shutdown():
    members = ["w1", 2]
    first = rpc.rpc_async("w2", rpc.barrier, (members,))
    eventually(lambda: rpc.rpc_sync("w1", is_visited))
    assert not first.done()
    rpc.rpc_sync("w1", rpc.barrier, ([rpc.get_worker_info("w2"), "w1"],))
    first.wait()


@job()
@pytest.mark.parametrize("early", ["w0", "w1"])
def test_a_member_keeps_asking_until_the_other_comes(early):
    late = {"w0": "w1", "w1": "w0"}[early]
    waiting = rpc.rpc_async(early, rpc.barrier)
    for _ in range(2):
        eventually(lambda: rpc.rpc_sync(late, is_visited))
        rpc.rpc_sync(late, lambda: _rounds.current().dismiss_visitors())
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
            eventually(is_visited)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(gradwire.WorkerLost) as caught:
            rpc.barrier()
        assert caught.value.worker == f"w{victim}"
        rpc.barrier({0, 1, 2} - {victim})

    run_members(3, member, killed=[victim], graceful=False)


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_ends_the_wait_and_tells_the_others(interrupted):
    def interrupt_once_waiting():
        eventually(lambda: rpc.rpc_sync(1 - interrupted, is_visited))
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
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        if rank != waiter:
            rpc.shutdown()
            return
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(rpc.barrier)
            eventually(lambda: rpc.rpc_sync(1 - rank, is_visited))
            rpc.shutdown(graceful=False)
            assert isinstance(waiting.exception(), RuntimeError)

    options = rpc.Options(init_method=f"tcp://127.0.0.1:{free_port()}")
    run_processes(2, body)


@job(3)
def test_a_members_timeout_names_the_one_that_is_absent_to_everyone():
    leader = rpc.rpc_async("w0", rpc.barrier)
    eventually(lambda: _rounds.current().visit(("w0", "w1", "w2"), 0).has_heard_from("w0"))
    member = rpc.rpc_async("w1", rpc.barrier, (None, 0.05))
    for waiting in (member, leader):
        with pytest.raises(gradwire.CallTimeout) as caught:
            waiting.wait()
        assert caught.value.worker == "w2"

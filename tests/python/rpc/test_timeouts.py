"""Every wait ends: at its timeout, on Ctrl-C, or when the worker is lost."""

import os
import pickle
import signal
import sys
import threading

import pytest
import torch

import gradwire
from callees import die
from gradwire import rpc
from gradwire.optim import DistributedOptimizer
from jobs import eventually, job, joiner, run_processes
from latches import Latch

SHORT = 0.05


def stall(latch):
    return latch.wait("at last")


def assert_times_out(wait, function="stall", worker="w1"):
    with pytest.raises(gradwire.CallTimeout, match=f"'{worker}'.*{function}") as caught:
        wait()
    assert isinstance(caught.value, RuntimeError)
    assert caught.value.worker == worker


@pytest.mark.parametrize("to", ["w0", "w1"])
@job()
def test_each_kind_of_call_keeps_its_timeout(to):
    latch = Latch()
    call = to, stall, (latch,), None, SHORT
    assert_times_out(lambda: rpc.rpc_sync(*call), worker=to)
    assert_times_out(rpc.rpc_async(*call).wait, worker=to)
    assert_times_out(rpc.remote(*call).to_here, worker=to)
    assert_times_out(rpc.rpc_async(*call).then(lambda done: done.value()).wait, worker=to)
    assert_times_out(lambda: torch.futures.wait_all([rpc.rpc_async(*call)]), worker=to)
    latch.open()
    assert rpc.rpc_sync(to, stall, (latch,)) == "at last"


@job()
def test_proxies_keep_their_timeout():
    latch = Latch()
    rref = rpc.remote("w1", stall, (latch,))
    assert_times_out(rref.rpc_sync(SHORT).upper, "upper")
    assert_times_out(rref.rpc_async(SHORT).upper().wait, "upper")
    assert_times_out(rref.remote(SHORT).upper().to_here, "upper")
    latch.open()


@pytest.mark.parametrize("owner", ["w0", "w1"])
@job()
def test_a_fetch_that_timed_out_can_be_repeated(owner):
    latch = Latch()
    rref = rpc.remote(owner, stall, (latch,))
    assert_times_out(lambda: rref.to_here(SHORT), "", owner)
    latch.open()
    assert rref.to_here() == "at last"


def test_the_default_timeout_applies_unless_a_call_turns_it_off():
    join = joiner(1, rpc_timeout=SHORT)

    def body(rank):
        join(rank)
        latch = Latch()
        patient = [rpc.rpc_async("w0", stall, (latch,), timeout=t) for t in (0, float("inf"))]
        assert_times_out(lambda: rpc.rpc_sync("w0", stall, (latch,)), worker="w0")
        latch.open()
        assert [future.wait() for future in patient] == ["at last"] * 2
        rpc.shutdown()

    run_processes(1, body)


@job(workers=3)
def test_a_timeout_further_on_names_the_slow_worker():
    latch = Latch()
    nested = "w2", stall, (latch,), None, SHORT
    assert_times_out(lambda: rpc.rpc_sync("w1", rpc.rpc_sync, nested), worker="w2")
    latch.open()


def test_a_timeout_can_be_pickled():
    copy = pickle.loads(pickle.dumps(gradwire.CallTimeout("late", "w1")))
    assert (type(copy), str(copy), copy.worker) == (gradwire.CallTimeout, "late", "w1")


def while_w1_is_late_for_shutdown(check):
    """Runs `check()` on w0."""
    join, checked = joiner(2), Latch()

    def body(rank):
        join(rank)
        if rank == 0:
            check()
            checked.open()
        else:
            checked.wait()
            rpc.shutdown(graceful=False)

    run_processes(2, body)


def test_shutdown_keeps_its_timeout():
    def check():
        with pytest.raises(gradwire.CallTimeout, match="shut"):
            rpc.shutdown(timeout=SHORT)

    while_w1_is_late_for_shutdown(check)


def test_a_lost_worker_is_named_with_the_function():
    join = joiner(2)

    def body(rank):
        join(rank)
        if rank == 0:
            for wait in (
                lambda: rpc.rpc_sync("w1", die),
                lambda: rpc.rpc_async("w1", die).wait(),
                lambda: rpc.remote("w1", die).to_here(),
            ):
                with pytest.raises(gradwire.WorkerLost, match="die|to_here") as caught:
                    wait()
                assert isinstance(caught.value, RuntimeError)
                assert caught.value.worker == "w1"
                assert "'w1'" in str(caught.value)
        rpc.shutdown()

    run_processes(2, body, killed=[1])


def test_a_future_made_after_shutdown_fails_and_runs_its_callbacks():
    join = joiner(1)

    def body(rank):
        join(rank)
        rref = rpc.RRef("text")
        rpc.shutdown()
        with pytest.raises(RuntimeError, match="shut|left|stopped"):
            rref.rpc_async().upper().then(lambda done: done.value()).wait()

    run_processes(1, body)


def assert_interrupted(wait, inside):
    """Sends SIGINT once the main thread is in the function named `inside`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main, begun = threading.get_ident(), threading.Event()

    def interrupt():
        begun.wait()
        eventually(lambda: sys._current_frames()[main].f_code.co_name == inside)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    begun.set()
    with pytest.raises(KeyboardInterrupt):
        wait()
    thread.join()


class StalledOptimizer(torch.optim.SGD):
    def __init__(self, parameters, latch):
        super().__init__(parameters)
        self.latch = latch

    def step(self):
        self.latch.wait()


@job(rpc_timeout=0)
def test_ctrl_c_interrupts_each_kind_of_wait_and_spoils_nothing():
    latch = Latch()
    future = rpc.rpc_async("w1", stall, (latch,))
    chained = rpc.rpc_async("w1", stall, (latch,)).then(lambda done: done.value())
    theirs, mine = rpc.remote("w1", stall, (latch,)), rpc.remote("w0", stall, (latch,))
    assert_interrupted(lambda: rpc.rpc_sync("w1", stall, (latch,)), "rpc_sync")
    assert_interrupted(future.wait, "wait")
    assert_interrupted(chained.wait, "wait")
    assert_interrupted(theirs.to_here, "to_here")
    assert_interrupted(theirs.rpc_sync().upper, "<lambda>")
    assert_interrupted(mine.to_here, "to_here")
    assert_interrupted(mine.local_value, "local_value")
    latch.open()
    assert {future.wait(), chained.wait(), theirs.to_here(), mine.to_here()} == {"at last"}


@job(rpc_timeout=0)
def test_ctrl_c_interrupts_an_optimizer_step():
    latch = Latch()
    optimizer = DistributedOptimizer(StalledOptimizer, [rpc.remote("w1", torch.ones, (1,))], latch)
    with gradwire.autograd.context() as context:
        assert_interrupted(lambda: optimizer.step(context), "step")
        latch.open()


def test_ctrl_c_interrupts_shutdown():
    while_w1_is_late_for_shutdown(lambda: assert_interrupted(rpc.shutdown, "shutdown"))


class InterruptedOnArrival:
    def __reduce__(self):
        return signal.default_int_handler, (int(signal.SIGINT), None)


def interrupted_on_arrival(latch):
    latch.wait()
    return InterruptedOnArrival()


@job()
def test_ctrl_c_while_the_waiter_unpickles_is_still_ctrl_c():
    latch, main = Latch(), threading.get_ident()
    future = rpc.rpc_async("w1", interrupted_on_arrival, (latch,))

    def is_waiting():
        frame, code = sys._current_frames()[main], type(future).wait.__code__
        return frame.f_code is code and frame.f_lineno > code.co_firstlineno

    def open_once_waiting():
        eventually(is_waiting)
        latch.open()

    thread = threading.Thread(target=open_once_waiting)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        future.wait()
    thread.join()


@job()
@pytest.mark.parametrize("owner", ["w0", "w1"])
def test_proxies_keep_the_timeout_of_remote(owner):
    latch = Latch()
    rref = rpc.remote(owner, stall, (latch,), timeout=SHORT)
    uses = [rref.rpc_async().upper().wait, rref.remote().upper().to_here, rref.rpc_sync().upper]
    for use in uses:
        with pytest.raises(gradwire.CallTimeout, match="stall"):
            use()
    latch.open()
    with pytest.raises(gradwire.CallTimeout, match="stall"):
        rref.rpc_sync().upper()

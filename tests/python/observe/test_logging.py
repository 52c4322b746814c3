"""A failure that nobody reads is logged once, and one that somebody reads is not."""

import asyncio
import gc
import logging
import threading

import pytest
import torch
from observed import ODD_NAME, ODD_NAME_SHOWN, named, run_with_losses

import gradwire
from callees import die
from fresh_python import python
from gradwire import rpc
from gradwire.optim import DistributedOptimizer
from jobs import LIMIT, eventually, free_url, job, joiner, run_processes
from latches import Latch
from logged import Logged


def fail(text="on purpose"):
    raise ValueError(text)


def check_log(action, expected, workers=2):
    """Runs `action` on w0 of a job. `expected` has, for each message, parts of its text."""
    join = joiner(workers)

    def body(rank):
        logged = Logged()
        join(rank)
        if rank == 0:
            action()
        if gradwire._worker.current is not None:
            rpc.shutdown()
        gc.collect()
        wanted = expected if rank == 0 else []
        eventually(lambda: len(logged.messages) >= len(wanted))
        assert len(logged.messages) == len(wanted), logged.messages
        for message, parts in zip(logged.messages, wanted, strict=True):
            assert all(part in message for part in parts), message

    run_processes(workers, body)


CALL = (f"Nobody waited for the call of '{__name__}:fail' on worker 'w1'", "ValueError", "purpose")
UNREAD = {
    "future": (lambda: rpc.rpc_async("w1", fail), CALL),
    "reference": (lambda: rpc.remote("w1", fail), CALL),
    "callback that does not look": (lambda: rpc.rpc_async("w1", fail).then(id), CALL),
    "callback that passes it on": (
        lambda: rpc.rpc_async("w1", fail).then(lambda done: done.wait()),
        ("Nobody waited for a future's callback", "purpose"),
    ),
    "method of a failed reference": (
        lambda: rpc.remote("w1", fail).rpc_async().upper(),
        ("Nobody waited for the call of 'upper'", "purpose"),
    ),
    "odd name": (lambda: rpc.rpc_async("w1", named(ODD_NAME, fail)), (ODD_NAME_SHOWN,)),
}


@pytest.mark.parametrize("case", UNREAD)
def test_an_unread_failure_is_logged_once(case):
    action, parts = UNREAD[case]
    check_log(action, [parts])


def test_a_failure_that_is_read_in_any_way_is_not_logged():
    def value_later():
        future = rpc.rpc_async("w1", fail)
        eventually(future.done)
        future.value()

    async def awaiting():
        await rpc.rpc_async("w1", fail)

    def read_all():
        for read in [
            lambda: rpc.rpc_sync("w1", fail),
            lambda: rpc.rpc_async("w1", fail).wait(),
            value_later,
            lambda: asyncio.run(awaiting()),
            lambda: torch.futures.wait_all([rpc.rpc_async("w1", fail)]),
            lambda: rpc.rpc_async("w1", fail).then(lambda done: done.wait()).wait(),
            lambda: rpc.remote("w1", fail).to_here(),
            lambda: rpc.remote("w0", fail).local_value(),
            lambda: rpc.remote("w1", fail).rpc_sync().upper(),
            lambda: rpc.rpc_sync("w1", rpc.RRef.to_here, (rpc.remote("w1", fail),)),
        ]:
            with pytest.raises(ValueError, match="on purpose"):
                read()
        rpc.rpc_async("w1", abs, (1,))

    check_log(read_all, [])


@job()
def test_a_failure_is_logged_only_once_its_future_is_dropped():
    logged = Logged()
    kept = rpc.rpc_async("w1", fail, ("kept",))
    eventually(kept.done)
    rpc.rpc_async("w1", fail, ("dropped",))
    eventually(lambda: logged.messages)
    assert ["dropped" in message for message in logged.messages] == [True]
    del kept
    eventually(lambda: len(logged.messages) == 2)


@job()
def test_a_timeout_is_logged_while_its_function_is_still_stuck():
    logged, latch = Logged(), Latch()
    rpc.rpc_async("w1", latch.wait, timeout=0.01)
    eventually(lambda: logged.messages)
    assert "RPC ran for more than set timeout" in logged.messages[0]
    latch.open()


def test_a_death_is_news_and_its_unread_call_a_warning():
    def driver():
        everything = Logged(logging.INFO)
        rpc.rpc_async("w1", die)
        eventually(lambda: len(everything.messages) == 2, lambda: everything.messages)
        unread, news = sorted(everything.messages)
        assert news.startswith("Worker 'w1' is gone: ")
        assert "which failed: Lost worker 'w1'" in unread

    run_with_losses(driver, workers=2, killed=[1])


def test_calls_that_a_worker_gives_up_by_leaving_are_not_logged():
    def leave():
        latch = Latch()
        for callee in ["w1", "w2", "w3"]:
            rpc.rpc_sync(
                callee, abs, (1,)
            )  # with an open link, it disconnects at the close message
            rpc.rpc_async(callee, latch.wait)
            rpc.rpc_async(callee, latch.wait).then(lambda done: done.wait())
        rpc.shutdown(graceful=False)
        latch.open()

    check_log(leave, [], workers=4)


class Failing(torch.optim.SGD):
    def step(self):
        fail()


def test_a_step_that_fails_on_several_owners_is_raised_and_not_logged():
    def step():
        weights = [rpc.remote(f"w{rank}", torch.nn.Parameter, (torch.ones(1),)) for rank in (1, 2)]
        optimizer = DistributedOptimizer(Failing, weights, lr=1)
        with pytest.raises(ValueError, match="on purpose"):
            optimizer.step()

    check_log(step, [], workers=3)


@pytest.mark.parametrize("call", [rpc.rpc_async, rpc.remote])
def test_a_handler_whose_own_calls_fail_is_not_fed_their_failures(call):
    forwarded = threading.Event()

    class Forwarding(logging.Handler):
        def emit(self, record):
            call("w1", fail, ("forwarded",))
            forwarded.set()

    def forward():
        logging.getLogger("gradwire").addHandler(Forwarding())
        rpc.rpc_async("w1", fail)
        assert forwarded.wait(LIMIT)

    check_log(forward, [CALL])


def test_a_failure_that_is_kept_unread_to_the_end_goes_to_standard_error():
    program = f"""
from gradwire import rpc
rpc.init_rpc("w0", None, 0, 1, rpc.Options(init_method="{free_url()}"))
kept = rpc.rpc_async("w0", int, ("x",))
rpc.shutdown()
"""
    _, errors = python("-c", program)
    assert errors.count("Nobody waited for the call of 'builtins:int'") == 1

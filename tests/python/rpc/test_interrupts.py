"""Ctrl-C at any moment reaches the user, and leaves no pending future and no entered context."""

import contextlib
import itertools
import random
import signal

import pytest
import torch

from gradwire import autograd, rpc
from gradwire._extension import native
from gradwire.rpc.functions import async_execution
from jobs import eventually, job
from latches import Latch

ROUNDS = 300
answers = []


def interrupt_at_random(work):
    """Repeats `work` until Ctrl-C comes, which must end it."""
    armed = True

    def interrupt(*_):
        nonlocal armed
        armed = False
        raise KeyboardInterrupt

    def repeat():
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
        while armed:
            work()

    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(ROUNDS):
        armed = True
        with pytest.raises(KeyboardInterrupt):
            repeat()
        assert native.current_context() == 0


def press_ctrl_c(_):
    signal.raise_signal(signal.SIGINT)


def fail(_):
    raise KeyError("missing")


class Answer(torch.futures.Future):
    """Appears in `answers` once gradwire waits for it."""

    def add_done_callback(self, callback):
        super().add_done_callback(callback)
        answers.append(self)


@async_execution
def answer_later():
    return Answer()


@pytest.mark.parametrize("callback", [id, lambda done: done.value(), fail])
@job()
def test_then_leaves_no_future_pending(callback):
    done, children = rpc.rpc_async("w1", int), []
    done.wait()
    interrupt_at_random(lambda: children.append(done.then(callback)))
    for child in children:
        assert child.done()
        with contextlib.suppress(KeyError):
            child.value()


@pytest.mark.parametrize("nth", [1, 2])
@job()
def test_then_passes_it_on_from_the_text_of_an_error(nth):
    turns = itertools.count(1)

    class Interrupting(RuntimeError):
        def __str__(self):
            if next(turns) == nth:
                press_ctrl_c(None)
            return "text"

    def fail_with_text(_):
        raise Interrupting

    signal.signal(signal.SIGINT, signal.default_int_handler)
    done = rpc.rpc_async("w1", int)
    done.wait()
    with pytest.raises(KeyboardInterrupt):
        done.then(fail_with_text)


@job()
def test_add_done_callback_passes_it_on():
    done = rpc.rpc_async("w1", int)
    done.wait()
    with autograd.context():
        inside = rpc.rpc_async("w1", int)
        inside.wait()
    interrupt_at_random(lambda: [each.add_done_callback(repr) for each in (done, inside)])


@job()
def test_set_result_raises_it_after_every_callback_has_run():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    latch = Latch()
    future = rpc.rpc_async("w1", latch.wait)
    last = interrupted = future.then(press_ctrl_c)
    for _ in range(40):
        last = last.then(lambda _: "ran")
    sibling = future.then(lambda done: done.value())
    with pytest.raises(KeyboardInterrupt):
        future.set_result(1)
    latch.open()
    assert (last.value(), sibling.value()) == ("ran", 1)
    with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
        interrupted.value()


@job()
def test_a_handmade_future_passes_it_on_from_a_callback_in_a_context():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    future = torch.futures.Future()
    with autograd.context():
        child = future.then(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        future.set_result(1)
    assert child.done()
    assert native.current_context() == 0


@job()
def test_completing_an_async_execution_function_passes_it_on():
    class Interrupting:
        def __reduce__(self):
            press_ctrl_c(None)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    reply = rpc.rpc_async("w0", answer_later)
    eventually(lambda: answers)
    with pytest.raises(KeyboardInterrupt):
        answers.pop().set_result(Interrupting())
    with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
        reply.wait()


@job()
def test_a_context_is_left_and_released():
    def open_and_leave():
        with autograd.context() as context, autograd.attach(context):
            pass

    interrupt_at_random(open_and_leave)


@job()
def test_an_attached_context_is_left():
    manager = autograd.context()
    context = manager.__enter__()
    native.exchange_context(0)

    def attach_and_leave():
        with autograd.attach(context):
            pass

    interrupt_at_random(attach_and_leave)
    manager.__exit__(None, None, None)


@job()
def test_references_are_freed():
    def create():
        rpc.remote("w1", list, ([rpc.RRef(1)],)).to_here()

    interrupt_at_random(create)


@job()
def test_a_wait_leaves_no_future_pending():
    futures = []

    def call_and_wait():
        futures.append(rpc.rpc_async("w1", set, ([1],)))
        futures[-1].wait()

    interrupt_at_random(call_and_wait)
    eventually(lambda: all(future.done() for future in futures))

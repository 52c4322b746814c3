"""A pass that cannot finish stops everywhere, says why, and holds nothing afterwards."""

import concurrent.futures
import gc
import os
import signal
import time
import traceback
import weakref

import pytest
import torch

from gradwire import CallTimeout, _worker, autograd, rpc
from jobs import eventually, job
from reference_model import NOT_FOUND, await_event, backward, both_kinds, set_event

SAVED = weakref.WeakSet()


class Saved:
    def __init__(self, tensor):
        self.tensor = tensor.detach()
        SAVED.add(self)


def saved_count():
    gc.collect()
    return len(SAVED)


def passes():
    return _worker.worker().counts()["passes"]


def everywhere(function, workers=4):
    return [rpc.rpc_sync(rank, function) for rank in range(workers)]


def chain(x, hooks, rank=0):
    """Goes from worker to worker. `hooks[rank]` runs in that worker's part of a pass."""
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        x = x.sin()
    if hook := hooks[rank]:
        x.register_hook(lambda gradient: hook())
    return x if rank + 1 == len(hooks) else rpc.rpc_sync(rank + 1, chain, (x, hooks, rank + 1))


def loss_with(hook, rank, workers=4):
    hooks = [hook if each == rank else None for each in range(workers)]
    return chain(torch.ones(2, requires_grad=True), hooks).sum()


def assert_a_pass_works(kind, context):
    leaf = torch.ones(2, requires_grad=True)
    backward(kind, context, chain(leaf, [None] * 4).sum())
    (expected,) = torch.autograd.grad(leaf.sin().sin().sin().sin().sum(), leaf)
    assert torch.equal(autograd.get_gradients(context).get(leaf, leaf.grad), expected)


def explode():
    raise ZeroDivisionError("planned")


def block():
    rpc.rpc_sync(0, set_event, ("blocked",))
    await_event("go on")


@both_kinds
@job(workers=4)
def test_saved_tensors_are_freed_as_the_pass_advances(kind):
    def look():
        eventually(lambda: everywhere(saved_count) == [1, 1, 0, 0])

    with autograd.context() as context:
        loss = loss_with(look, 1)
        assert everywhere(saved_count) == [1] * 4
        backward(kind, context, loss)
        assert everywhere(saved_count) == [0] * 4


@both_kinds
@pytest.mark.parametrize("rank", range(4))
@job(workers=4)
def test_an_error_stops_the_pass_everywhere_and_names_its_worker(kind, rank):
    with autograd.context() as context:
        with pytest.raises((RuntimeError, ZeroDivisionError), match="planned") as caught:
            backward(kind, context, loss_with(explode, rank))
        error = caught.value
        if (kind, rank) == ("plain", 0):  # torch's own call raises it as it is
            assert type(error) is ZeroDivisionError
        else:
            assert isinstance(error, RuntimeError)
            assert f"worker 'w{rank}'" in str(error)
            assert isinstance(error.__cause__, ZeroDivisionError)
        assert "in explode" in "".join(traceback.format_exception(error))
        assert everywhere(passes) == [0] * 4
        assert_a_pass_works(kind, context)
    del caught, error
    eventually(lambda: everywhere(saved_count) == [0] * 4)


@both_kinds
@job()
def test_a_failed_pass_frees_the_branches_that_were_waiting_their_turn(kind):
    def branches(x):
        waiting = [chain(x, [None]) for _ in range(3)]
        return sum(waiting) + chain(x, [explode])

    with autograd.context() as context:
        loss = rpc.rpc_sync(1, branches, (torch.ones(2, requires_grad=True),)).sum()
        with pytest.raises(RuntimeError, match="planned"):
            backward(kind, context, loss)
    eventually(lambda: rpc.rpc_sync(1, saved_count) == 0)


@both_kinds
@job(workers=4)
def test_another_pass_in_the_context_outlives_a_failed_one(kind):
    leaf = torch.ones(2, requires_grad=True)
    with autograd.context() as context, concurrent.futures.ThreadPoolExecutor(1) as thread:
        other = thread.submit(backward, kind, context, chain(leaf, [None, None, block]).sum())
        await_event("blocked")
        with pytest.raises(RuntimeError, match="planned"):
            backward(kind, context, loss_with(explode, 2))
        rpc.rpc_sync(2, set_event, ("go on",))
        other.result()
        (expected,) = torch.autograd.grad(leaf.sin().sin().sin().sum(), leaf)
        assert torch.equal(autograd.get_gradients(context).get(leaf, leaf.grad), expected)


@both_kinds
@pytest.mark.parametrize("rank", [0, 1, 3])
@job(workers=4)
def test_releasing_a_context_fails_its_running_pass(kind, rank):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with autograd.context() as context:
            running = thread.submit(backward, kind, context, loss_with(block, rank))
            await_event("blocked")
        rpc.rpc_sync(rank, set_event, ("go on",))
        with pytest.raises(RuntimeError, match=NOT_FOUND):
            running.result()


@both_kinds
@job(workers=4)
def test_releasing_a_context_fails_a_pass_that_another_worker_leads(kind):
    def lead(x, context):
        backward(kind, context, chain(x, [None, None, None, block], 1).sum())

    with autograd.context() as context:
        running = rpc.rpc_async(1, lead, (torch.ones(2, requires_grad=True), context))
        await_event("blocked")
    eventually(lambda: rpc.rpc_sync(2, passes) == 0)
    rpc.rpc_sync(3, set_event, ("go on",))
    with pytest.raises(RuntimeError, match=NOT_FOUND):
        running.wait()


@both_kinds
@job(workers=4)
def test_rpc_timeout_bounds_a_pass_and_its_late_gradients_are_dropped(kind):
    with autograd.context() as context:
        loss = loss_with(lambda: await_event("go on"), 2)
        usual = _worker.worker().get_timeout()
        _worker.worker().set_timeout(0.05)
        with pytest.raises(CallTimeout, match="backward pass.*w2"):
            backward(kind, context, loss)
        _worker.worker().set_timeout(usual)
        rpc.rpc_sync(2, set_event, ("go on",))
        eventually(lambda: everywhere(passes) == [0] * 4)
        assert_a_pass_works(kind, context)


@both_kinds
@pytest.mark.parametrize("root_needs_gradients", [False, True])
@job(workers=4)
def test_ctrl_c_ends_a_pass_that_waits(kind, root_needs_gradients):
    root = os.getpid()

    def interrupt():
        os.kill(root, signal.SIGINT)
        await_event("go on")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with autograd.context() as context:
        if root_needs_gradients:
            loss = loss_with(interrupt, 2)
        else:
            loss = rpc.rpc_sync(
                1, lambda: chain(torch.ones(2).requires_grad_(), [0, 0, interrupt], 1)
            )
        with pytest.raises(KeyboardInterrupt):
            backward(kind, context, loss.sum())
        rpc.rpc_sync(2, set_event, ("go on",))
        eventually(lambda: everywhere(passes) == [0] * 4)
        assert_a_pass_works(kind, context)


@both_kinds
@job()
def test_the_roots_own_work_does_not_count_against_the_timeout(kind):
    timeout = 2

    def slow(x, seconds):
        return chain(x, [lambda: time.sleep(seconds)])

    with autograd.context() as context:
        leaf = torch.zeros(2, requires_grad=True)
        middle = rpc.rpc_sync(1, slow, (leaf, 0.05))
        loss = rpc.rpc_sync(1, torch.sin, (slow(middle, timeout),)).sum()
        _worker.worker().set_timeout(timeout)
        backward(kind, context, loss)
        _worker.worker().set_timeout(0)
        assert autograd.get_gradients(context).get(leaf, leaf.grad).tolist() == [1, 1]

"""Where a context goes, and when it ends."""

import concurrent.futures

import pytest
import torch

from gradwire import autograd, rpc
from gradwire._extension import native
from jobs import assert_nothing_left, eventually, job
from reference_model import (
    NOT_FOUND,
    await_event,
    backward,
    both_kinds,
    equals_one_process,
    layer,
    set_event,
)


def current():
    return native.current_context()


def has(context):
    try:
        autograd.get_gradients(context)
    except RuntimeError as error:
        assert NOT_FOUND in str(error)
        return False
    return True


def forward_to(ranks, function, *arguments):
    if not ranks:
        return function(*arguments)
    return rpc.rpc_sync(ranks[0], forward_to, (ranks[1:], function, *arguments))


def open_contexts(count):
    ids = []
    for _ in range(count):
        with autograd.context() as context:
            ids.append(context)
    return ids


@job(workers=3)
def test_ids_are_unique_across_workers_and_threads():
    futures = [rpc.rpc_async(rank, open_contexts, (50,)) for rank in (0, 0, 1, 1, 2, 2)]
    assert len({context for future in futures for context in future.wait()}) == 300


@job()
def test_nesting_is_refused_and_leaves_the_outer_context_intact():
    with autograd.context() as context:
        with pytest.raises(RuntimeError, match="Already have an autograd context"):
            open_contexts(1)
        with pytest.raises(RuntimeError, match="Already have an autograd context"):
            rpc.rpc_sync(1, open_contexts, (1,))
        assert current() == context
        assert has(context)


@job(workers=3, num_worker_threads=1)
def test_the_id_travels_with_nested_calls_and_is_cleared_afterwards():
    with autograd.context() as context:
        assert forward_to([1, 2, 0, 1], current) == context
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(forward_to, [1, 2], current).result() == 0
    assert current() == forward_to([1], current) == 0


@job(workers=4)
def test_leaving_releases_a_context_on_workers_that_it_reached_indirectly():
    with autograd.context() as context:
        forward_to([1, 2, 3], torch.sin, torch.ones(2, requires_grad=True))
        assert forward_to([1, 2, 3], has, context)
    eventually(lambda: not any(rpc.rpc_sync(rank, has, (context,)) for rank in range(4)))


@job(workers=3)
def test_a_late_call_does_not_revive_a_released_context():
    def late(x, context):
        await_event("released")
        return rpc.rpc_sync(2, torch.sin, (x,)), rpc.rpc_sync(0, has, (context,))

    leaf = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        future = rpc.rpc_async(1, late, (leaf, context))
    rpc.rpc_sync(1, set_event, ("released",))
    result, revived = future.wait()
    assert torch.equal(result, leaf.sin())
    assert not revived
    assert_nothing_left(range(3))
    with pytest.raises(RuntimeError, match=NOT_FOUND):
        result.sum().backward()


@both_kinds
@job()
def test_a_pass_into_a_released_context_says_so_and_a_detached_tensor_is_fine(kind):
    with autograd.context():
        old = rpc.rpc_sync(1, torch.sin, (torch.ones(2, requires_grad=True),))
    with autograd.context() as context:
        with pytest.raises(RuntimeError, match=f"{NOT_FOUND}.*detach"):
            backward(kind, context, rpc.rpc_sync(1, torch.cos, (old,)).sum())
        backward(kind, context, rpc.rpc_sync(1, torch.cos, (old.detach().requires_grad_(),)).sum())


KEPT = []


def keep(x):
    KEPT.append(x.sin())


def use_kept():
    return KEPT[0].cos()


@pytest.mark.parametrize("route", [[1], [1, 2], [1, 0, 2]], ids=str)
@pytest.mark.parametrize("is_leaf", [True, False])
@job(workers=3)
def test_a_pass_with_inputs_does_not_skip_a_path_through_a_released_context(route, is_leaf):
    x = torch.ones(2, requires_grad=True)
    x = x if is_leaf else x.exp().exp().exp()
    with autograd.context():
        forward_to(route, keep, x)
    with autograd.context():
        y = forward_to(route, use_kept)
        only_that_path, one_of_two = (lambda: y.sum()), (lambda: (y + x).sum())
        for loss in (only_that_path, one_of_two):
            with pytest.raises(RuntimeError, match=f"{NOT_FOUND}.*detach"):
                torch.autograd.grad(loss(), x, allow_unused=True)
            with pytest.raises(RuntimeError, match=f"{NOT_FOUND}.*detach"):
                loss().backward(inputs=[x])
        assert torch.autograd.grad((3 * y).sum(), y)[0].tolist() == [3, 3]
        assert torch.autograd.grad((y.detach() + 2 * x).sum(), x)[0].tolist() == [2, 2]


@equals_one_process("x", "a", "b", "c")
def test_calls_in_callbacks_keep_the_context(world):
    first = world.call_async(1, layer, world.weight("x"), "a")
    second = first.then(lambda done: world.call(2, layer, done.wait(), "b"))
    third = second.then(lambda done: world.call(1, layer, done.wait(), "c"))
    world.backward(third.wait().sum())


@rpc.functions.async_execution
def deferred(world, x):
    future = world.call_async(2, layer, x, "a")
    return future.then(lambda done: world.call(0, layer, done.wait(), "b"))


@equals_one_process("x", "a", "b")
def test_calls_in_async_execution_functions_keep_the_context(world):
    x = world.weight("x")
    result = deferred(world, x).wait() if world.local else world.call(1, deferred, x)
    world.backward(result.sum())


@equals_one_process("x", "a")
def test_attach_brings_a_context_to_another_thread_and_does_not_release_it(world):
    def forward():
        with world.attached():
            result = world.call(1, layer, world.weight("x"), "a")
        assert current() == 0
        return result

    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        world.backward(other_thread.submit(forward).result().sum())


@job()
def test_attach_refuses_a_released_context_and_a_second_one():
    (released,) = open_contexts(1)
    with pytest.raises(RuntimeError, match=NOT_FOUND), autograd.attach(released):
        pass
    with autograd.context() as context:
        with pytest.raises(RuntimeError, match="Already have"), autograd.attach(released):
            pass
        with autograd.attach(context):
            pass
        assert current() == context

"""A checkpoint around calls that draw random numbers."""

import asyncio
import threading

import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from jobs import job

SIZE = 256
NO_REPLAY = "cannot repeat the random numbers"
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])


def seed_worker(seed):
    torch.manual_seed(seed)


def drop(x):
    return dropout(x, 0.5)


def drop_and_relay(x, route):
    x = drop(x)
    return drop(rpc.rpc_sync(route[0], drop_and_relay, (x, route[1:]))) if route else x


def drop_by_global_seed(x, seed):
    torch.manual_seed(seed)
    return drop(drop(x))


def drop_by_generator(x, seed):
    return x * torch.rand(SIZE, generator=torch.Generator().manual_seed(seed)).round()


def drop_in_checkpoint(x):
    return checkpoint(lambda x: drop(x).square(), x, use_reentrant=False)


def checkpoint_a_call(x):
    return checkpoint(lambda x: rpc.rpc_sync("w2", drop, (x,)).square(), x, use_reentrant=False)


def attend(x):
    rows = x.view(1, 1, 16, 16)
    return scaled_dot_product_attention(rows, rows, rows).view(-1)


async def drop_after_await(x):
    await asyncio.sleep(0)
    return drop(await rpc.rpc_async("w2", drop, (x,)))


@rpc.functions.async_execution
def drop_in_callback(x):
    return rpc.rpc_async("w2", drop, (x,)).then(lambda done: drop(done.value()))


def on(to, function, *arguments):
    return lambda x: rpc.rpc_sync(to, function, (x, *arguments))


def run(region, reentrant=None, **options):
    """The output and the gradient, and then the next random number of each worker."""
    for rank in range(3):
        rpc.rpc_sync(rank, seed_worker, (rank,))
    x = torch.linspace(1, 2, SIZE).requires_grad_()

    def squared(x):
        return region(x).square()

    with autograd.context():
        if reentrant is None:
            y = squared(x) + squared(x)
        else:
            y = sum(checkpoint(squared, x, use_reentrant=reentrant, **options) for _ in range(2))
        y.sum().backward()
    return y.detach(), x.grad, [rpc.rpc_sync(rank, torch.rand, (700,)) for rank in range(3)]


def assert_checkpoint_changes_nothing(region, reentrant, **options):
    torch.testing.assert_close(run(region, reentrant, **options), run(region))


@both_checkpoints
@job(workers=3)
def test_a_checkpoint_changes_no_number(reentrant):
    module = RemoteModule("w1", torch.nn.Dropout)
    for region in (
        module,
        lambda x: module.forward_async(x).wait(),
        lambda x: module.module_rref.rpc_sync().forward(x),
        lambda x: rpc.remote("w1", drop, (x,)).to_here(),
        lambda x: rpc.rpc_async("w1", torch.clone, (x,)).then(lambda f: module(f.value())).wait(),
        lambda x: drop(module(drop(module(x)))),
        lambda x: drop(rpc.rpc_sync("w0", drop, (x,))),
        lambda x: x * torch.no_grad()(rpc.rpc_sync)("w1", torch.randn, (SIZE,)),
        lambda x: checkpoint(lambda x: module(x).square(), module(x), use_reentrant=reentrant),
        lambda x: drop(module(on("w1", drop_and_relay, ["w2", "w0", "w1"])(x))),
        on("w1", drop_after_await),
        on("w1", drop_in_callback),
    ):
        assert_checkpoint_changes_nothing(region, reentrant)


@both_checkpoints
@pytest.mark.parametrize("preserve", [False, True])
@job(workers=3)
def test_a_call_that_is_deterministic_or_seeded_needs_no_record(reentrant, preserve):
    for region in (
        on("w1", torch.sin),
        on("w1", attend),
        on("w1", drop_by_global_seed, 7),
        on("w1", drop_by_generator, 7),
    ):
        assert_checkpoint_changes_nothing(region, reentrant, preserve_rng_state=preserve)


@both_checkpoints
@job()
def test_concurrent_calls_draw_different_masks_and_each_repeats_its_own(reentrant):
    def region(*inputs):
        futures = [rpc.rpc_async("w1", drop, (x,)) for x in inputs]
        return torch.stack([future.wait() for future in futures]).square()

    for _ in range(10):
        inputs = [torch.ones(SIZE, requires_grad=True) for _ in range(8)]
        with autograd.context():
            y = checkpoint(region, *inputs, use_reentrant=reentrant)
            y.sum().backward()
        assert len(y.unique(dim=0)) == len(inputs)
        assert torch.stack([x.grad for x in inputs]).equal(2 * y)


@job()
def test_per_context_gradients_and_a_retained_graph_repeat_the_mask():
    x = torch.ones(SIZE, requires_grad=True)
    with autograd.context() as context:
        y = checkpoint(lambda x: on("w1", drop)(x).square(), x, use_reentrant=False)
        autograd.backward(context, [y.sum()], retain_graph=True)
        autograd.backward(context, [y.sum()])
        assert autograd.get_gradients(context)[x].equal(4 * y)


@job(workers=3)
def test_a_callee_may_have_a_checkpoint_of_its_own():
    for function in (drop_in_checkpoint, checkpoint_a_call):
        assert_checkpoint_changes_nothing(on("w1", function), reentrant=False)
        with pytest.raises(RuntimeError, match=NO_REPLAY):
            run(on("w1", function), reentrant=True)
    plain = run(on("w1", drop_in_checkpoint))
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(run(on("w1", drop_in_checkpoint)), plain)


_stop = threading.Event()


def draw_until_stopped():
    while not _stop.is_set():
        torch.rand(1000)


def stop_drawing():
    _stop.set()


@job(workers=3)
def test_a_thread_that_keeps_drawing_never_causes_a_wrong_gradient():
    drawing = rpc.rpc_async("w1", draw_until_stopped)
    for function in [attend, drop] * 10:
        x = torch.ones(SIZE, requires_grad=True)
        try:
            with autograd.context():
                y = checkpoint(
                    lambda x, f: on("w1", f)(x).square(), x, function, use_reentrant=False
                )
                y.sum().backward()
        except RuntimeError as error:
            assert function is drop and "another thread" in str(error)
        else:
            assert function is attend or x.grad.equal(2 * y)
    rpc.rpc_sync("w1", stop_drawing)
    drawing.wait()


@both_checkpoints
@job(workers=3)
def test_a_replay_that_cannot_be_right_is_refused(reentrant):
    with pytest.raises(RuntimeError, match=f"{NO_REPLAY}.*preserve_rng_state=True"):
        run(on("w1", drop), reentrant, preserve_rng_state=False)

    with autograd.context():
        total = 0
        for _ in range(2):
            torch.manual_seed(0)
            x = torch.ones(SIZE, requires_grad=True)
            total += checkpoint(lambda x: on("w1", drop)(x).square(), x, use_reentrant=reentrant)
        with pytest.raises(RuntimeError, match=f"{NO_REPLAY}.*Seed the caller only once"):
            total.sum().backward()


def test_torch_marks_a_reentrant_checkpoint_as_torch_internals_assumes():
    in_forward = []

    def region(x):
        in_forward.append(not torch._C._is_fwd_grad_enabled())
        return x.sin()

    y = checkpoint(region, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert in_forward == [True]
    assert y.grad_fn.name() == "CheckpointFunctionBackward"


@job()
def test_a_gradient_hook_may_make_a_random_call():
    x = torch.ones(SIZE, requires_grad=True)
    x.register_hook(on("w1", drop))
    x.sum().backward()
    assert x.grad.unique().tolist() == [0, 2]

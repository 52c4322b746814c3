"""The features of torch's autograd work across calls as they do in one process."""

import functools
import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradwire import autograd, rpc
from jobs import job
from reference_model import World, both_kinds, equals_one_process, layer, numbers, relay


def hooked(world, tensor, name):
    tensor.register_hook(lambda gradient: world.note(name, gradient) or gradient * 2)
    return tensor


@equals_one_process("x", "a", "b", "shared", "leaf hook", "trunk hook", "peer hook")
def test_a_hook_runs_once_with_the_total_gradient(world):
    def fan_out(world):
        shared = hooked(world, world.weight("shared").sin(), "peer hook")
        return [shared.cos(), shared.square(), world.call(2, layer, shared, "b")]

    x = hooked(world, world.weight("x"), "leaf hook")
    trunk = hooked(world, x.sin(), "trunk hook")
    branches = [world.call(1, layer, each, "a") for each in (x, trunk, trunk)]
    world.backward(sum([trunk, *branches, *world.call(1, fan_out)]).sum())


@equals_one_process("x", "a", "before", "after")
def test_hooks_on_a_gradient_accumulator_run(world):
    def watched(world, x):
        result = x * world.weight("a")
        accumulator = result.grad_fn.next_functions[1][0]
        accumulator.register_prehook(lambda gradients: world.note("before", gradients[0]))
        accumulator.register_hook(lambda _, gradients: world.note("after", gradients[0]))
        return result

    world.backward(world.call(1, watched, world.weight("x")).sum())


@both_kinds
@job()
def test_a_post_accumulate_hook_sees_the_gradient(kind):
    leaf, seen = torch.ones(2, requires_grad=True), []
    leaf.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.tolist()))
    with autograd.context() as context:
        World(kind, context).backward(rpc.rpc_sync(1, torch.mul, (leaf, 3)).sum())
    assert seen == [[3, 3]]
    assert (leaf.grad is None) == (kind == "context")


KEPT = []


def keep(world, x):
    KEPT.append(layer(world, x, "a"))
    KEPT[-1].retain_grad()
    return [KEPT[-1].sin(), KEPT[-1].cos()]


def note_kept(world):
    world.note("on the peer", KEPT.pop().grad)


@equals_one_process("x", "a", "on the root", "on the peer")
def test_retain_grad_keeps_the_gradients_of_intermediate_tensors(world):
    sent = world.weight("x").sin()
    first, second = world.call(1, keep, sent)
    sent.retain_grad()
    first.retain_grad()
    world.backward((first * second * sent).sum())
    world.note("on the root", torch.stack([sent.grad, first.grad]))
    world.call(1, note_kept)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, world, x):
        ctx.world = world
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        ctx.world.note("runs", 1)
        square = ctx.world.call(2, lambda world, x: x * x, *ctx.saved_tensors)
        return None, gradient * 3 * square


def cube_twice(world, x):
    cube = Cube.apply(world, x)
    return [cube.sin(), cube.cos()]


@equals_one_process("x", "runs")
def test_a_custom_function_runs_once_and_may_make_calls_in_backward(world):
    world.backward(sum(world.call(1, cube_twice, world.weight("x"))).sum())


@equals_one_process("x", "a")
def test_received_tensors_can_be_changed_in_place(world):
    def change(world, x):
        x[:2].mul_(world.weight("a")[:2])
        return x.relu_()

    result = world.call(1, change, world.weight("x"))
    result[1:] += 2
    world.backward(result.exp_().sum())


def look_up(world, table, rows):
    return torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True)


@equals_one_process("here", "there", "sparse")
def test_sparse_gradients_stay_sparse(world):
    crossing = world.call(1, look_up, world.weight("here", 5, 3), [1, 3, 1])
    staying = [
        world.call(2, lambda world, rows: look_up(world, world.weight("there", 5, 3), rows), rows)
        for rows in ([0, 0, 4], [4, 2, 1])
    ]
    sparse = world.own("sparse", numbers("sparse", 3, 3).relu().to_sparse().requires_grad_())
    product = world.call(1, lambda world, a, b: torch.sparse.mm(a, b), sparse, crossing)
    world.backward((product * staying[0] * staying[1]).sum())
    assert world.gradients()["here"].is_sparse


def checkpointed(world, x, reentrant):
    def region(x):
        return world.call(2, relay, x.sin(), "a", 0, "b").square()

    return checkpoint(region, layer(world, x, "before"), use_reentrant=reentrant).cos()


def train_with_checkpoint(world, rank, reentrant):
    x = world.call(2, layer, world.weight("x"), "first")
    if rank == 0:
        result = checkpointed(world, x, reentrant)
    else:
        result = world.call(rank, checkpointed, x, reentrant)
    world.backward(world.call(2, layer, result, "last").sum())


CHECKPOINTED = "x", "first", "before", "a", "b", "last"


@pytest.mark.parametrize("rank", [0, 1])
@equals_one_process(*CHECKPOINTED)
def test_a_non_reentrant_checkpoint_can_contain_a_call(world, rank):
    train_with_checkpoint(world, rank, reentrant=False)


@pytest.mark.parametrize("rank", [0, 1])
@equals_one_process(*CHECKPOINTED, kinds=["plain"])
def test_a_reentrant_checkpoint_can_contain_a_call(world, rank):
    train_with_checkpoint(world, rank, reentrant=True)


@pytest.mark.parametrize("rank", [0, 1])
@job(workers=3)
def test_a_reentrant_checkpoint_is_refused_under_per_context_gradients(rank):
    with autograd.context() as context, pytest.raises(RuntimeError, match="use_reentrant"):
        train_with_checkpoint(World("context", context), rank, reentrant=True)


@functools.cache
def compiled():
    return torch.compile(lambda x, w: ((x * w).tanh(), x.sin()), backend="aot_eager")


def compiled_layer(world, x, name):
    outputs = compiled()(x, world.weight(name))
    assert "CompiledFunction" in outputs[0].grad_fn.name()
    return list(outputs)


@equals_one_process("x", "a", "b", workers=2)
def test_compiled_functions_work_on_both_sides_of_a_call(world):
    x, _ = compiled_layer(world, world.weight("x"), "a")
    world.backward(sum(world.call(1, compiled_layer, x, "b")).sum())


@pytest.mark.filterwarnings("ignore:Dynamo")
@equals_one_process("x", "a", workers=2)
def test_a_compiled_function_can_contain_a_call(world):
    def model(x):
        return world.call(1, layer, x.sin(), "a").cos().sum()

    world.backward(torch.compile(model, backend="aot_eager")(world.weight("x")))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@equals_one_process("x", "a", "b")
def test_anomaly_mode_leaves_a_healthy_pass_alone(world):
    with torch.autograd.detect_anomaly():
        world.backward(world.call(1, relay, world.weight("x"), "a", 2, "b").sum())


@both_kinds
@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
@job()
def test_anomaly_mode_finds_a_nan_on_a_peer_and_is_off_there_afterwards(kind):
    with autograd.context() as context, torch.autograd.detect_anomaly():
        loss = (rpc.rpc_sync(1, torch.sqrt, (torch.zeros(2, requires_grad=True),)) * 0).sum()
        with pytest.raises(RuntimeError, match="'w1'.*SqrtBackward0' returned nan"):
            World(kind, context).backward(loss)
    assert not rpc.rpc_sync(1, torch.is_anomaly_enabled)


@equals_one_process("x", "a")
def test_lazily_zero_and_conjugated_gradients_cross(world):
    x = world.weight("x")
    signs = world.call(1, layer, x, "a").sgn()
    conjugate = world.call(1, lambda world, x: x * (1 + 2j), x).conj()
    world.backward((signs + (conjugate * (2 - 1j)).imag).sum())


class Fused(torch.autograd.Function):
    """Triples, and adds its gradient into the engine's sum so far, if there is one."""

    @staticmethod
    def forward(ctx, x, world):
        ctx.world = world
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        (so_far, _) = ctx.input_grad_buffers
        if so_far is None:
            return gradient * 3, None
        ctx.world.note("fused")
        so_far.add_(gradient, alpha=3)
        return None, None


@pytest.mark.skipif(
    not hasattr(torch.autograd.function.FunctionCtx, "input_grad_buffers"), reason="an older torch"
)
@equals_one_process("x", "a", "fused")
def test_a_function_may_add_into_the_engines_buffer(world):
    def fan_out(world, x):
        """The product fills the buffer of `x` before the gradient for `Fused` can come back."""
        return x * world.call(2, layer, Fused.apply(x, world), "a")

    world.backward(world.call(1, fan_out, world.weight("x")).sum())


@pytest.mark.skipif(
    "disallow_implicit_grad_accumulation"
    not in inspect.signature(torch.Tensor.backward).parameters,
    reason="an older torch",
)
@job()
def test_a_ban_on_summing_gradients_counts_no_links_and_holds_on_the_root_only():
    def gradient(program):
        x = torch.zeros(2, requires_grad=True)
        with autograd.context():
            program(x).sum().backward(disallow_implicit_grad_accumulation=True)
        return x.grad.tolist()

    def twice(x):
        return x + x

    def halves(x):
        first, second = rpc.rpc_sync(1, torch.unbind, (x,))
        return first + 2 * second

    assert gradient(halves) == [1, 2]
    assert gradient(lambda x: rpc.rpc_sync(1, twice, (x,))) == [2, 2]
    with pytest.raises(RuntimeError, match="disallow_implicit_grad_accumulation"):
        gradient(lambda x: x + rpc.rpc_sync(1, torch.sin, (x,)))

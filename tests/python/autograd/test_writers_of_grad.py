"""Code that uses `.grad` itself, and optimizers that are pointed at the wrong gradients."""

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import job
from reference_model import numbers

X = numbers("x", 5, 4).float()


def seeded(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


def sgd(model):
    return DistributedOptimizer(torch.optim.SGD, parameter_rrefs(model), lr=0.1)


class InnerPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.save_for_backward(x)
        ctx.function = function
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return x.grad, None


class Recomputing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = nn.Linear(4, 4), inner()

    def forward(self, x):
        return InnerPass.apply(self.first(x), self.inner)


def linear():
    return nn.Linear(4, 4)


def assert_learns_as_in_one_process(make, *arguments, plain):
    near, far = seeded(make, *arguments), RemoteModule("w1", seeded, (make, *arguments))
    near(X).square().sum().backward()
    torch.optim.SGD(near.parameters(), lr=0.1).step()
    optimizer = sgd(far)
    with autograd.context() as context:
        loss = far(X).square().sum()
        loss.backward() if plain else autograd.backward(context, [loss])
        optimizer.step(None if plain else context)
    assert_close(far.state_dict(), near.state_dict())


@job()
def test_an_inner_pass_is_refused_only_if_it_reaches_a_parameter():
    assert_learns_as_in_one_process(Recomputing, nn.Tanh, plain=False)
    assert_learns_as_in_one_process(Recomputing, linear, plain=True)
    with pytest.raises(RuntimeError, match=r"ran a pass of its own.*loss\.backward\(\)"):
        assert_learns_as_in_one_process(Recomputing, linear, plain=False)


class Detaching(nn.Module):
    """Cuts its graph in two, and a hook on the second half runs the pass through the first."""

    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()

    def forward(self, x):
        hidden = self.first(x)
        cut = hidden.detach().requires_grad_()
        cut.register_hook(hidden.backward)
        return self.second(cut)


class AssigningHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shift = linear(), nn.Parameter(torch.ones(4))

    def forward(self, x):
        result = self.first(x) + self.shift.detach()
        result.register_hook(lambda gradient: setattr(self.shift, "grad", gradient.sum(0)))
        return result


@pytest.mark.parametrize(
    ("make", "error"), [(Detaching, "ran a pass of its own"), (AssigningHook, "may have written")]
)
@job()
def test_a_hook_that_writes_grad_is_refused(make, error):
    assert_learns_as_in_one_process(make, plain=True)
    with pytest.raises(RuntimeError, match=error):
        assert_learns_as_in_one_process(make, plain=False)


class FusedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x + weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.grad = gradient.sum(0)
        return None, None


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return FusedGradient.apply(x, self.weight)


@job()
def test_a_function_that_assigns_grad_is_refused():
    assert_learns_as_in_one_process(Fused, plain=True)
    with pytest.raises(RuntimeError, match=r"may have written `\.grad` itself"):
        assert_learns_as_in_one_process(Fused, plain=False)


def step_in_backward(parameter):
    parameter.detach().sub_(parameter.grad, alpha=0.5)
    parameter.grad = None


def hooked():
    layer = linear()
    layer.weight.register_post_accumulate_grad_hook(step_in_backward)
    layer.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", -bias.grad))
    return layer


@job()
def test_post_accumulate_hooks_see_and_change_the_gradient_in_the_context():
    assert_learns_as_in_one_process(hooked, plain=False)


def join_process_group(path, rank):
    distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)


def sharded():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(seeded(linear), mesh=distributed.init_device_mesh("cpu", (2,)))


def train_sharded():
    model = sharded()
    with autograd.context() as context:
        autograd.backward(context, [model(X).square().sum()])


@job()
def test_an_fsdp_module_is_refused(tmp_path):
    joined = [
        rpc.rpc_async(rank, join_process_group, (tmp_path / "store", rank)) for rank in (0, 1)
    ]
    torch.futures.wait_all(joined)
    for future in [rpc.rpc_async(rank, train_sharded) for rank in (0, 1)]:
        with pytest.raises(RuntimeError, match="FSDP module cannot keep its gradients"):
            future.wait()


def far_and_near():
    return [RemoteModule("w1", linear), linear()]


@job()
def test_a_step_of_the_context_after_a_plain_pass_is_refused():
    for model in far_and_near():
        optimizer = sgd(model)
        with autograd.context() as context:
            model(X).sum().backward()
            with pytest.raises(RuntimeError, match="without the context"):
                optimizer.clip_grad_norm_(1.0, context)
            with pytest.raises(RuntimeError, match="without the context"):
                optimizer.step(context)


@pytest.mark.parametrize("set_to_none", [False, True])
@job()
def test_a_plain_step_after_a_pass_of_the_context_is_refused(set_to_none):
    for model in far_and_near():
        optimizer = sgd(model)
        with autograd.context():
            model(X).sum().backward()
        optimizer.zero_grad(set_to_none)
        with autograd.context() as context:
            autograd.backward(context, [model(X).sum()])
        with pytest.raises(RuntimeError, match="Pass the context's id"):
            optimizer.step()


@job()
def test_gradients_copied_from_a_context_to_grad_can_be_stepped():
    model = linear()
    before = model.bias.detach().clone()
    with autograd.context() as context:
        autograd.backward(context, [model(X).sum()])
        model.bias.grad = autograd.get_gradients(context)[model.bias]
    sgd(model).step()
    assert_close(model.bias.detach(), before - 0.5)

"""Any backward gives the gradients of one process."""

import pytest
import torch
from split_models import OWNERS, assert_same, backward_once, blocks, local
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire import _worker, rpc
from jobs import job


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(x.detach().numpy() ** 3) * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * 3 * x**2 * weight, (gradient * x**3).sum(0)


def custom_function(model):
    Cube.apply(model(torch.randn(5, 8)), model[0].linear.bias).sum().backward()


def hooks(model):
    seen = []
    model[0].linear.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[3].norm.bias.register_post_accumulate_grad_hook(lambda p: seen.append(local(p.grad)))
    model[1].register_forward_hook(lambda module, inputs, output: output * 2)
    model[2].register_full_backward_hook(lambda module, ins, outs: (ins[0] + outs[0],))
    hidden = model[:2](torch.randn(5, 8))
    hidden.retain_grad()
    hidden.register_hook(seen.append)
    model[2:](hidden).square().sum().backward()
    return seen, hidden.grad


def gradient_penalty(model):
    x = torch.randn(5, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward()
    return slope, x.grad


def two_passes_over_one_graph(model):
    output = model(torch.randn(5, 8))
    output[0].sum().backward(retain_graph=True, inputs=list(model[1].parameters()))
    output.backward(torch.randn(5, 8))


def functional_transforms(model):
    x = torch.randn(8)
    return torch.func.jacrev(model.eval())(x), torch.func.jvp(model, (x,), (x,))


def checkpoints(model):
    x = torch.randn(5, 8, requires_grad=True)
    hidden = checkpoint(model[:3], x, use_reentrant=False)
    checkpoint(model[3:], hidden, use_reentrant=True).sum().backward()
    return x.grad


@pytest.mark.parametrize(
    "scenario",
    [
        custom_function,
        hooks,
        gradient_penalty,
        two_passes_over_one_graph,
        functional_transforms,
        checkpoints,
    ],
)
@job(workers=3)
def test_the_gradients_are_those_of_one_process(scenario):
    assert_same(lambda: blocks(dropout=0.2), scenario)


@job(workers=3)
def test_sparse_gradients():
    def scenario(model):
        model(torch.tensor([1, 3, 1])).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    assert_same(lambda: nn.Sequential(nn.Embedding(5, 8, sparse=True), *blocks()), scenario)


@job(workers=3)
def test_each_gradient_lies_with_its_parameter():
    model = gradwire.split(nn.Sequential(nn.Linear(4000, 8), nn.Linear(8, 8)), OWNERS)
    backward_once(model, 500, 4000)
    assert [gradwire.owner(each.grad) for each in model.parameters()] == ["w1", "w1", "w2", "w2"]


@job(workers=3)
def test_a_changed_weight_fails_the_pass_as_in_one_process():
    model = gradwire.split(blocks(), OWNERS)
    output = model(torch.randn(5, 8))
    with torch.no_grad():
        model[3].linear.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def count_storages():
    return _worker.worker().counts()["remote_storages"]


def storages_on_owners():
    _worker.worker().synchronize_tensors()
    return sum(rpc.rpc_sync(name, count_storages) for name in OWNERS)


@job(workers=3)
def test_a_graph_is_freed_on_the_owners_with_or_without_a_pass():
    model = gradwire.split(blocks(), OWNERS)
    weights = storages_on_owners()
    assert weights == 16
    output = model(torch.randn(5, 8))
    assert storages_on_owners() > weights + 12
    del output
    assert storages_on_owners() == weights
    backward_once(model)
    model.zero_grad()
    assert storages_on_owners() == weights


@job(workers=3)
def test_a_checkpoint_saves_the_owners_memory():
    model = gradwire.split(blocks(20), OWNERS)
    weights = storages_on_owners()
    output = checkpoint(model, torch.randn(5, 8), use_reentrant=False)
    assert storages_on_owners() == weights + 1
    output.sum().backward()


def bytes_by_peer():
    return {link["peer"]: link["bytes_received"] for link in _worker.worker().links()}


@job(workers=3)
def test_activations_go_from_owner_to_owner():
    model = gradwire.split(blocks(width=64), OWNERS)
    backward_once(model, 4096, 64).sum().item()
    activation = 4096 * 64 * 4
    assert sum(bytes_by_peer().values()) < activation / 8
    assert activation <= rpc.rpc_sync("w2", bytes_by_peer)["w1"] < 1.1 * activation

"""The distributed optimizer, against local ones."""

import copy
import threading

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import job


@pytest.fixture(scope="module", autouse=True)
def imported_before_forking():
    """Making the first optimizer imports much of torch."""
    torch.optim.SGD([torch.zeros(1)])


class Broken(torch.optim.SGD):
    def step(self):
        raise ArithmeticError("cannot step")


def parameters_of(module):
    return [rpc.RRef(each) for each in module.local_value().parameters()]


def ones(owner):
    return rpc.remote(owner, nn.Parameter, (torch.ones(2),))


def step_on_sum(optimizer, rrefs):
    with autograd.context() as context:
        autograd.backward(context, [sum(rref.to_here().sum() for rref in rrefs)])
        optimizer.step(context)


def train(rref, steps):
    optimizer = DistributedOptimizer(torch.optim.SGD, [rref], lr=1)
    for _ in range(steps):
        step_on_sum(optimizer, [rref])


@pytest.mark.parametrize(
    ("kind", "args", "kwargs"),
    [
        (torch.optim.SGD, (0.1,), {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.AdamW, (), {"lr": 0.1, "foreach": True}),
        (torch.optim.Adagrad, (), {}),
        (lambda parameters: torch.optim.RMSprop(parameters, lr=0.02), (), {}),
    ],
)
@job(workers=3)
def test_steps_on_three_owners_match_a_local_optimizer(kind, args, kwargs):
    whole = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    layers = [rpc.remote(rank, copy.deepcopy, (layer,)) for rank, layer in enumerate(whole)]
    rrefs = [p for layer in layers for p in rpc.rpc_sync(layer.owner(), parameters_of, (layer,))]
    local = kind(whole.parameters(), *args, **kwargs)
    distributed = DistributedOptimizer(kind, iter(rrefs), *args, **kwargs)
    for x in torch.randn(5, 4, 3):
        local.zero_grad()
        whole(x).square().mean().backward()
        local.step()
        with autograd.context() as context:
            for layer in layers:
                x = layer.rpc_sync().forward(x)
            autograd.backward(context, [x.square().mean()])
            distributed.step(context)
    torch.testing.assert_close([rref.to_here() for rref in rrefs], list(whole.parameters()))


@job()
def test_sparse_gradients_reach_a_sparse_optimizer():
    local, words = nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3, 1])
    remote = rpc.remote("w1", copy.deepcopy, (local,))
    rrefs = rpc.rpc_sync("w1", parameters_of, (remote,))
    with autograd.context() as context:
        autograd.backward(context, [remote.rpc_sync().forward(words).sum()])
        DistributedOptimizer(torch.optim.SparseAdam, rrefs).step(context)
    local(words).sum().backward()
    torch.optim.SparseAdam(local.parameters()).step()
    torch.testing.assert_close(rrefs[0].to_here(), local.weight)


@job(workers=3)
def test_parameters_and_owners_without_gradients_are_skipped():
    used, unused, idle = ones("w1"), ones("w1"), ones("w2")
    optimizer = DistributedOptimizer(torch.optim.SGD, [used, unused, idle], lr=1, weight_decay=1)
    step_on_sum(optimizer, [used, unused])
    step_on_sum(optimizer, [used])
    assert [each.to_here().tolist() for each in (used, unused, idle)] == [[-1, -1]] * 2 + [[1, 1]]


@job()
def test_a_tied_weight_is_stepped_once():
    first = ones("w1")
    second = rpc.rpc_sync("w1", lambda rref: rpc.RRef(rref.local_value()), (first,))
    optimizer = DistributedOptimizer(torch.optim.SGD, [first, second, first], lr=1)
    step_on_sum(optimizer, [first, second])
    assert first.to_here().tolist() == [-1, -1]


@job()
def test_a_step_neither_uses_nor_changes_grad():
    parameter = nn.Parameter(torch.ones(2))
    before = parameter.grad = torch.full((2,), 100.0)
    train(rpc.RRef(parameter), 1)
    assert parameter.tolist() == [0, 0]
    assert parameter.grad is before
    assert before.tolist() == [100, 100]


@job(workers=4, num_worker_threads=2)
def test_no_step_of_several_trainers_is_lost():
    shared = ones("w1")
    torch.futures.wait_all([rpc.rpc_async(rank, train, (shared, 25)) for rank in [0, 1, 2, 3] * 2])
    assert shared.to_here().tolist() == [-199, -199]


@pytest.mark.parametrize("owner", ["w0", "w1"])
@job()
def test_errors_of_the_optimizer_reach_the_trainer(owner):
    rref = ones(owner)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(torch.optim.SGD, [rref], lr=-1)
    with pytest.raises(ArithmeticError, match="cannot step"):
        step_on_sum(DistributedOptimizer(Broken, [rref]), [rref])
    assert rpc.rpc_sync(owner, lambda: rref.local_value().grad) is None
    train(rref, 1)
    assert rref.to_here().tolist() == [0, 0]


@job()
def test_bad_input_is_refused_with_its_cause():
    with pytest.raises(TypeError, match="RRef to a parameter, not a Parameter"):
        DistributedOptimizer(torch.optim.SGD, nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="empty"):
        DistributedOptimizer(torch.optim.SGD, [])
    with pytest.raises(TypeError, match="only optimize Tensors.*lock"):
        DistributedOptimizer(torch.optim.SGD, [rpc.remote("w1", threading.Lock)])
    optimizer = DistributedOptimizer(torch.optim.SGD, [ones("w1")])
    with autograd.context() as released:
        pass
    with pytest.raises(RuntimeError, match=f"context.*{released}"):
        optimizer.step(released)

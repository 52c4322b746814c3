"""A job of 64 processes."""

import pytest
import torch

from callees import link_kind
from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import job

WORKERS = 64


def make_weight(rank):
    return torch.linspace(-1, rank / WORKERS, 4).requires_grad_()


def apply(weight, x):
    return x + torch.tanh(weight * x) / WORKERS


def apply_there(rref, x):
    return apply(rref.local_value(), x)


def linked_ranks():
    return [rank for rank in range(WORKERS) if link_kind(rank)]


@pytest.mark.usefixtures("optimizers_imported")
@job(workers=WORKERS)
def test_sixty_four_workers_train_a_layer_each_as_one_process_does():
    weights = [make_weight(rank) for rank in range(WORKERS)]
    rrefs = [rpc.remote(rank, make_weight, (rank,)) for rank in range(WORKERS)]
    local = torch.optim.SGD(weights, lr=1.0)
    distributed = DistributedOptimizer(torch.optim.SGD, rrefs, lr=1.0)
    for _ in range(2):
        here = there = torch.ones(4)
        with autograd.context() as context:
            for weight, rref in zip(weights, rrefs, strict=True):
                here = apply(weight, here)
                there = rpc.rpc_sync(rref.owner(), apply_there, (rref, there))
            autograd.backward(context, [there.square().sum()])
            distributed.step(context)
        local.zero_grad()
        here.square().sum().backward()
        local.step()
    torch.testing.assert_close([rref.to_here() for rref in rrefs], weights)
    assert not weights[1].equal(make_weight(1))
    assert [rpc.rpc_sync(rank, linked_ranks) for rank in range(1, WORKERS)] == [[0]] * (WORKERS - 1)

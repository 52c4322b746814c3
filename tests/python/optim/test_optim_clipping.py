"""Clipping by the norm over all owners, against torch's in one process."""

import math

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import job
from placements import backward, exactly, spread, whole_model

pytestmark = pytest.mark.usefixtures("optimizers_imported")


@pytest.mark.parametrize("per_context", [False, True])
@job(workers=3)
def test_the_norm_and_the_step_have_the_bits_of_one_process(per_context):
    whole = whole_model()
    split = spread(whole)
    plain = torch.optim.SGD(whole.parameters(), lr=0.1)
    optimizer = DistributedOptimizer(torch.optim.SGD, parameter_rrefs(split), lr=0.1)
    for max_norm, norm_type, depth in [
        (0.3, 2, 4),
        (1e6, 2, 4),
        (0.3, 1, 2),  # leaves one owner with no gradient, and one with some
        (0.01, math.inf, 4),
        (1e-4, -math.inf, 2),
    ]:
        batch = torch.randn(4, 3)
        plain.zero_grad()
        backward(whole[:depth], batch)
        expected = nn.utils.clip_grad_norm_(whole.parameters(), max_norm, norm_type)
        plain.step()
        optimizer.zero_grad()
        with autograd.context() as context:
            loss = split[:depth](batch).square().sum()
            autograd.backward(context, [loss]) if per_context else loss.backward()
            where = context if per_context else None
            exactly(optimizer.clip_grad_norm_(max_norm, where, norm_type=norm_type), expected)
            optimizer.step(where)
        exactly(split.state_dict(), whole.state_dict())


@job()
def test_a_sparse_gradient_counts_as_its_dense_form():
    dense, words = nn.Embedding(5, 2), torch.tensor([1, 3, 1])
    sparse = RemoteModule("w1", nn.Embedding, (5, 2), {"sparse": True})
    sparse.load_state_dict(dense.state_dict())
    optimizer = DistributedOptimizer(torch.optim.SGD, parameter_rrefs(sparse), lr=1)
    backward(sparse, words[:0])
    assert optimizer.clip_grad_norm_(0.1, norm_type=math.inf) == 0
    for module in (dense, sparse):
        backward(module, words)
    expected = nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
    torch.testing.assert_close(optimizer.clip_grad_norm_(0.1), expected)
    optimizer.step()
    torch.optim.SGD(dense.parameters(), lr=1).step()
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict())


@job()
def test_no_gradients_bad_gradients_and_bad_limits():
    local, far = nn.Parameter(torch.ones(2)), rpc.remote("w1", nn.Parameter, (torch.ones(2),))
    optimizer = DistributedOptimizer(torch.optim.SGD, [local, far])
    exactly(optimizer.clip_grad_norm_(1), torch.tensor(0.0))
    with autograd.context():
        (local + far.to_here() * math.nan).sum().backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        optimizer.clip_grad_norm_(1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="must not be negative"):
        optimizer.clip_grad_norm_(-1)
    assert local.grad.tolist() == [1, 1]
    assert optimizer.clip_grad_norm_(1).isnan()
    assert local.grad.isnan().all()

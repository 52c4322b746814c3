"""Runs a scenario on a model in one process and on its split twin, and compares what it returns."""

import torch
from torch import nn

import gradwire

OWNERS = ["w1", "w2"]


class Block(nn.Module):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(self.norm(x)).tanh())


def blocks(count=4, **options):
    return nn.Sequential(*(Block(**options) for _ in range(count)))


def local(value):
    """A copy with plain tensors, as they are now."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            return value.to_dense()
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    if isinstance(value, dict):
        return {key: local(each) for key, each in value.items()}
    return [local(each) for each in value] if isinstance(value, (list, tuple)) else value


def gradients(model):
    return local({name: each.grad for name, each in model.named_parameters()})


def assert_same(make, scenario, workers=OWNERS, tolerance=0):
    """Also compares the weights, the gradients and the generator afterwards. Returns the twin."""
    outcomes = []
    for is_split in (False, True):
        torch.manual_seed(0)
        model = make()
        if is_split:
            assert gradwire.split(model, workers) is model
            assert any(map(gradwire.owner, model.parameters()))
        result = local(scenario(model))
        outcomes.append([result, local(model.state_dict()), gradients(model), torch.rand(1)])
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=tolerance, atol=tolerance)
    return model


def backward_once(model, *shape):
    output = model(torch.randn(*shape or (5, 8)))
    output.square().mean().backward()
    return output


def train(model, optimizer, steps=3):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(backward_once(model).sum().item())
        optimizer.step()
    return losses

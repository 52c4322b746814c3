"""One model in one process and spread over three workers."""

import copy

import torch
from torch import nn

from gradwire import autograd
from gradwire.nn import RemoteModule


def exactly(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def whole_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(4)))


def spread(whole, places=("w1", None, "w2", "w1")):
    """A copy with each layer on the given worker, or for None here."""
    return nn.Sequential(
        *(
            RemoteModule(place, copy.deepcopy, (layer,)) if place else copy.deepcopy(layer)
            for place, layer in zip(places, whole, strict=True)
        )
    )


def backward(model, batch):
    with autograd.context():
        model(batch).square().sum().backward()


def learn(model, optimizer, batches, schedule=None):
    for batch in batches:
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()
        if schedule:
            schedule.step()


def assert_same_optimizer_state(actual, expected):
    assert actual.keys() == expected.keys()
    assert actual["param_groups"] == expected["param_groups"]
    exactly(actual["state"], expected["state"])

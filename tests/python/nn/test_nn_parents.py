"""Ordinary code that treats a RemoteModule as if its module were local."""

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer
from jobs import job

pytestmark = pytest.mark.usefixtures("optimizers_imported")

X = torch.ones(2, 4)


def parent():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(RemoteModule("w1", nn.Linear, (4, 4))))


def train(model, *optimizers):
    for _ in range(3):
        model.zero_grad()
        with autograd.context():
            model(X).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def stock(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)


def remote_weight(model):
    return model.state_dict()["1.0.weight"]


@job()
def test_an_optimizer_that_misses_the_remote_weights_is_stopped():
    model = parent()
    with pytest.raises(RuntimeError, match=r"RemoteModule '1\.0'.*parameter_rrefs"):
        train(model, stock(model))


@job()
def test_remote_weights_may_be_frozen_or_have_an_optimizer_of_their_own():
    frozen = parent()
    frozen[1].requires_grad_(False)
    before = frozen[0].weight.detach().clone()
    train(frozen, stock(frozen))
    assert not frozen[0].weight.equal(before)

    model = parent()
    before = remote_weight(model)
    remote = DistributedOptimizer(torch.optim.SGD, model[1][0].remote_parameters(), lr=0.01)
    train(model, stock(model))  # the other optimizer steps more rarely
    train(model, stock(model), remote)
    assert not remote_weight(model).equal(before)


def attribute_of(rref, name):
    return getattr(rref.local_value(), name, "missing")


def on_owner(handle, name):
    return rpc.rpc_sync("w1", attribute_of, (handle.get_module_rref(), name))


@job()
def test_an_attribute_set_on_the_handle_reaches_the_module():
    dropout = RemoteModule("w1", nn.Dropout, (0.0,))
    dropout.p = 1.0
    assert dropout.p == 1.0
    assert not dropout(X).any()
    dropout.training = False
    assert dropout(X).equal(X)
    dropout.label = "mine"
    assert on_owner(dropout, "label") == "mine"
    del dropout.label
    assert on_owner(dropout, "label") == "missing"


@job()
def test_a_parameter_cannot_be_tied_through_the_handle():
    layer = RemoteModule("w1", nn.Linear, (4, 4))
    with pytest.raises(AttributeError, match="would get a copy"):
        layer.weight = nn.Linear(4, 4).weight


class Tagged(RemoteModule):
    def __init__(self):
        super().__init__("w1", nn.Dropout, (0.0,))
        self.p = "the subclass's own"


@job()
def test_a_subclass_keeps_its_own_attributes():
    assert on_owner(Tagged(), "p") == 0.0


def nested():
    return nn.Sequential(nn.Linear(4, 4), RemoteModule("w1", nn.Linear, (4, 4)))


@job()
def test_a_module_that_holds_another_of_its_worker_can_be_loaded():
    model = RemoteModule("w1", nested)
    state = {key: torch.ones_like(value) for key, value in model.state_dict().items()}
    del state["1.bias"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["1.bias"]
    assert all(model.state_dict()[key].equal(value) for key, value in state.items())

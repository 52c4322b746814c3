"""Ordinary code that treats a RemoteModule as if its module were local."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import job, joiner, run_processes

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


@job()
def test_an_optimizer_with_only_frozen_local_parameters_is_stopped():
    model = parent()
    model[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"RemoteModule '1\.0'.*parameter_rrefs"):
        train(model, torch.optim.SGD(model.parameters(), lr=0.01))


def only_remote():
    return nn.Sequential(RemoteModule("w0", nn.Linear, (4, 4)))


@job()
def test_weights_behind_two_handles_are_missed_too():
    model = nn.Sequential(nn.Linear(4, 4), RemoteModule("w1", only_remote))
    with pytest.raises(RuntimeError, match="RemoteModule '1'"):
        train(model, stock(model))
    train(model, stock(model), DistributedOptimizer(torch.optim.SGD, parameter_rrefs(model[1])))


def test_local_layers_train_on_after_their_job_has_ended():
    def body(rank):
        joiner(1)(rank)
        model = nn.Sequential(nn.Linear(4, 4), RemoteModule("w0", nn.Linear, (4, 4)))
        model(X).sum()
        rpc.shutdown()
        for rejoin in (False, True):
            if rejoin:
                joiner(1)(rank)
            optimizer, before = stock(model), model[0].bias.detach().clone()
            for _ in range(2):
                optimizer.zero_grad()
                model[0](X).sum().backward()
                optimizer.step()
            torch.testing.assert_close(model[0].bias, before - 2 * 0.01 * len(X))
        rpc.shutdown()

    run_processes(1, body)


@job()
def test_threads_may_list_new_parents_at_once():
    def count_parameters(handle):
        parents = [nn.Sequential(handle) for _ in range(400)]
        return sum(len(list(each.parameters())) for each in parents)

    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(3) as threads:
        handles = [RemoteModule("w1", nn.Linear, (1, 1))] * 3
        assert list(threads.map(count_parameters, handles)) == [0] * 3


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


@job()
def test_no_member_that_the_module_would_use_stays_on_the_handle():
    norm, layers = RemoteModule("w1", nn.BatchNorm1d, (4,)), RemoteModule("w1", nn.Sequential)
    for assign in (
        lambda: setattr(norm, "running_mean", nn.Buffer(torch.ones(4))),
        lambda: norm.register_buffer("running_mean", torch.ones(4)),
        lambda: norm.register_parameter("bias", None),
        lambda: setattr(layers, "last", nn.Tanh()),
        lambda: layers.add_module("last", nn.Tanh()),
        lambda: layers.register_module("last", nn.Tanh()),
    ):
        with pytest.raises(AttributeError, match="Assign it on the owner"):
            assign()
    norm.register_buffer("extra", torch.ones(1))
    assert [name for name, _ in norm.named_buffers()] == ["extra"]


class Masked(nn.Module):
    mask = None

    def forward(self, x):
        return x * self.mask


@job()
def test_gradients_come_back_through_an_attribute_or_it_is_refused():
    layer, gate = RemoteModule("w1", Masked), torch.ones(4, requires_grad=True)
    with autograd.context():
        layer.mask = 3 * gate
        layer(X).sum().backward()
    assert gate.grad.tolist() == [6] * 4
    with pytest.raises(AttributeError, match="inside the context, or detach it"):
        layer.mask = 3 * gate
    layer.mask = gate.detach()
    assert layer(X).equal(X)


@job()
def test_an_attribute_that_only_the_module_has_can_be_deleted():
    dropout = RemoteModule("w1", nn.Dropout)
    del dropout.p
    assert on_owner(dropout, "p") == "missing"
    with pytest.raises(AttributeError):
        del dropout.p


class Tagged(RemoteModule):
    def __init__(self):
        super().__init__("w1", nn.Dropout, (0.0,))
        self.p = "the subclass's own"

    def __setattr__(self, name, value):
        super().__setattr__(name, value)


@job()
def test_a_subclass_keeps_its_own_attributes():
    handle = Tagged()
    assert on_owner(handle, "p") == 0.0
    handle.inplace = True
    assert on_owner(handle, "inplace") is True


def nested():
    return nn.Sequential(nn.Linear(4, 4), RemoteModule("w1", nn.Linear, (4, 4)))


@job()
def test_a_module_that_holds_another_of_its_worker_can_be_loaded():
    model = RemoteModule("w1", nested)
    state = {key: torch.ones_like(value) for key, value in model.state_dict().items()}
    del state["1.bias"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["1.bias"]
    assert all(model.state_dict()[key].equal(value) for key, value in state.items())

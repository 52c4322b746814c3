"""`copy.deepcopy` of what holds references."""

import copy
import threading
import types

import pytest
import torch
from torch import nn

from callees import parameters_of
from gradwire import rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer
from jobs import eventually, job


def values_of(rrefs):
    return [rref.to_here().tolist() for rref in rrefs]


def set_item(rref, key, value):
    rref.local_value()[key] = value


def item_of(rref, key):
    return rref.local_value()[key]


def zero(rref):
    rref.local_value().detach().zero_()


@job()
def test_a_deep_copy_has_its_own_values_on_the_same_owners():
    originals = [rpc.remote("w1", list, ([1],)), rpc.RRef([1])]
    for original, duplicate in zip(originals, copy.deepcopy(originals), strict=True):
        original.rpc_sync().append(2)
        assert (duplicate.to_here(), duplicate.owner()) == ([1], original.owner())


def wide_model():
    return nn.ParameterList(torch.zeros(1) for _ in range(200))


_stop_stepping = threading.Event()


def step_until_stopped(model):
    parameters = model.remote_parameters()
    optimizer = DistributedOptimizer(CountingSteps, parameters)
    while not _stop_stepping.is_set():
        optimizer.step()


def stop_stepping():
    _stop_stepping.set()


class CountingSteps(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().add_(1)


@job(workers=3)
def test_a_copy_has_the_weights_of_one_step_while_another_trainer_steps(optimizers_imported):
    model = RemoteModule("w1", wide_model)
    stepping = rpc.rpc_async("w2", step_until_stopped, (model,))
    eventually(lambda: stepping.done() or model.state_dict()["0"].item() > 0)
    for _ in range(5):
        assert len({weight.item() for weight in copy.deepcopy(model).state_dict().values()}) == 1
    rpc.rpc_sync("w2", stop_stepping)
    stepping.wait()


@job(workers=3)
def test_ties_and_cycles_across_workers_are_kept():
    first, second, here = rpc.remote("w1", dict), rpc.remote("w2", dict), rpc.RRef({})
    ring = [first, second, here]

    def link(rref, following):
        rpc.rpc_sync(rref.owner(), set_item, (rref, "next", following))

    def walk(rref):
        for _ in ring:
            yield (rref := rpc.rpc_sync(rref.owner(), item_of, (rref, "next")))

    for rref, following in zip(ring, [second, here, first], strict=True):
        link(rref, following)
    duplicates = copy.deepcopy(ring)
    for number, duplicate in enumerate(duplicates):
        rpc.rpc_sync(duplicate.owner(), set_item, (duplicate, "number", number))
    assert [each.rpc_sync().get("number") for each in walk(duplicates[0])] == [1, 2, 0]
    assert [each.rpc_sync().get("number") for each in ring] == [None] * 3
    for rref in (*ring, *duplicates):
        link(rref, None)  # a cycle of references is never freed


@job()
def test_references_to_parameters_follow_the_copy_of_their_module():
    model = nn.Sequential(RemoteModule("w1", nn.Linear, (2, 2)))
    model.weights = model[0].remote_parameters()
    before = values_of(model.weights)
    duplicate = copy.deepcopy(model)
    rpc.rpc_sync("w1", zero, (duplicate.weights[0],))
    assert duplicate.state_dict()["0.weight"].tolist() == [[0, 0], [0, 0]]
    assert values_of(model.weights) == before


@job()
def test_the_groups_of_a_scheduled_optimizer_are_copied_as_a_plain_ones(optimizers_imported):
    weights = rpc.rpc_sync("w1", parameters_of, (rpc.remote("w1", nn.Linear, (2, 2)),))
    optimizer = DistributedOptimizer(torch.optim.SGD, weights, lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    (group,), before = copy.deepcopy(optimizer.param_groups), values_of(weights)
    optimizer.step()
    scheduler.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    scheduler.load_state_dict(copy.deepcopy(scheduler.state_dict()))
    assert optimizer.param_groups[0]["params"] == weights
    rpc.rpc_sync("w1", zero, (weights[0],))
    assert (group["lr"], values_of(group["params"])) == (0.5, before)


@job()
def test_a_value_that_cannot_be_copied_says_how_to_share_it():
    holder = types.SimpleNamespace(server=rpc.remote("w1", lambda: [threading.Lock()]))
    with pytest.raises(RuntimeError, match="cannot deep-copy the list that an RRef.*memo"):
        copy.deepcopy(holder)
    assert copy.deepcopy(holder, {id(holder.server): holder.server}).server is holder.server

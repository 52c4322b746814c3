"""Parameter groups and schedulers, against a plain optimizer."""

import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from gradwire import rpc
from gradwire.nn import named_parameter_rrefs, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import job
from placements import assert_same_optimizer_state, exactly, learn, spread, whole_model

pytestmark = pytest.mark.usefixtures("optimizers_imported")


class Counting(torch.optim.Optimizer):
    """Keeps a count in its groups, as some published optimizers do."""

    def __init__(self, parameters, lr=0.5):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["count"] * parameter.grad


class Shaped(torch.optim.Optimizer):
    def __init__(self, parameters, rates, shape):
        super().__init__(parameters, {"rates": rates, "shape": shape})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= float(group["rates"][0]) * group["shape"](parameter.grad)


def two_groups(parameters):
    parameters = list(parameters)
    return [{"params": parameters[::2], "weight_decay": 0.2}, {"params": parameters[1:4:2]}]


def options(optimizer):
    return [{**group, "params": len(group["params"])} for group in optimizer.param_groups]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.StepLR(o, 2),
        lambda o: lr_scheduler.LambdaLR(o, [lambda step: 0.9**step, lambda step: step]),
        lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.2], total_steps=8),  # changes betas too
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 4)], [2]
        ),
    ],
)
@job(workers=3)
def test_stock_schedulers_drive_each_group_on_each_owner(schedule):
    whole, batches = whole_model(), torch.randn(6, 4, 3)
    split = spread(whole)
    plain = torch.optim.AdamW(two_groups(whole.parameters()), 0.05)
    optimizer = DistributedOptimizer(torch.optim.AdamW, two_groups(parameter_rrefs(split)), 0.05)
    assert optimizer.defaults == plain.defaults
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        learn(whole, plain, batches, schedule(plain))
        learn(split, optimizer, batches, schedule(optimizer))
    assert options(optimizer) == options(plain)
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_a_learning_rate_that_is_a_tensor_is_followed_as_it_changes_in_place():
    whole, batches = whole_model(), torch.randn(4, 4, 3)
    split = spread(whole)
    plain = torch.optim.Adam(whole.parameters(), lr=torch.tensor(0.1))
    optimizer = DistributedOptimizer(torch.optim.Adam, parameter_rrefs(split), lr=torch.tensor(0.1))
    learn(whole, plain, batches, lr_scheduler.ExponentialLR(plain, 0.5))
    learn(split, optimizer, batches, lr_scheduler.ExponentialLR(optimizer, 0.5))
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_options_that_are_no_plain_data_travel_and_are_followed():
    whole, batches = whole_model(), torch.randn(3, 4, 3)
    split = spread(whole)
    plain = Shaped(whole.parameters(), np.array([0.1]), lambda gradient: gradient.tanh())
    optimizer = DistributedOptimizer(
        Shaped, parameter_rrefs(split), np.array([0.1]), lambda gradient: gradient.tanh()
    )
    for model, each in ((whole, plain), (split, optimizer)):
        learn(model, each, batches)
        each.param_groups[0]["rates"] *= 3
        each.param_groups[0]["shape"] = lambda gradient: gradient.sign()
        learn(model, each, batches)
        each.load_state_dict(each.state_dict())
        learn(model, each, batches)
    exactly(split.state_dict(), whole.state_dict())


@job()
def test_a_local_owner_gets_what_cannot_be_pickled():
    lock, parameter = threading.Lock(), nn.Parameter(torch.ones(2))
    optimizer = DistributedOptimizer(
        Shaped, [{"params": parameter, "lock": lock}], [2], lambda g: lock and g
    )
    parameter.grad = torch.ones(2)
    optimizer.step()
    assert optimizer.param_groups[0]["lock"] is lock
    assert parameter.tolist() == [-1, -1]


@job(workers=3)
def test_what_an_optimizer_keeps_in_its_groups_is_spared_and_saved():
    whole, batches = whole_model(), torch.randn(3, 4, 3)
    split = spread(whole)
    plain = Counting(whole.parameters())
    optimizer = DistributedOptimizer(Counting, parameter_rrefs(split))
    for _ in range(2):
        learn(whole, plain, batches, lr_scheduler.StepLR(plain, 1))
        learn(split, optimizer, batches, lr_scheduler.StepLR(optimizer, 1))
        assert_same_optimizer_state(optimizer.state_dict(), plain.state_dict())
        optimizer.load_state_dict(optimizer.state_dict())
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_a_later_group_may_bring_new_owners_and_names():
    whole, batches = whole_model(), torch.randn(2, 4, 3)
    split = spread(whole)
    named, rrefs = list(whole.named_parameters()), named_parameter_rrefs(split)
    plain = torch.optim.Adam(named[:2], lr=0.1)
    optimizer = DistributedOptimizer(torch.optim.Adam, rrefs[:2], lr=0.1)
    for model, each, rest in ((whole, plain, named[2:]), (split, optimizer, rrefs[2:])):
        learn(model, each, batches)
        each.add_param_group({"params": rest, "eps": 0.1})
        learn(model, each, batches)
    assert_same_optimizer_state(optimizer.state_dict(), plain.state_dict())
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_a_weight_in_two_groups_is_refused_and_changes_nothing():
    whole, batches = whole_model(), torch.randn(2, 4, 3)
    split = spread(whole)
    first, second = parameter_rrefs(split), parameter_rrefs(split)
    with pytest.raises(ValueError, match="more than one parameter group.*group 1, on 'w1'"):
        DistributedOptimizer(torch.optim.SGD, [{"params": first[0]}, {"params": second}])
    optimizer = DistributedOptimizer(torch.optim.SGD, first[4:6] + second[4:6], lr=0.1)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": second})
    optimizer.add_param_group({"params": second[:4] + second[6:]})
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 6]
    learn(split, optimizer, batches)
    learn(whole, torch.optim.SGD(whole.parameters(), lr=0.1), batches)
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_a_class_that_makes_its_own_groups_steps_but_takes_no_schedule():
    def regrouping(parameters):
        return torch.optim.SGD([{"params": [p], "lr": 0.1 * p.dim()} for p in parameters])

    whole, batches = whole_model(), torch.randn(2, 4, 3)
    split = spread(whole)
    optimizer = DistributedOptimizer(regrouping, parameter_rrefs(split))
    learn(split, optimizer, batches)
    learn(whole, regrouping(whole.parameters()), batches)
    exactly(split.state_dict(), whole.state_dict())
    optimizer.param_groups[0]["lr"] = 1
    for attempt in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="has made other parameter groups"):
            attempt()


@job()
def test_bad_groups_are_refused_with_their_cause():
    far = rpc.remote("w1", nn.Parameter, (torch.ones(2),))
    for groups, kind, text in [
        ([{"lr": 1}], ValueError, "needs the key 'params'"),
        ([{"params": []}], ValueError, "empty"),
        ([{"params": far}, far], TypeError, "must be a dict, not a RRef"),
        ([("a", far), far], ValueError, "all parameters of a group have names"),
        ([{"params": [("a", far)]}, {"params": far}], ValueError, "all parameter groups have"),
    ]:
        with pytest.raises(kind, match=text):
            DistributedOptimizer(torch.optim.SGD, groups)
    optimizer = DistributedOptimizer(torch.optim.SGD, [far])
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(RuntimeError, match="or of the parameters in one, has changed"):
        optimizer.step()
    optimizer = DistributedOptimizer(torch.optim.SGD, [far])
    optimizer.param_groups.append({"params": []})
    with pytest.raises(RuntimeError, match="use add_param_group"):
        optimizer.step()

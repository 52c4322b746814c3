"""An optimizer that couples its parameters is refused where owners would split them."""

import functools

import pytest
import torch
from torch import nn

from gradwire import rpc
from gradwire.nn import parameter_rrefs
from gradwire.optim import DistributedOptimizer
from gradwire.optim._separability import check_separable
from gradwire.optim._spec import OptimizerSpec
from jobs import job
from placements import exactly, learn, spread, whole_model

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def with_gradients(groups):
    return [p for group in groups for p in group["params"] if p.grad is not None]


class Clipping(torch.optim.Adam):
    def step(self):
        nn.utils.clip_grad_norm_(with_gradients(self.param_groups), 1)
        super().step()


class ClippingEachGroup(torch.optim.Adam):
    def step(self):
        for group in self.param_groups:
            nn.utils.clip_grad_norm_(with_gradients([group]), 1)
        super().step()


class Growing(torch.optim.Optimizer):
    """Starts with a tiny rate, and raises it with the distance that all parameters have come."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.rate = 1e-6

    @torch.no_grad()
    def step(self):
        parameters = with_gradients(self.param_groups)
        moved = [p - self.state[p].setdefault("start", p.clone()) for p in parameters]
        self.rate = max([self.rate, *(each.abs().mean().item() / 2 for each in moved)])
        for parameter in parameters:
            parameter -= self.rate * parameter.grad.sign()


class Warming(torch.optim.Optimizer):
    """Counts its steps once for all groups."""

    def __init__(self, parameters, counts_idle_steps=True):
        super().__init__(parameters, {})
        self.count, self.counts_idle_steps = 0, counts_idle_steps

    @torch.no_grad()
    def step(self):
        parameters = with_gradients(self.param_groups)
        self.count += bool(parameters) or self.counts_idle_steps
        for parameter in parameters:
            parameter -= 0.01 * self.count * parameter.grad


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in with_gradients(self.param_groups):
            parameter += 0.01 * torch.randn_like(parameter)
        super().step()


def decaying_by_layer(parameters):
    return torch.optim.SGD([{"params": [p], "lr": 0.5**i} for i, p in enumerate(parameters)])


def check(factory, splits_group=True, starts_late=False):
    groups = [{"params": [torch.zeros(20, 3)]}]
    check_separable(OptimizerSpec(factory, (), {}), groups, splits_group, starts_late)


@pytest.mark.parametrize(
    "factory",
    [
        Clipping,
        functools.partial(Clipping, lr=0),
        ClippingEachGroup,
        Growing,
        functools.partial(Warming, counts_idle_steps=False),
        decaying_by_layer,
    ],
)
def test_the_trial_finds_each_kind_of_coupling(factory):
    with pytest.raises(TypeError, match="couples its parameters"):
        check(factory)


def test_the_trial_passes_torchs_optimizers_and_a_random_one():
    stock = [getattr(torch.optim, name) for name in torch.optim.__all__]
    kinds = [k for k in stock if isinstance(k, type) and k is not torch.optim.Optimizer]
    assert len(kinds) > 10
    for kind in [*kinds, Noisy]:
        check(functools.partial(kind), starts_late=True)


def test_the_trial_moves_nothing_that_is_real():
    real, generator = nn.Parameter(torch.ones(2)), torch.Generator()
    real.grad = torch.ones(2)
    before = torch.get_rng_state(), generator.get_state()
    check(lambda parameters: torch.optim.SGD([*parameters, real], lr=1))

    def drawing(parameters, source):
        return torch.optim.SGD(parameters, lr=torch.rand((), generator=source).item())

    check_separable(OptimizerSpec(drawing, (generator,), {}), [{"params": [real]}], True, False)
    exactly((torch.get_rng_state(), generator.get_state()), before)
    assert real.tolist() == [1, 1]


@job(workers=3)
def test_a_coupled_optimizer_runs_on_one_owner_and_takes_no_second():
    whole, batches = whole_model(), torch.randn(3, 4, 3)
    with pytest.raises(TypeError, match="Clipping couples its parameters.*on one worker"):
        DistributedOptimizer(Clipping, parameter_rrefs(spread(whole)))
    split = spread(whole, ["w1"] * 4)
    optimizer = DistributedOptimizer(Clipping, parameter_rrefs(split))
    with pytest.raises(TypeError, match="couples its parameters"):
        optimizer.add_param_group({"params": rpc.remote("w2", nn.Parameter, (torch.ones(2),))})
    learn(split, optimizer, batches)
    learn(whole, Clipping(whole.parameters()), batches)
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_coupling_within_groups_is_right_while_each_group_has_one_owner():
    def by_layer(parameters):
        parameters = list(parameters)
        return [{"params": parameters[i : i + 2]} for i in range(0, 8, 2)]

    whole, batches = whole_model(), torch.randn(3, 4, 3)
    split = spread(whole)
    learn(split, DistributedOptimizer(ClippingEachGroup, by_layer(parameter_rrefs(split))), batches)
    learn(whole, ClippingEachGroup(by_layer(whole.parameters())), batches)
    exactly(split.state_dict(), whole.state_dict())


@job(workers=3)
def test_a_count_of_steps_for_all_parameters_takes_no_owner_that_comes_late():
    first, second, third = (rpc.remote(r, nn.Parameter, (torch.ones(2),)) for r in range(3))
    optimizer = DistributedOptimizer(Warming, [first, second])
    with pytest.raises(TypeError, match="Give all groups to the constructor"):
        optimizer.add_param_group({"params": third})

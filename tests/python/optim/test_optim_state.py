"""The optimizer's state moves between one process and any placement."""

import copy
import io

import pytest
import torch

from gradwire import autograd, rpc
from gradwire.nn import parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import job
from placements import assert_same_optimizer_state, exactly, learn, spread, whole_model

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def groups_of(parameters):
    parameters = list(parameters)
    return [{"params": parameters[5:], "lr": 0.03}, {"params": []}, {"params": parameters[:5]}]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {"amsgrad": True}), (torch.optim.SGD, {"momentum": 0.9})],
)
@job(workers=3)
def test_training_goes_on_bit_for_bit_from_one_placement_to_the_next(kind, options):
    whole = whole_model()
    plain = kind(groups_of(whole.parameters()), **options)
    learn(whole[:2], plain, torch.randn(2, 4, 3))  # the other layers have no state yet
    saved = through_a_file((whole.state_dict(), plain.state_dict()))
    for places in [("w1", None, "w2", "w1"), ("w2", "w2", "w0", None)]:
        split = spread(whole_model(), places)
        optimizer = DistributedOptimizer(kind, groups_of(parameter_rrefs(split)), lr=7)
        split.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        assert_same_optimizer_state(optimizer.state_dict(), plain.state_dict())
        batches = torch.randn(2, 4, 3)
        learn(split, optimizer, batches)
        learn(whole, plain, batches)
        saved = through_a_file((split.state_dict(), optimizer.state_dict()))
        exactly(saved[0], whole.state_dict())
        assert_same_optimizer_state(saved[1], plain.state_dict())
        plain.load_state_dict(copy.deepcopy(saved[1]))


@job(workers=3)
def test_a_state_dict_is_a_copy_with_the_latest_options():
    split = spread(whole_model())
    optimizer = DistributedOptimizer(torch.optim.Adam, parameter_rrefs(split))
    learn(split, optimizer, torch.randn(1, 4, 3))
    optimizer.param_groups[0]["lr"] = 0.25
    with autograd.context():
        state = optimizer.state_dict()
    before = copy.deepcopy(state)
    assert state["param_groups"][0]["lr"] == 0.25
    for _ in range(2):
        learn(split, optimizer, torch.randn(1, 4, 3))
        assert_same_optimizer_state(state, before)
        optimizer.load_state_dict(state)


@job(workers=3)
def test_the_hooks_of_saving_and_loading_see_the_whole_state():
    optimizer = DistributedOptimizer(torch.optim.Adagrad, parameter_rrefs(spread(whole_model())))
    seen = []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    state = optimizer.state_dict()
    optimizer.load_state_dict(state)
    assert list(state["wrapped"]["state"]) == list(range(8))
    assert seen == ["save", "loaded"]


@job(workers=3)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    whole = whole_model()
    optimizer = DistributedOptimizer(torch.optim.Adagrad, parameter_rrefs(spread(whole)))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=r"sizes \[3, 0, 5\].*\[8\]"):
        optimizer.load_state_dict(torch.optim.Adagrad(groups_of(whole.parameters())).state_dict())
    with pytest.raises(ValueError, match="not the state dict of an optimizer"):
        optimizer.load_state_dict(whole.state_dict())
    assert_same_optimizer_state(optimizer.state_dict(), before)


class Clocked(torch.optim.Optimizer):
    """Counts its steps once for all parameters, in one of the places that optimizers use."""

    def __init__(self, parameters, place):
        super().__init__(parameters, {"clock": 0})
        self.place = place
        self.extra = {"clock": 0}

    def clock(self):
        if self.place == "state":
            return self.state.setdefault("all", {"clock": 0})
        return self.param_groups[0] if self.place == "group" else self.extra

    @torch.no_grad()
    def step(self):
        self.clock()["clock"] += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter -= 0.1 / self.clock()["clock"] * parameter.grad

    def state_dict(self):
        return super().state_dict() | {"extra": dict(self.extra)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.extra = dict(state["extra"])


@pytest.mark.parametrize("place", ["state", "group", "extra"])
@job(workers=3)
def test_state_that_belongs_to_no_parameter_resumes_on_every_owner(place):
    whole, batches = whole_model(), torch.randn(2, 4, 3)
    split = spread(whole)
    plain = Clocked(whole.parameters(), place)
    for _ in range(2):
        optimizer = DistributedOptimizer(Clocked, parameter_rrefs(split), place)
        optimizer.load_state_dict(plain.state_dict())
        learn(whole, plain, batches)
        learn(split, optimizer, batches)
        assert optimizer.state_dict() == plain.state_dict()
    exactly(split.state_dict(), whole.state_dict())


class NamedAfterItsOwner(Clocked):
    def step(self):
        self.clock()["owner"] = rpc.get_worker_info().name


@pytest.mark.parametrize("place", ["state", "group", "extra"])
@job(workers=3)
def test_a_state_dict_never_holds_one_owners_value_for_all(place):
    rrefs = parameter_rrefs(spread(whole_model()))
    optimizer = DistributedOptimizer(NamedAfterItsOwner, rrefs, place)
    optimizer.step()
    what = "'owner' of group 0" if place == "group" else "state that belongs to no parameter"
    with pytest.raises(RuntimeError, match=f"on 'w1' and 'w0' differ in {what}"):
        optimizer.state_dict()


@job()
def test_the_attribute_state_does_not_pass_for_empty():
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = DistributedOptimizer(torch.optim.Adagrad, [parameter])
    for use in (
        lambda: optimizer.state[parameter],
        lambda: optimizer.state.get(parameter),
        lambda: list(optimizer.state.values()),
        lambda: bool(optimizer.state),
        optimizer.state.clear,
        lambda: setattr(optimizer, "state", {}),
    ):
        with pytest.raises(RuntimeError, match=r"read it with state_dict\(\)"):
            use()
    assert "lr: 0.01" in repr(optimizer)

"""A tree with RemoteModules in it behaves as the same tree does in one process."""

import copy
import io
import threading

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, named_parameter_rrefs, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import job
from placements import backward, exactly, spread, whole_model
from scripting import script

pytestmark = pytest.mark.usefixtures("optimizers_imported")


class Versioned(nn.Module):
    _version = 3
    loaded_version = None

    def __init__(self):
        super().__init__()
        self.note = "new"
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, batch):
        return batch

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        Versioned.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def here(place, factory, args=()):
    return factory(*args)


def middle(make):
    """Goes on at w2, and comes back to w1."""
    inner = make("w2", lambda: nn.Sequential(nn.BatchNorm1d(3), make("w1", nn.Linear, (3, 3))))
    return nn.Sequential(nn.Linear(3, 3), inner, Versioned())


def tied_to(first):
    layer = nn.Linear(3, 3)
    layer.weight = (first.local_value() if isinstance(first, rpc.RRef) else first).weight
    return layer


def tree(make):
    first = make("w1", nn.Linear, (3, 3))
    last = make("w1", tied_to, (getattr(first, "module_rref", first),))
    return nn.Sequential(first, nn.Linear(3, 3), nn.Sequential(make("w1", middle, (make,))), last)


def whole_and_split():
    whole, split = tree(here), tree(RemoteModule)
    assert not any(split.load_state_dict(whole.state_dict()))
    return whole, split


def tensors(state):
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def ask(model, question):
    """`question(parameter)` for each parameter of the tree, on its owner."""
    return [
        rpc.rpc_sync(rref.owner(), lambda rref: question(rref.local_value()), (rref,))
        for rref in parameter_rrefs(model)
    ]


@job(workers=3)
def test_references_come_in_the_order_and_with_the_names_of_the_local_tree():
    whole, split = whole_and_split()
    named = named_parameter_rrefs(split)
    assert [name for name, _ in named] == [name for name, _ in whole.named_parameters()]
    exactly([rref.to_here() for rref in parameter_rrefs(split)], list(whole.parameters()))
    assert [name for name, _ in split.named_parameters()] == ["1.weight", "1.bias"]
    assert list(split[0].parameters()) == []
    assert len(split[2][0].remote_parameters()) == 6
    assert split[2][0].remote_parameters(recurse=False) == []
    with pytest.raises(TypeError, match="nn.Module, not a list"):
        parameter_rrefs([])


@job(workers=3)
def test_a_checkpoint_has_the_keys_order_versions_and_values_of_the_local_tree():
    whole, split = whole_and_split()
    batch = torch.randn(4, 3)
    exactly(split(batch), whole(batch))  # moves the running statistics
    with autograd.context():
        state = split.state_dict()
    expected = whole.state_dict()
    assert list(state) == list(expected)
    assert state._metadata == expected._metadata
    exactly(tensors(state), tensors(expected))
    assert not any(tensor.requires_grad for tensor in tensors(state).values())
    assert list(split[2][0].state_dict()) == list(whole[2][0].state_dict())

    state["2.0.2._extra_state"] = "saved"
    torch.save(state, file := io.BytesIO())
    for fresh in (tree(here), tree(RemoteModule)):
        file.seek(0)
        fresh.load_state_dict(torch.load(file, weights_only=True))
        exactly(fresh.eval()(batch), whole.eval()(batch))
        assert fresh.state_dict()["2.0.2._extra_state"] == "saved"
    assert rpc.rpc_sync("w1", lambda: Versioned.loaded_version) == 3


@job()
def test_a_weight_that_is_tied_inside_a_module_is_saved_once():
    state = RemoteModule("w1", tree, (here,)).state_dict()
    assert state["0.weight"].data_ptr() == state["3.weight"].data_ptr()


@job()
def test_a_lazy_module_is_saved_and_loaded_before_and_after_its_first_call():
    remote, local = RemoteModule("w1", nn.LazyLinear, (2,)), nn.LazyLinear(2)
    local.load_state_dict(remote.state_dict())
    remote.load_state_dict(local.state_dict())
    assert local.has_uninitialized_params()
    expected = local(batch := torch.randn(3))
    remote.load_state_dict(local.state_dict())
    exactly(remote(batch), expected)


@job(workers=3)
def test_keys_that_do_not_fit_are_reported_as_by_the_local_tree():
    def complaint(model, state):
        with pytest.raises(RuntimeError) as caught:
            model.load_state_dict(state)
        return str(caught.value)

    whole, split = whole_and_split()
    state = whole.state_dict()
    del state["2.0.1.0.num_batches_tracked"], state["2.0.1.1.bias"]
    state["0.surplus"] = state["2.0.1.7.weight"] = torch.ones(1)
    assert split.load_state_dict(state, strict=False) == whole.load_state_dict(state, strict=False)
    assert complaint(split, state) == complaint(whole, state)
    state = whole.state_dict()
    state["2.0.1.1.weight"] = torch.ones(2)
    assert "size mismatch for 2.0.1.1.weight" in complaint(split, state)
    assert complaint(split, state) == complaint(whole, state)


@job()
def test_a_module_on_the_meta_device_gets_real_weights():
    local, batch = nn.Linear(3, 3), torch.randn(3)
    assigned, emptied = (nn.Sequential(RemoteModule("w1/meta", nn.Linear, (3, 3))) for _ in "ab")
    assert assigned.state_dict()["0.weight"].is_meta
    assigned.load_state_dict(local.state_dict(prefix="0."), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(local.state_dict(prefix="0."))
    for parent in (assigned, emptied):
        assert parent[0].device == "cpu"
        exactly(parent(batch), local(batch))


@job(workers=3)
def test_conversions_reach_every_owner_and_keep_references_valid():
    whole, split = whole_and_split()
    first = parameter_rrefs(split)[0]
    for convert in (nn.Module.double, lambda model: model.to("cpu", torch.bfloat16)):
        assert convert(split) is split
        exactly(tensors(split.state_dict()), tensors(convert(whole).state_dict()))
        exactly(first.to_here(), whole[0].weight)
    assert all(ask(split.to("meta"), lambda parameter: parameter.is_meta))
    assert split[0].device == "meta"


@job(workers=3)
def test_zero_grad_and_requires_grad_reach_every_owner():
    _, split = whole_and_split()
    backward(split, torch.randn(4, 3))
    assert ask(split, lambda parameter: parameter.grad is not None) == [True] * 11
    split.zero_grad(set_to_none=False)
    assert ask(split, lambda parameter: parameter.grad.any().item()) == [False] * 11
    split.zero_grad()
    assert ask(split, lambda parameter: parameter.grad) == [None] * 11
    assert split.requires_grad_(False) is split
    split[3].requires_grad_()
    assert ask(split, lambda parameter: parameter.requires_grad) == [True, *[False] * 9, True]


@job()
def test_local_modules_still_compile_and_script_once_a_remote_module_exists():
    RemoteModule("w1", nn.Identity).eval()
    local, batch = whole_model(), torch.randn(4, 3)

    @torch.compile(backend="eager", fullgraph=True)
    def afresh(batch):
        local.zero_grad()
        return local(batch)

    local(batch).sum().backward()
    exactly(afresh(batch), local(batch))
    assert local[0][0].weight.grad is None

    scripted = script(nn.Linear(3, 3))
    scripted.load_state_dict(local[0][0].state_dict())
    exactly(output := scripted(batch), local[0][0](batch))
    output.sum().backward()
    scripted.zero_grad()
    assert scripted.weight.grad is None


@job(workers=3)
def test_a_compiled_parent_gives_the_gradients_of_the_local_tree():
    whole, batch = whole_model(), torch.randn(4, 3)
    split = torch.compile(spread(whole), backend="aot_eager")
    backward(whole, batch)
    backward(split, batch)
    exactly(ask(split, lambda parameter: parameter.grad), [p.grad for p in whole.parameters()])


class Paused(torch.optim.SGD):
    """Asks for a `zero_grad` in the middle of its step, and gives it every chance to happen."""

    def __init__(self, parameters, module):
        super().__init__(parameters, lr=1)
        self.module = module

    def step(self):
        thread = threading.Thread(target=self.module.zero_grad)
        thread.start()
        thread.join(0.2)
        super().step()


@job()
def test_zero_grad_spares_the_gradients_of_a_step_that_is_under_way():
    module = RemoteModule("w1", nn.Linear, (1, 1))
    before = module.state_dict()["bias"]
    optimizer = DistributedOptimizer(Paused, parameter_rrefs(module), module)
    with autograd.context() as context:
        autograd.backward(context, [module(torch.ones(1)).sum()])
        optimizer.step(context)
    exactly(module.state_dict()["bias"], before - 1)


@job(workers=3)
def test_apply_runs_on_every_owner():
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.bias, 7)

    whole, split = whole_and_split()
    split.apply(initialise)
    exactly(tensors(split.state_dict()), tensors(whole.apply(initialise).state_dict()))


@job(workers=3)
def test_a_deep_copy_is_independent_and_keeps_its_ties():
    whole, split = whole_and_split()
    duplicate = copy.deepcopy(split)
    ask(split, lambda parameter: parameter.data.zero_())
    exactly([rref.to_here() for rref in parameter_rrefs(duplicate)], list(whole.parameters()))


@job()
def test_repr_shows_the_place_and_the_module():
    layer = nn.Linear(2, 3)
    parent = nn.Sequential(RemoteModule("rank:1", copy.deepcopy, (layer,)))
    assert repr(parent) == f"Sequential(\n  (0): RemoteModule(w1/cpu: {layer})\n)"

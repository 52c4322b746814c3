"""What gradwire._torch.modules and .ddp assume of torch."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradwire._torch import modules
from gradwire._torch.ddp import replicated_parameters
from jobs import run_processes


class Recorder(modules.ProxyModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def _convert_remote(self, function, recurse):
        self.calls.append(function(torch.ones(1)).dtype)

    def _save_remote(self, prefix):
        return {f"{prefix}inner.weight": 1}, {f"{prefix}inner": {"version": 7}}

    def _load_remote(self, prefix, state, metadata, assign):
        self.calls.append((prefix, state, metadata, assign))
        return ["missing"], ["unexpected"], []


def test_conversions_reach_a_child_through_apply():
    parent = nn.Sequential(Recorder())
    parent.double().to(torch.float16)
    assert parent[0].calls == [torch.float64, torch.float16]


def test_apply_without_recursion_leaves_the_children():
    parent = nn.Linear(1, 1)
    parent.child = nn.Linear(1, 1)
    modules.convert_own_tensors(parent, torch.Tensor.double)
    assert (parent.weight.dtype, parent.child.weight.dtype) == (torch.float64, torch.float32)


def test_a_state_dict_takes_a_childs_keys_and_versions():
    state = nn.Sequential(Recorder()).state_dict()
    assert state == {"0.inner.weight": 1}
    assert modules.metadata_of(state)["0.inner"] == {"version": 7}


def test_a_child_is_given_the_keys_that_it_lacks_and_the_assign_flag():
    parent = nn.Sequential(Recorder())
    result = parent.load_state_dict({"0.inner.weight": 1}, strict=False, assign=True)
    assert parent[0].calls == [("0.", {"0.inner.weight": 1}, None, True)]
    assert (result.missing_keys, result.unexpected_keys) == (["missing"], ["unexpected"])


def test_the_text_of_a_failed_load_has_a_heading_and_then_the_errors():
    state = {"a.0.weight": torch.ones(2, 2)}
    _, _, (error,) = modules.load_under_prefix(nn.Linear(1, 1), "a.0.", state, None, False)
    assert error.startswith("size mismatch for a.0.weight")


def test_a_load_reads_versions_from_the_metadata_attribute():
    norm = nn.BatchNorm1d(1)
    state = norm.state_dict(prefix="a.")
    metadata = modules.metadata_of(state)
    del state["a.num_batches_tracked"]  # which version 1 lacks
    versions = []
    norm.register_load_state_dict_pre_hook(lambda *args: versions.append(args[3].get("version")))
    for given in (metadata, None):
        modules.load_under_prefix(norm, "a.", state, given, False)
    assert versions == [2, None]


def test_children_are_in_the_modules_dict():
    parent = nn.Sequential(nn.Sequential(child := nn.Tanh()))
    assert modules.submodule_at(parent, "0.0") is child
    assert modules.submodule_at(parent, "0.1.2") is None


def test_listing_parameters_passes_the_visited_modules_to_a_child():
    seen = []

    class Child(nn.Module):
        def named_modules(self, memo=None, prefix="", remove_duplicate=True):
            seen.append((set(memo), prefix))
            return super().named_modules(memo, prefix, remove_duplicate)

    parent = nn.Sequential(Child())
    list(parent.parameters())
    assert seen == [({parent}, "0")]


@pytest.mark.parametrize("method", ["zero_grad", "requires_grad_"])
def test_the_patched_methods_do_not_call_into_children(method):
    calls = []
    child = type("Child", (nn.Module,), {method: lambda *args: calls.append(args)})()
    inspect.unwrap(getattr(nn.Module, method))(nn.Sequential(child))
    assert calls == []


def test_only_a_patch_gives_a_child_the_versions_of_its_children():
    def body(_):
        parent = nn.Sequential(Recorder())
        state = copy.deepcopy(parent.state_dict())
        parent.load_state_dict(state, strict=False)
        modules.patch_module_methods(print, print)
        parent.load_state_dict(state, strict=False)
        before, after = (call[2] for call in parent[0].calls)
        assert (before, after["0.inner"]) == (None, {"version": 7})

    run_processes(1, body)


def test_the_node_behind_ddps_output_leads_to_its_parameters(tmp_path):
    def body(_):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        layer = nn.Linear(1, 1)
        layer.bias.requires_grad_(False)
        model = nn.parallel.DistributedDataParallel(layer, find_unused_parameters=True)
        output = model(torch.ones(1))
        assert type(output.grad_fn).__name__ == "_DDPSinkBackward"
        assert list(map(id, replicated_parameters(output.grad_fn))) == [id(layer.weight)]

    run_processes(1, body)

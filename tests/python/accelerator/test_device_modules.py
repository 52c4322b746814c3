"""RemoteModule and DistributedOptimizer with their tensors on an accelerator."""

import copy

import pytest
import torch
from torch import nn

import devices
from devices import FIRST, SECOND
from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from placements import backward, spread, whole_model

pytestmark = pytest.mark.usefixtures("optimizers_imported")


class Whereabouts(nn.Module):
    def forward(self, batch, *, scale):
        return batch * scale, torch.ones(1), [str(batch.device), str(scale.device)]


def places_of(model):
    return [
        rpc.rpc_sync(rref.owner(), lambda rref: str(rref.local_value().device), (rref,))
        for rref in parameter_rrefs(model)
    ]


def devices_seen(module, device):
    """Those of the inputs on the owner, and those of the results here."""
    ones = torch.ones(2).to(device)
    result, on_cpu, inputs = module(ones, scale=ones * 3)
    assert result.cpu().tolist() == [3, 3]
    return inputs, [str(result.device), str(on_cpu.device)]


@devices.job(maps={})
def test_without_a_map_inputs_go_to_the_device_and_results_come_back():
    module = RemoteModule(f"w1/{FIRST}", Whereabouts)
    assert devices_seen(module, "cpu") == ([FIRST] * 2, ["cpu"] * 2)
    assert devices_seen(RemoteModule(f"w0/{SECOND}", Whereabouts), FIRST) == (
        [SECOND] * 2,
        [FIRST, "cpu"],
    )


@devices.job(maps={"w0": {"w1": {FIRST: SECOND}}})
def test_results_follow_a_map_or_else_the_inputs():
    mapped, other = (RemoteModule(f"w1/{device}", Whereabouts) for device in (SECOND, FIRST))
    assert devices_seen(mapped, "cpu") == ([SECOND] * 2, [FIRST, "cpu"])
    assert devices_seen(mapped, FIRST) == ([SECOND] * 2, [FIRST, "cpu"])
    assert devices_seen(other, FIRST) == ([FIRST] * 2, [FIRST, "cpu"])


@devices.job(maps={})
def test_to_moves_the_module_on_its_owner_for_every_handle():
    local, batch = nn.Linear(3, 3), torch.randn(2, 3)
    parent = nn.Sequential(RemoteModule("w1", copy.deepcopy, (local,)))
    other = RemoteModule.init_from_module_rref("w1", parent[0].get_module_rref())
    for device in (FIRST, SECOND, "cpu"):
        assert places_of(parent.to(device).float()) == [device] * 2
        assert parent[0].device == device
        torch.testing.assert_close([parent(batch), other(batch)], [local(batch)] * 2)
    parent.to(FIRST).load_state_dict(local.state_dict(prefix="0."), assign=True)
    assert places_of(parent) == [FIRST] * 2


@devices.job(workers=3, maps={})
def test_placing_a_module_leaves_the_remote_modules_inside_it_alone():
    def outer():
        return nn.Sequential(nn.Linear(3, 3), RemoteModule("w2", nn.Linear, (3, 3)))

    assert places_of(RemoteModule(f"w1/{FIRST}", outer)) == [FIRST] * 2 + ["cpu"] * 2


@pytest.mark.parametrize("per_context", [False, True])
@devices.job(workers=3, maps={})
def test_training_clipping_and_checkpoints_on_devices_match_one_process(per_context):
    whole = whole_model()
    plain = torch.optim.Adam(whole.parameters(), lr=0.1)
    saved = whole.state_dict(), plain.state_dict()
    for places in [
        (f"w1/{FIRST}", None, f"w2/{SECOND}", f"w1/{SECOND}"),
        (None, f"w0/{FIRST}", "w1", f"w1/{FIRST}"),
    ]:
        split = spread(whole_model(), places)
        optimizer = DistributedOptimizer(torch.optim.Adam, parameter_rrefs(split))
        split.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        for batch in torch.randn(2, 4, 3):
            plain.zero_grad()
            backward(whole, batch)
            expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
            plain.step()
            optimizer.zero_grad()
            with autograd.context() as context:
                loss = split(batch).square().sum()
                autograd.backward(context, [loss]) if per_context else loss.backward()
                where = context if per_context else None
                torch.testing.assert_close(optimizer.clip_grad_norm_(0.1, where), expected)
                optimizer.step(where)
        saved = split.state_dict(), optimizer.state_dict()
        torch.testing.assert_close(saved[0], whole.state_dict())
        torch.testing.assert_close(saved[1]["state"], plain.state_dict()["state"])


def parameter_with_gradient(norm):
    parameter = torch.zeros(1, requires_grad=True)
    parameter.grad = torch.full((1,), norm)
    return parameter


@devices.job(workers=3, maps={"w0": {"w1": {FIRST: "cpu"}}})
def test_the_optimizer_answers_on_the_cpu_whatever_a_map_says_of_results():
    norms = {"w1": 3.0, "w2": 4.0}
    parameters = [rpc.remote(to, parameter_with_gradient, (norms[to],)) for to in norms]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=1, momentum=0.5)
    devices.assert_is(optimizer.clip_grad_norm_(10), torch.tensor(5.0), "cpu")
    optimizer.step()
    state = optimizer.state_dict()["state"]
    for index, norm in enumerate(norms.values()):
        devices.assert_is(state[index]["momentum_buffer"], torch.tensor([norm]), "cpu")

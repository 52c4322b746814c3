import copy
import pickle

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer
from jobs import job


def seeded_linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3)


def chain_on_w2():
    return nn.Sequential(seeded_linear(0), RemoteModule("w2", seeded_linear, (1,)))


class Whereabouts(nn.Module):
    def forward(self, *args, **kwargs):
        return rpc.get_worker_info().name, self.training, args, kwargs


@job()
@pytest.mark.parametrize("place", ["w1", "w1/cpu", "rank:1/cpu", "rank:1"])
def test_forward_runs_on_the_named_worker(place):
    module = RemoteModule(place, Whereabouts)
    expected = ("w1", True, (1,), {"timeout": 2})
    assert module(1, timeout=2) == module.forward_async(1, timeout=2).wait() == expected
    assert repr(module) == "RemoteModule(w1/cpu)"


@job()
def test_a_training_step_equals_the_local_one():
    local = nn.Sequential(seeded_linear(0), seeded_linear(1))
    split = nn.Sequential(seeded_linear(0), RemoteModule("w1", seeded_linear, kwargs={"seed": 1}))
    rrefs = [*map(rpc.RRef, split.parameters()), *split[1].remote_parameters()]
    batch = torch.randn(4, 3)
    local(batch).square().sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    with autograd.context() as context:
        autograd.backward(context, [split(batch).square().sum()])
        DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.1).step(context)
    torch.testing.assert_close([rref.to_here() for rref in rrefs], list(local.parameters()))


@job(workers=3)
def test_a_remote_module_may_hold_another():
    batch = torch.randn(4, 3)
    expected = seeded_linear(1)(seeded_linear(0)(batch))
    torch.testing.assert_close(RemoteModule("w1", chain_on_w2)(batch), expected)


@job()
def test_the_module_is_built_on_its_device():
    module = RemoteModule("w1/meta", nn.Linear, (3, 3))
    assert [rref.to_here().device.type for rref in module.remote_parameters()] == ["meta"] * 2


@job()
def test_train_and_eval_reach_the_owner_through_a_parent():
    module = RemoteModule("w1", Whereabouts)
    parent = nn.Sequential(module)
    assert parent.eval()(0)[1] is False and not module.training
    assert module.train() is module and module()[1] is True
    assert module.train(False)()[1] is False


@job(workers=3)
def test_a_handle_sent_in_a_call_uses_the_same_module():
    module = RemoteModule("w1", Whereabouts)
    assert rpc.rpc_sync("w2", lambda handle: handle.eval()()[0], (module,)) == "w1"
    twin = RemoteModule.init_from_module_rref("w1", module.get_module_rref())
    assert module()[1] is twin()[1] is False


@job()
def test_what_would_skip_the_remote_tensors_is_refused():
    module = RemoteModule("w1", nn.Linear, (3, 3))
    parent = nn.Sequential(module)
    for attempt in (
        module.parameters,
        module.zero_grad,
        module.requires_grad_,
        parent.double,
        parent.state_dict,
        lambda: parent.load_state_dict({}),
        lambda: parent.apply(print),
    ):
        with pytest.raises(ValueError, match="not supported for RemoteModule"):
            attempt()
    with pytest.raises(RuntimeError, match="Cannot pickle RemoteModule"):
        pickle.dumps(parent)
    with pytest.raises(RuntimeError, match="cannot copy a RemoteModule"):
        copy.deepcopy(parent)


@job()
def test_bad_arguments_are_named():
    for place, kind, text in [
        ("w1/cpu/0", ValueError, "Could not parse remote_device: w1/cpu/0"),
        ("/cpu", ValueError, "Could not parse"),
        ("w1/abacus", RuntimeError, "abacus"),
        ("w9/cpu", RuntimeError, "w9"),
        (1, TypeError, "must be a string"),
    ]:
        with pytest.raises(kind, match=text):
            RemoteModule(place, Whereabouts)
    with pytest.raises(ValueError, match="instance of <class nn.Module>, but got <class 'dict'>"):
        RemoteModule("w1", dict)()

"""A RemoteModule by itself: its place, its forward and its handles."""

import contextlib
import pickle

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer
from jobs import job

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def seeded_linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3)


def is_leaf(rref):
    return rref.local_value().is_leaf


def chain_on_w2():
    return nn.Sequential(seeded_linear(0), RemoteModule("w2", seeded_linear, (1,)))


class Modes(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 3)

    def forward(self, batch):
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return (*modes, torch.is_autocast_cache_enabled()), super().forward(batch)


class Whereabouts(nn.Module):
    def forward(self, *args, **kwargs):
        return rpc.get_worker_info().name, self.training, args, kwargs


@job()
@pytest.mark.parametrize("place", ["w1", "w1/cpu", "rank:1/cpu", "rank:1"])
def test_forward_runs_on_the_named_worker(place):
    module = RemoteModule(place, Whereabouts)
    expected = ("w1", True, (1,), {"timeout": 2})
    assert module(1, timeout=2) == module.forward_async(1, timeout=2).wait() == expected
    assert repr(module) == "RemoteModule(w1/cpu: Whereabouts())"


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
    duplicate = RemoteModule.init_from_module_rref("w1", module.get_module_rref())
    assert module()[1] is duplicate()[1] is False


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    "mode",
    [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autocast("cpu", torch.float16, cache_enabled=False),
    ],
)
@job(workers=3, num_worker_threads=1)
def test_the_callers_modes_apply_to_forward_and_end_with_it(mode, recorded):
    local, batch = Modes(), torch.ones(2, 3)
    direct = RemoteModule("w1", Modes)
    nested = RemoteModule("w2", RemoteModule, ("w1", Modes))
    with autograd.context() if recorded else contextlib.nullcontext(), mode():
        modes, expected = local(batch)
        uses_cache_of_casts = not torch.is_autocast_enabled("cpu")
        for seen, result in (direct(batch), nested(batch), direct.forward_async(batch).wait()):
            assert seen == (*modes[:2], uses_cache_of_casts)
            assert result.requires_grad == expected.requires_grad
            torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert direct(batch)[0] == local(batch)[0]


@job()
def test_autocast_trains_with_each_steps_weights():
    local, remote = seeded_linear(0), RemoteModule("w1", seeded_linear, (0,))
    optimizers = [
        torch.optim.SGD(local.parameters(), lr=0.1),
        DistributedOptimizer(torch.optim.SGD, remote.remote_parameters(), lr=0.1),
    ]
    for batch in torch.randn(3, 4, 3):
        for module, optimizer in zip((local, remote), optimizers, strict=True):
            optimizer.zero_grad()
            with autograd.context():
                with torch.autocast("cpu"):
                    loss = module(batch).square().sum()
                loss.backward()
            optimizer.step()
    torch.testing.assert_close(remote.state_dict(), local.state_dict(), rtol=0, atol=0)


@job()
def test_hooks_of_the_handle_run_on_the_caller():
    local, remote = seeded_linear(0), RemoteModule("w1", seeded_linear, (0,))
    results = []
    for module in (local, remote):
        module.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
        module.register_forward_hook(lambda _, args, output: output * args[0])
        module.register_full_backward_hook(lambda _, *gradients: results.append(gradients))
        with autograd.context():
            nn.Sequential(module)(torch.ones(3, requires_grad=True)).sum().backward()
    expected, actual = results
    torch.testing.assert_close(actual, expected)


@job()
def test_a_seeded_worker_builds_modules_in_the_order_asked():
    def first():
        rpc.rpc_sync("w0", int)  # lets the other one overtake it
        return nn.Linear(3, 3)

    torch.manual_seed(5)
    expected = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).state_dict()
    rpc.rpc_sync("w1", lambda: torch.manual_seed(5) and None)
    split = nn.Sequential(RemoteModule("w1", first), RemoteModule("w1", nn.Linear, (3, 3)))
    torch.testing.assert_close(split.state_dict(), expected, rtol=0, atol=0)


@job()
def test_a_failed_build_harms_neither_the_next_one_nor_repr():
    broken, sound = RemoteModule("w1", dict), RemoteModule("w1", nn.Identity)
    assert sound(7) == 7
    assert repr(broken) == "RemoteModule(w1/cpu: <ValueError>)"


@job()
def test_a_module_that_is_sent_inside_a_context_has_parameters_of_its_own():
    with autograd.context():
        remote = RemoteModule("w1", nn.Sequential, (seeded_linear(0),))
    assert all(rpc.rpc_sync("w1", is_leaf, (rref,)) for rref in remote.remote_parameters())


@job()
def test_a_handle_cannot_be_pickled():
    with pytest.raises(RuntimeError, match="Cannot pickle RemoteModule"):
        pickle.dumps(nn.Sequential(RemoteModule("w1", nn.Linear, (3, 3))))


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

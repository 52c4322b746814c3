"""What a call does under the caller's autocast, grad mode and saved-tensor hooks."""

import asyncio
import contextlib

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from gradwire import autograd, rpc
from jobs import job
from latches import Latch
from reference_model import equals_one_process, layer


def product(a):
    return a @ a


def relayed_product(a):
    return rpc.rpc_sync("w2", product, (a,))


async def product_after_await(a):
    await asyncio.sleep(0)
    return a @ a


@rpc.functions.async_execution
def product_in_callback(a):
    return rpc.rpc_async("w2", torch.clone, (a,)).then(lambda done: product(done.value()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@job(workers=3, num_worker_threads=1)
def test_autocast_follows_every_call_and_ends_with_it(dtype):
    a = torch.randn(4, 4)
    functions = product, relayed_product, product_after_await, product_in_callback, torch.matmul
    for function in functions:
        arguments = (a, a) if function is torch.matmul else (a,)
        for enabled in (True, False):
            with torch.autocast("cpu", dtype, enabled=enabled):
                expected = product(a)
                results = [
                    rpc.rpc_sync("w1", function, arguments),
                    rpc.rpc_async("w1", function, arguments).wait(),
                    rpc.remote("w1", function, arguments).to_here(),
                ]
            torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("enabled", [False, True])
@job()
def test_a_callback_has_the_autocast_of_the_code_that_adds_it(enabled):
    for context in (contextlib.nullcontext, autograd.context):
        latch = Latch()
        with context():
            with torch.autocast("cpu", enabled=not enabled):
                future = rpc.rpc_async("w1", latch.wait)
            with torch.autocast("cpu", enabled=enabled):
                seen = future.then(lambda _: torch.is_autocast_enabled("cpu"))
            latch.open()
            assert seen.wait() == enabled


def project(layer, x, started=None, resume=None):
    y = layer.local_value()(x)
    if started:
        started.open()
        resume.wait()
    return y


def double_weight(layer):
    layer.local_value().weight.detach().mul_(2)


@job()
def test_a_call_under_autocast_never_uses_the_weight_that_another_call_cast():
    layer, x = rpc.remote("w1", torch.nn.Linear, (4, 4, False)), torch.ones(4)
    started, resume = Latch(), Latch()
    with torch.autocast("cpu"):
        running = rpc.rpc_async("w1", project, (layer, x, started, resume))
        started.wait()
        rpc.rpc_sync("w1", double_weight, (layer,))
        later = rpc.rpc_sync("w1", project, (layer, x))
    resume.open()
    assert later.equal(2 * running.wait())


def layer_with_gradients(world, x, name):
    with torch.enable_grad():
        return layer(world, x, name)


@equals_one_process("x", "inner")
def test_a_callee_can_turn_gradients_back_on(world):
    x = world.weight("x").sin()
    with torch.no_grad():
        y = world.call(1, layer_with_gradients, x, "inner")
    world.backward(y.sum())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@equals_one_process("far")
def test_a_parameter_fetched_without_gradients_still_leads_to_the_original(world, mode):
    def fetch(world):
        with torch.inference_mode(False):
            return world.weight("far")

    with mode():
        weight = world.call(1, fetch)
    world.backward(weight.square().sum())


CALLS = (
    lambda x: rpc.rpc_sync("w1", torch.sin, (x,)),
    lambda x: rpc.rpc_async("w1", torch.sin, (x,)).wait(),
    lambda x: rpc.remote("w1", torch.sin, (x,)).to_here(),
)


@job()
def test_saved_tensor_hooks_that_keep_the_values_change_no_gradient():
    stored = []

    def pack(tensor):
        stored.append(tensor.clone())

    for call in CALLS:
        for hooks in (save_on_cpu(), saved_tensors_hooks(pack, lambda _: stored.pop())):
            x = torch.randn(5, requires_grad=True)
            with autograd.context():
                with hooks:
                    y = call(x.exp()).exp()
                y.sum().backward()
            assert not stored
            torch.testing.assert_close(x.grad, torch.autograd.grad(x.exp().sin().exp().sum(), x)[0])


def lossy_hooks():
    return saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float())


@job()
def test_saved_tensor_hooks_that_change_the_values_are_refused():
    for call in CALLS[:2]:
        with autograd.context():
            with lossy_hooks():
                y = call(torch.randn(5, requires_grad=True))
            with pytest.raises(RuntimeError, match="enter them inside the remote function"):
                y.sum().backward()


@job()
def test_remote_refuses_them_at_once_since_its_result_may_be_fetched_outside_them():
    with autograd.context(), lossy_hooks():
        with pytest.raises(RuntimeError, match="enter them inside the remote function"):
            rpc.remote("w1", torch.sin, (torch.randn(5, requires_grad=True),))

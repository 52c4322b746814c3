"""Calls, references and backward, with large tensors moved by UCX."""

import pytest
import torch

import devices
from callees import arguments, link_kind
from gradwire import autograd, rpc
from jobs import eventually, job
from ucx_jobs import OPTIONS, await_ucx, collect_warnings, collected_warnings

pytestmark = pytest.mark.usefixtures("ucx")

LARGE = 700_001  # floats: more than one piece, and not a whole number of pages


def connect(*names):
    for name in names:
        await_ucx(name)
        rpc.rpc_sync(name, await_ucx, (rpc.get_worker_info().name,))


def square_and_pass_on(tensor, weight):
    return rpc.rpc_sync("w2", torch.sin, (tensor * tensor * weight.local_value(),))


def make_weight():
    return torch.linspace(1, 2, LARGE).requires_grad_()


def gradient_of(weight):
    return weight.local_value().grad


@job(**OPTIONS)
def test_a_call_carries_large_and_small_values_both_ways():
    connect("w1")
    tensors = [torch.randn(LARGE), torch.arange(3), torch.randn(600, 500).t(), torch.empty(0)]
    text = bytes(range(256)) * 4096
    *back, text_back = rpc.rpc_sync("w1", arguments, (*tensors, text))
    assert all(torch.equal(*pair) for pair in zip(back, tensors, strict=True))
    assert text_back == text
    assert link_kind("w1") == "tcp+ucx"


@job(**OPTIONS)
def test_each_of_many_calls_at_once_gets_the_value_as_of_the_call():
    connect("w1")
    tensor = torch.empty(LARGE)
    futures = [rpc.rpc_async("w1", arguments, (tensor.fill_(number),)) for number in range(20)]
    for number, future in enumerate(futures):
        assert torch.equal(future.wait()[0], torch.full((LARGE,), float(number)))


@job(workers=3, **OPTIONS)
def test_a_reference_is_made_from_a_large_tensor_and_fetched_by_a_third_worker():
    connect("w1", "w2")
    rpc.rpc_sync("w2", connect, ("w1",))
    tensor = torch.randn(LARGE)
    doubled = rpc.remote("w1", torch.mul, (tensor, 2))
    assert torch.equal(rpc.rpc_sync("w2", rpc.RRef.to_here, (doubled,)), tensor * 2)
    assert torch.equal(doubled.to_here(), tensor * 2)


@job(workers=3, **OPTIONS)
def test_gradients_through_two_workers_are_those_of_one_process():
    connect("w1", "w2")
    rpc.rpc_sync("w1", connect, ("w2",))
    x, local_weight = torch.randn(LARGE, requires_grad=True), make_weight()
    expected = torch.autograd.grad(torch.sin(x * x * local_weight).sum(), [x, local_weight])
    weight = rpc.remote("w1", make_weight)
    with autograd.context():
        rpc.rpc_sync("w1", square_and_pass_on, (x, weight)).sum().backward()
    assert torch.equal(x.grad, expected[0])
    assert torch.equal(rpc.rpc_sync("w1", gradient_of, (weight,)), expected[1])


@devices.simulated_only
@devices.job(**OPTIONS)
def test_tensors_on_a_device_that_ucx_cannot_reach_are_staged_with_one_warning():
    collect_warnings()
    connect("w1")
    values = torch.arange(LARGE, dtype=torch.float32) % 1000
    x = devices.late(values).requires_grad_()
    with autograd.context():
        squared = rpc.rpc_sync("w1", torch.mul, (x, x))
        squared.backward(devices.late(values))
    devices.assert_is(squared, values * values, devices.FIRST)
    devices.assert_is(x.grad, 2 * values * values, devices.FIRST)
    eventually(collected_warnings)
    (warning,) = collected_warnings()
    assert "built with CUDA" in warning

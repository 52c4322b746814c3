"""Which tensors are recorded, and what they arrive as."""

import dataclasses
import warnings

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job
from reference_model import backward, both_kinds, equals_one_process, layer, numbers


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Batch:
    parts: dict


@equals_one_process("argument", "result")
def test_parameters_keep_their_type_and_their_originals_get_the_gradients(world):
    def swap(world, parameter):
        assert world.local or type(parameter) is torch.nn.Parameter
        return [parameter.sin(), world.weight("result")]

    computed, parameter = world.call(1, swap, world.weight("argument"))
    assert world.local or type(parameter) is torch.nn.Parameter
    world.backward((computed * parameter).sum())


@equals_one_process("x", "leaf")
def test_subclasses_keep_their_type_and_their_history(world):
    def swap(world, x):
        assert type(x) is Tagged
        return [x.sin(), world.own("leaf", numbers("leaf").as_subclass(Tagged).requires_grad_())]

    computed, leaf = world.call(1, swap, world.weight("x").cos().as_subclass(Tagged))
    assert type(computed) is type(leaf) is Tagged
    world.backward((computed * leaf).sum())


def make_module(world):
    module = torch.nn.Linear(3, 3)
    module.weight, module.bias = world.weight("weight", 3, 3), world.weight("bias")
    return torch.nn.Sequential(module, torch.nn.Tanh(), module)


@equals_one_process("x", "weight", "bias")
def test_gradients_reach_the_originals_of_a_fetched_module(world):
    module = make_module(world) if world.local else rpc.remote(1, make_module, (world,)).to_here()
    assert [type(parameter) for parameter in module.parameters()] == [torch.nn.Parameter] * 2
    world.backward(module(world.weight("x")).sum())


@equals_one_process("x", "a", "b")
def test_gradients_follow_a_reference_through_a_third_worker(world):
    def consume(world, value):
        return layer(world, value if world.local else value.to_here(), "b")

    x = world.weight("x")
    value = layer(world, x, "a") if world.local else rpc.remote(1, layer, (world, x, "a"))
    world.backward(world.call(2, consume, value).sum())


@equals_one_process("x", "y", "a")
def test_tensors_are_recorded_wherever_they_sit(world):
    def unpack(world, batch):
        x, (y,) = batch.parts["pair"]
        return Batch({"out": {1: (layer(world, x * y, "a"),)}})

    batch = Batch({"pair": [world.weight("x"), (world.weight("y").sin(),)]})
    world.backward(world.call(1, unpack, batch).parts["out"][1][0].sum())


@equals_one_process("x")
def test_a_tensor_can_be_sent_twice_in_one_call(world):
    x = world.weight("x")
    world.backward(world.call(1, lambda world, a, b: a.sin() * b, x, x).sum())


@equals_one_process("a")
def test_a_result_can_need_a_gradient_although_no_argument_does(world):
    world.backward(world.call(1, layer, numbers("x"), "a").sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
@equals_one_process("x")
def test_gradients_keep_their_type_and_may_have_any_strides(world, dtype):
    x = world.weight("x", 2, 3).to(dtype).t()
    result = world.call(1, lambda world, x: (x * x).expand(2, 3, 2), x)
    world.backward(result.sum().abs())


@job()
def test_only_tensors_that_need_gradients_get_a_node():
    def nodes(*tensors):
        return [tensor.grad_fn and tensor.grad_fn.name() for tensor in tensors]

    tensors = torch.ones(2, requires_grad=True), torch.ones(2), torch.arange(2)
    assert rpc.rpc_sync(1, nodes, tensors) == [None] * 3
    with autograd.context():
        assert rpc.rpc_sync(1, nodes, tensors) == ["gradwire::Recv", None, None]
        assert nodes(*rpc.rpc_sync(1, tuple, (tensors,))) == ["gradwire::Recv", None, None]


@both_kinds
@job()
def test_a_pass_warns_once_where_a_history_was_cut_outside_a_context(kind):
    leaf = torch.ones(2, requires_grad=True)
    results = [rpc.rpc_sync(1, torch.sin, (leaf,)) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for result in results:
            with autograd.context() as context:
                backward(kind, context, result.sum())
    assert ["gradients stop at" in str(warning.message) for warning in caught] == [True]
    assert leaf.grad is None


@job()
def test_a_leaf_that_crosses_outside_a_context_is_a_fresh_leaf_without_a_warning():
    copy = rpc.rpc_sync(1, lambda: torch.ones(2, requires_grad=True))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        copy.sum().backward()
    assert copy.grad.tolist() == [1, 1]

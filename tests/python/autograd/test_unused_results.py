"""Calls that the loss does not depend on neither hang a pass nor add to it."""

import pytest
import torch

from gradwire import CallTimeout, autograd, rpc
from jobs import job
from reference_model import await_event, equals_one_process, layer, relay, set_event


@equals_one_process("x", "expert1", "expert2")
def test_an_idle_expert_gets_no_gradient(world):
    x = world.weight("x")
    outputs = [world.call_async(1 + n % 2, layer, x, f"expert{n}") for n in range(4)]
    outputs = [output.wait() for output in outputs]
    world.backward((outputs[1] * outputs[2]).sum())


@equals_one_process("x", "used")
def test_an_unfetched_remote_value_gets_no_gradient(world):
    x = world.weight("x").sin()
    if not world.local:
        unfetched = rpc.remote(1, relay, (world, x, "unused", 2, "unused too"))
        unfetched.rpc_sync().dim()
    world.backward(world.call(1, layer, x, "used").sum())


@equals_one_process("x", "a", "logged")
def test_an_activation_can_go_to_a_logger(world):
    activation = world.call(1, layer, world.weight("x"), "a")
    world.call(2, lambda world, value: world.note("logged", value), activation)
    world.backward(activation.sum())


@equals_one_process("x", "a")
def test_one_output_of_several_is_enough(world):
    def two(world, x, y):
        return [layer(world, x, "a"), layer(world, y, "b")]

    world.backward(world.call(1, two, world.weight("x"), world.weight("y"))[0].sum())


@equals_one_process("x", "y", "a", "b", "c")
def test_an_unused_branch_keeps_its_graph_for_a_later_pass(world):
    def two(world, x, y):
        return [layer(world, x, "a"), relay(world, y, "b", 2, "c")]

    first, second = world.call(1, two, world.weight("x").sin(), world.weight("y").sin())
    world.backward(first.sum())
    world.backward(second.sum())


@equals_one_process("w")
def test_a_gradient_that_a_function_withholds_stays_absent(world):
    class Withhold(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    result = world.call(1, relay, world.weight("x"), "a", 2, "b")
    world.backward((Withhold.apply(result) * world.weight("w")).sum())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@equals_one_process("x", "used")
def test_a_call_without_gradients_is_not_recorded(world, mode):
    x = world.weight("x").sin()
    with mode():
        constant = world.call(1, relay, x, "a", 2, "b")
    assert not constant.requires_grad
    world.backward((world.call(1, layer, x, "used") * constant.clone()).sum())


@equals_one_process("x", "used")
def test_a_failed_call_leaves_the_pass_exact(world):
    def fail(world, x):
        relay(world, x, "a", 2, "b")
        raise ValueError("planned")

    x = world.weight("x").sin()
    with pytest.raises(ValueError, match="planned"):
        world.call(1, fail, x)
    world.backward(world.call(1, layer, x, "used").sum())


def held_back(world, x):
    await_event(world)
    return layer(world, x, "late")


@equals_one_process("x", "used")
def test_a_timed_out_call_leaves_the_pass_exact(world):
    x = world.weight("x").sin()
    if not world.local:
        with pytest.raises(CallTimeout):
            rpc.rpc_sync(1, held_back, (world, x), timeout=0.01)
    world.backward(world.call(1, layer, x, "used").sum())
    rpc.rpc_sync(1, set_event, (world,))


@equals_one_process("x", "used", "late")
def test_a_call_in_flight_does_not_hold_a_pass_up_and_can_join_the_next(world):
    x = world.weight("x")
    if world.local:
        set_event(world)
    in_flight = world.call_async(1, held_back, x)
    world.backward(world.call(1, layer, x, "used").sum())
    rpc.rpc_sync(1, set_event, (world,))
    world.backward(in_flight.wait().sum())


@job()
def test_an_unreached_leaf_is_absent_from_the_context():
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        results = rpc.rpc_sync(1, lambda *tensors: tensors, (used, unused))
        autograd.backward(context, [results[0].sum()])
        assert [id(leaf) for leaf in autograd.get_gradients(context)] == [id(used)]

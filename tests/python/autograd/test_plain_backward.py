"""torch's own entry points cross workers."""

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job
from reference_model import World, equals_one_process, layer, numbers, relay

PLAIN = {"kinds": ["plain"]}


def step(world, name):
    optimizer = torch.optim.SGD([world.weight(name)], lr=0.1)
    optimizer.step()
    optimizer.zero_grad()
    world.note(f"{name} after a step", world.weight(name))


@equals_one_process(*(f"{name} after a step" for name in "xab"), **PLAIN)
def test_stock_optimizers_train_each_owners_parameters(world):
    for _ in range(3):
        world.call(1, relay, world.weight("x"), "a", 2, "b").sum().backward()
        for rank, name in enumerate("xab"):
            world.call(rank, step, name)


@equals_one_process("x", "a", **PLAIN)
def test_a_received_tensor_can_be_the_root(world):
    world.call(1, lambda world, x: layer(world, x, "a").sum(), world.weight("x")).backward()


@equals_one_process("found", **PLAIN)
def test_grad_returns_gradients_and_writes_none(world):
    x, unused = world.weight("x"), world.weight("unused")
    middle = world.call(1, relay, x, "a", 2, "b")
    loss = world.call(2, layer, middle * x, "c").sum()
    for inputs in ([x], [middle], [x, middle]):
        world.note("found", torch.stack(torch.autograd.grad(loss, inputs, retain_graph=True)))
    assert torch.autograd.grad(loss, [unused], allow_unused=True) == (None,)


def watched(world, x, name):
    result = layer(world, x, name)
    result.grad_fn.register_prehook(lambda gradients: world.note(f"{name} ran", 1))
    return result


def two_branches(world, x, y):
    return [watched(world, x, "a"), world.call(2, watched, watched(world, y, "b"), "c")]


@equals_one_process("x", "a ran", **PLAIN)
def test_inputs_leaves_unrelated_branches_and_the_peers_grad_alone(world):
    x = world.weight("x")
    related, unrelated = world.call(1, two_branches, x, world.weight("y"))
    (related * unrelated).sum().backward(inputs=[x])


@equals_one_process("x", "y", "b", "c", "a ran", "b ran", "c ran", **PLAIN)
def test_inputs_does_not_free_an_unrelated_branch(world):
    x = world.weight("x")
    related, unrelated = world.call(1, two_branches, x, world.weight("y"))
    (related + unrelated).sum().backward(inputs=[x])
    unrelated.sum().backward()


@equals_one_process("x", "a", "b", **PLAIN)
def test_a_gradient_penalty_reaches_the_peers_parameters(world):
    x = world.weight("x")
    (slope,) = torch.autograd.grad(world.call(1, relay, x, "a", 2, "b").sum(), x, create_graph=True)
    slope.square().sum().backward()


@equals_one_process("hessian", **PLAIN)
def test_the_functional_api_works_through_calls(world):
    def loss(x):
        return world.call(1, relay, x, "a", 2, "b").prod()

    world.note("hessian", torch.autograd.functional.hessian(loss, numbers("x")))


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@job(workers=3)
def test_numerical_checks_pass_through_calls(check):
    world = World("plain")

    def function(x, y):
        first = world.call(1, relay, x * y, "a", 2, "b")
        return first, world.call(2, relay, first + y, "c", 0, "d")

    with autograd.context():
        assert check(function, [numbers(name).requires_grad_() for name in "xy"])
    assert not any(rpc.rpc_sync(rank, World.gradients, (world,)) for rank in range(3))

"""Passes accumulate, in one context or many, and graphs may have any shape."""

import concurrent.futures
import itertools

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job
from reference_model import NOT_FOUND, World, both_kinds, equals_one_process, layer, numbers, relay


def micro_batch(world, n):
    x = numbers(f"batch {n}") * world.weight("x")
    return world.call(1, relay, x, "a", 2, "b").sum()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[::2])
@equals_one_process("x", "a", "b")
def test_micro_batches_accumulate_in_any_order(world, order):
    losses = [micro_batch(world, n) for n in range(3)]
    for n in order:
        world.backward(losses[n])


@equals_one_process("x", "a", "b")
def test_two_losses_share_a_retained_graph(world):
    shared = world.call(1, relay, world.weight("x"), "a", 2, "b")
    world.backward(shared.sum(), retain_graph=True)
    world.backward([shared.square().sum(), shared[0]])


@equals_one_process("x", "a", "b")
def test_a_graph_that_was_not_retained_is_freed_on_the_peers(world):
    result = world.call(1, relay, world.weight("x"), "a", 2, "b")
    world.backward(result.sum())
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        world.backward(result.sum())


@equals_one_process("x", "a", "b", num_worker_threads=1)
def test_passes_from_several_threads_accumulate(world):
    shared = micro_batch(world, "shared")

    def train(n):
        with world.attached():
            world.backward(micro_batch(world, n) * shared, retain_graph=True)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(train, range(32)))


@job(workers=3)
def test_many_contexts_over_shared_parameters_keep_their_own_gradients():
    shared = World("context")

    def gradients_in(context):
        found = autograd.get_gradients(context)
        weights = {name: shared.weight(name) for name in ("x", "a", "b")}
        return {name: found[weight] for name, weight in weights.items() if weight in found}

    def train(n):
        with autograd.context() as context:
            autograd.backward(context, [micro_batch(shared, n)])
            parts = [rpc.rpc_sync(rank, gradients_in, (context,)) for rank in range(3)]
        return parts[0] | parts[1] | parts[2]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for n, actual in enumerate(threads.map(train, range(32))):
            local = World("local", n)
            micro_batch(local, n).backward()
            torch.testing.assert_close(actual, local.gradients())


@equals_one_process("x", "a", "b")
def test_grad_tensors_weigh_the_roots(world):
    result = world.call(1, relay, world.weight("x"), "a", 2, "b")
    world.backward([result, result.sum()], grad_tensors=[numbers("weights"), None])


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@equals_one_process("x", "a", "b")
def test_gradients_made_with_create_graph_can_be_differentiated(world):
    world.backward(micro_batch(world, 0), create_graph=True)
    on_peer = world.call(2, lambda world: world.gradients()["b"].square())
    world.backward((world.gradients()["x"].square() + on_peer).sum())


@equals_one_process("x", "a", "b", "c")
def test_a_worker_can_call_itself(world):
    x = world.call(0, relay, world.weight("x"), "a", 0, "b")
    world.backward(world.call(1, lambda world, x: world.call(1, layer, x, "c") * x, x).sum())


@equals_one_process("x", "0", "1", "2", num_worker_threads=1)
def test_gradients_return_through_nested_calls_that_go_round(world):
    world.backward(world.call(1, go_round, world.weight("x"), 1).sum())


def go_round(world, x, hop):
    x = x + layer(world, x, str(hop % 3))
    return x if hop == 20 else world.call((hop + 1) % 3, go_round, x, hop + 1) * 0.9


@equals_one_process("x", "a", "b")
def test_a_pass_can_start_on_a_worker_that_did_not_open_the_context(world):
    def finish(world, x):
        world.backward(relay(world, x, "a", 2, "b").sum())

    world.call(1, finish, world.weight("x").sin())


@both_kinds
@job()
def test_a_chain_of_5000_hops_is_exact_and_can_be_freed(kind):
    def chain(call):
        x = leaf = torch.ones(2, dtype=torch.float64, requires_grad=True)
        for hop in range(5000):
            x = x + call(x, 1e-4) if hop < 2500 else call(x, 1.0001)
        return leaf, x.sum()

    expected, loss = chain(torch.mul)
    loss.backward()
    with autograd.context() as context:
        leaf, loss = chain(lambda *arguments: rpc.rpc_sync(1, torch.mul, arguments))
        World(kind, context).backward(loss)
        torch.testing.assert_close(
            autograd.get_gradients(context).get(leaf, leaf.grad), expected.grad
        )


@job()
def test_bad_arguments_to_backward_name_their_cause():
    leaf = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        vector = rpc.rpc_sync(1, torch.sin, (leaf,))
        for roots, gradients, cause in [
            ([], None, "No tensors provided"),
            ([torch.ones(())], None, "requires_grad not set on root 0"),
            ([vector.sum(), vector], None, "root 1 is not a scalar"),
            ([torch.ones((), requires_grad=True)], None, "not have a valid gradient function"),
            ([vector], [torch.ones(3)], r"shape \[2\], but its gradient has \[3\]"),
            ([vector], [torch.ones(2)] * 2, "1 roots but 2 gradients"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                autograd.backward(context, roots, grad_tensors=gradients)
        for arguments in [(context, 3), (context, [3]), ("context", [vector.sum()])]:
            with pytest.raises(TypeError):
                autograd.backward(*arguments)
        for unknown in (context + 1, -1, 2**70):
            with pytest.raises(RuntimeError, match=NOT_FOUND):
                autograd.backward(unknown, [vector.sum()])
        autograd.backward(context, vector.sum())
        assert torch.equal(autograd.get_gradients(context)[leaf], leaf.cos())

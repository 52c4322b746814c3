"""A worker may be killed at any moment. With timeouts off, its closed socket must tell."""

import pytest
import torch

from callees import echo
from gradwire import WorkerLost, autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import eventually, held
from worker_process import (
    WorkerState,
    await_block,
    await_nothing_held,
    block,
    block_in_backward,
    finish_all,
    shut_down,
)


@pytest.fixture
def workers(cluster, transport):
    return cluster.job(3, transport=transport, failure_timeout=0, rpc_timeout=0)


class BlockingOptimizer:
    def __init__(self, parameters):
        self.param_groups = [{"params": parameters}]

    def step(self):
        block()


def parameter():
    return torch.ones(2, requires_grad=True)


def in_a_call(victim):
    rpc.rpc_sync(victim, block)


def in_a_fetch(victim):
    rpc.remote(victim, block).to_here()


def in_a_backward_pass(victim):
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync(victim, block_in_backward, (parameter(),)).sum()])


def in_a_plain_backward_pass(victim):
    with autograd.context():
        rpc.rpc_sync(victim, block_in_backward, (parameter(),)).sum().backward()


def in_an_optimizer_step(victim):
    weight = rpc.remote(victim, parameter)
    optimizer = DistributedOptimizer(BlockingOptimizer, [weight])
    with autograd.context() as context:
        autograd.backward(context, [weight.to_here().sum()])
        optimizer.step(context)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "moment",
    [in_a_call, in_a_fetch, in_a_backward_pass, in_a_plain_backward_pass, in_an_optimizer_step],
)
def test_whoever_waits_gets_worker_lost_and_the_survivors_go_on(workers, moment, victim):
    waiter, bystander = workers[1 - victim], workers[2]
    waiter.begin(moment, f"w{victim}")
    workers[victim].run(await_block)
    workers[victim].kill()
    with pytest.raises(WorkerLost, match=f"Lost worker 'w{victim}'") as caught:
        waiter.finish()
    assert caught.value.worker == f"w{victim}"
    assert waiter.call("w2", echo, 1) == 1  # these two had never talked
    for each in (waiter, bystander):
        with pytest.raises(WorkerLost):
            each.call(victim, echo, 1)
    await_nothing_held(waiter, bystander)
    shut_down(waiter, bystander)


def test_a_backward_pass_fails_when_a_worker_that_its_root_never_called_dies(workers):
    def train():
        with autograd.context() as context:
            result = rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", block_in_backward, (parameter(),)))
            autograd.backward(context, [result.sum()])

    w0, w1, w2 = workers
    w0.begin(train)
    w2.run(await_block)
    w2.kill()
    with pytest.raises(WorkerLost, match="'w2'"):
        w0.finish()
    await_nothing_held(w0, w1)
    shut_down(w0, w1)


def test_the_references_and_contexts_of_a_dead_worker_are_released_everywhere(workers):
    def hold_things():
        WorkerState.context = autograd.context()
        WorkerState.context.__enter__()
        WorkerState.created = rpc.remote("w1", parameter)
        WorkerState.borrowed = rpc.rpc_sync("w1", rpc.remote, ("w2", parameter))
        WorkerState.result = rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", torch.sin, (parameter(),)))
        WorkerState.created.to_here()

    w0, w1, w2 = workers
    w0.run(hold_things)
    for each in (w1, w2):
        eventually(lambda each=each: each.run(held).keys() >= {"values", "contexts"})
    w0.kill()
    await_nothing_held(w1, w2)
    shut_down(w1, w2)


def test_a_received_tensor_outlives_its_sender(workers):
    w0, w1, _ = workers
    w0.call("w1", echo, 0)
    w0.run(lambda: setattr(WorkerState, "tensor", rpc.rpc_sync("w1", torch.ones, (1 << 20,))))
    w1.kill()
    with pytest.raises(WorkerLost):
        w0.call("w1", echo, 0)
    assert w0.run(lambda: WorkerState.tensor.add_(1).sum().item()) == 2 << 20


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_during_shutdown_does_not_stop_it(workers, victim):
    early, late = workers[1 - victim], workers[2]
    for each in workers[:2]:
        each.begin(rpc.shutdown)
    assert late.call(victim, echo, 1) == 1
    workers[victim].kill()
    assert late.call(1 - victim, echo, 1) == 1
    shut_down(late)
    early.finish()


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_shutdown_ends_when_the_worker_that_it_waits_for_dies(workers, victim):
    doomed = workers.pop(victim)
    for each in workers:
        each.begin(rpc.shutdown)
    assert doomed.call((victim + 1) % 3, echo, 1) == 1
    doomed.kill()
    finish_all(workers)


def test_a_worker_that_dies_while_joining_is_lost_to_those_that_join(cluster):
    w0, w1, w2 = cluster.spawn(3)
    w0.begin_join("w0", 0, 3)
    w1.begin_join("w1", 1, 3)
    cluster.await_records(2)
    w1.kill()
    w2.join("w2", 2, 3, failure_timeout=4)
    with pytest.raises(WorkerLost, match="'w1'.*cannot be reached at 127.0.0.1"):
        w2.call("w1", echo, 1)
    assert w2.call("w0", echo, 1) == 1
    w0.finish()
    shut_down(w0, w2)

"""A forward that goes on in a callback or a coroutine is kept apart from other trainers' steps."""

import asyncio
import threading

import pytest
import torch

from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import job
from latches import Latch

_was_read = threading.Event()


class StepInHalves(torch.optim.Optimizer):
    """Adds 1 to each of two elements, and between them gives a reader time to look."""

    def __init__(self, parameters, midway):
        super().__init__(parameters, {})
        self.midway = midway

    def step(self):
        weight = self.param_groups[0]["params"][0].detach()
        weight[0] += 1
        self.midway.open()
        _was_read.wait(0.3)
        weight[1] += 1


def make_weight():
    return torch.nn.Parameter(torch.zeros(2))


def step(weight, started, midway):
    started.wait()
    DistributedOptimizer(StepInHalves, [weight], midway).step()


def read(weight):
    values = weight.local_value().tolist()
    _was_read.set()
    return values


@rpc.functions.async_execution
def read_in_callback(weight, started, midway):
    result = rpc.rpc_async("w0", midway.wait).then(lambda _: read(weight))
    started.open()
    return result


@rpc.functions.async_execution
def read_in_handmade_callback(weight, started, midway):
    future = torch.futures.Future()
    result = future.then(lambda _: read(weight))
    threading.Thread(target=lambda: future.set_result(midway.wait())).start()
    started.open()
    return result


async def read_after_await(weight, started, midway):
    started.open()
    await asyncio.to_thread(midway.wait)
    return read(weight)


@pytest.mark.parametrize("forward", [read_in_callback, read_in_handmade_callback, read_after_await])
@job(workers=3)
def test_a_forward_sees_no_half_of_a_step(forward):
    weight, started, midway = rpc.remote("w1", make_weight), Latch(), Latch()
    stepping = rpc.rpc_async("w2", step, (weight, started, midway))
    with autograd.context():
        assert rpc.rpc_sync("w1", forward, (weight, started, midway)) == [1, 1]
    stepping.wait()

"""With deterministic algorithms, timing does not change a bit of any gradient."""

import random
import time

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job
from reference_model import World, both_kinds, numbers


def dawdle(*_):
    time.sleep(random.SystemRandom().uniform(0, 0.002))


def expert(world, x, n, rank):
    dawdle()
    result = (x * world.weight(f"shared by {rank}", 64) * 1.7**n).sin()
    result.register_hook(dawdle)
    if n % 3 == 0:
        result = result + world.call(rank % 3 + 1, expert, result, n + 1, rank % 3 + 1)
    return result


def bits(kind, callbacks):
    with autograd.context() as context:
        world = World(kind, context)
        x = world.weight("x", 64)
        for _ in range(2):
            trunk = x.cos()
            futures = [world.call_async(r, expert, trunk, n, r) for n in range(4) for r in range(4)]
            if callbacks:
                futures = [future.then(lambda done: done.wait().sin()) for future in futures]
            x = sum(future.wait() * numbers(str(n), 64) for n, future in enumerate(futures))
        if callbacks and kind == "plain":
            # Until its first call, torch alone orders the pass, by numbers that count per thread.
            x = rpc.rpc_sync(1, torch.clone, (x,))
        world.backward(x.sum())
        parts = [rpc.rpc_sync(rank, World.gradients, (world,)) for rank in range(4)]
    return {name: gradient.tolist() for part in parts for name, gradient in part.items()}


@both_kinds
@pytest.mark.parametrize("callbacks", [False, True])
@job(workers=4)
def test_a_pass_repeats_bit_for_bit(kind, callbacks):
    torch.use_deterministic_algorithms(True)
    first = bits(kind, callbacks)
    assert len(first) == 5
    for _ in range(6):
        assert bits(kind, callbacks) == first

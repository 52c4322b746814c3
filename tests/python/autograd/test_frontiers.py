"""Frontiers do not grow with a model's depth. A Recv's links show its worker's share of one."""

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job

WIDE = 40
LINKS = []


def seen(x):
    LINKS.append(len(x.grad_fn.next_functions))
    return x


def serve(x, *onward):
    x = seen(x).sin()
    return call(onward[0], x, *onward[1:]) + x if onward else x


def call(to, x, *onward):
    return seen(rpc.rpc_sync(to, serve, (x, *onward)))


def residual(state, step):
    return [state[0] + call(1 + step % 2, state[0])] * 2


def nested(state, step):
    return [state[0] + call(1, state[0], 2, 0)] * 2


def experts(state, step):
    return [state[0] + sum(call(1 + n % 2, state[0]) for n in range(4))] * 2


def trunk(state, step):
    call(1 + step % 2, state[0])
    return [state[0].cos()] * 2


def two_streams(state, step):
    a, b = state
    return [a + call(1, a * b), b + call(2, b)]


def decoder(state, step):
    x, encoded = state if step else (state[0], call(2, state[1]))
    return [x + call(1, x * encoded), encoded]


def wide_decoder(state, step):
    x, encoded = state if step else (state[0], call(2, state[1]))
    query = x * encoded
    return [x + sum(call(1, query) for _ in range(WIDE)) if step % 8 == 0 else x, encoded]


def recurrent(state, step):
    hidden = (state[0] + call(1, state[1])).tanh()
    return [hidden, call(2, hidden)]


def most_links():
    most = max(LINKS, default=0)
    LINKS.clear()
    return most


@pytest.mark.parametrize(
    "model", [residual, nested, experts, trunk, two_streams, decoder, wide_decoder, recurrent]
)
@job(workers=3)
def test_frontiers_stay_small(model):
    state, most = [torch.ones(1, requires_grad=True)] * 2, []
    with autograd.context():
        for steps in (range(10), range(10, 90)):
            for step in steps:
                state = model(state, step)
            most.append(max(rpc.rpc_sync(rank, most_links) for rank in range(3)))
    assert 1 <= most[1] == most[0] <= {experts: 2, wide_decoder: WIDE}.get(model, 1)

"""Frontiers do not grow with a model's depth, and a message carries a wide one only once.

A Recv's dependency edges show its worker's Sends in a frontier.
"""

import itertools

import pytest
import torch

from gradwire import _worker, autograd, rpc
from jobs import job

WIDE = 40
ROWS = 500
EDGE_COUNTS = []


def seen(x):
    EDGE_COUNTS.append(len(x.grad_fn.next_functions))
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


def most_edges():
    most = max(EDGE_COUNTS, default=0)
    EDGE_COUNTS.clear()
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
            most.append(max(rpc.rpc_sync(rank, most_edges) for rank in range(3)))
    assert 1 <= most[1] == most[0] <= {experts: 2, wide_decoder: WIDE}.get(model, 1)


# Messages with many tensors whose frontiers are wide. A model makes its calls through `run`.


def remotely(to, function, *arguments):
    return rpc.rpc_sync(to, function, arguments)


def locally(to, function, *arguments):
    return function(*arguments)


def centre_at_once(rows):
    batch = torch.stack(rows)
    return list((batch - batch.mean(0)).sin().unbind())


def centre_each(rows):
    mean = mean_of(rows)
    return [(row - mean).sin() for row in rows]


def mean_of(rows):
    return sum(rows) / len(rows)


def scan(rows):
    return list(itertools.accumulate(rows, lambda state, row: (state + row).sin()))


def scan_backwards(rows):
    return scan(rows)[::-1]


def each(rows):
    return [row.cos() for row in rows]


def relay(run, function, rows):
    return function(run(2, function, each(rows)))


def direct(run, function, rows):
    return run(1, function, rows)


def through_a_third(run, function, rows):
    return run(1, relay, run, function, rows)


def in_turn(run, function, rows):
    return run(1, each, run(2, function, run(1, function, rows)))


def on_the_caller(run, function, rows):
    return run(2, each, function(run(1, each, rows)))


def around_one_result(run, function, rows):
    mean = run(1, mean_of, run(2, each, rows))
    return run(1, function, [row - mean for row in rows])


def two_branches(run, function, rows):
    branches = zip(rows, run(1, function, rows), run(2, function, rows), strict=True)
    return [row + left * right for row, left, right in branches]


def rows_of(count):
    values = torch.linspace(-1, 1, count, dtype=torch.float64)
    return [value.clone().requires_grad_() for value in values]


def count_edges(tensor):
    seen, stack, edges = set(), [tensor.grad_fn], 0
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            edges += len(node.next_functions)
            stack += [following for following, _ in node.next_functions]
    return edges


def bytes_sent():
    return sum(link["bytes_sent"] for link in _worker.worker().links())


def cost_of(model, function, rows, layers=1):
    """The edges of w0's graph, and the bytes that all workers send, in a forward pass."""
    before = sum(rpc.rpc_sync(rank, bytes_sent) for rank in range(3))
    with autograd.context():
        rows = rows_of(rows)
        for _ in range(layers):
            rows = model(remotely, function, rows)
        edges = count_edges(sum(rows))
    return edges, sum(rpc.rpc_sync(rank, bytes_sent) for rank in range(3)) - before


MODELS = [direct, through_a_third, in_turn, on_the_caller, around_one_result, two_branches]
FUNCTIONS = [centre_at_once, centre_each, scan, scan_backwards]


@job(workers=3)
def test_many_tensors_in_and_out_cost_linear_edges_and_bytes():
    for model, function in itertools.product(MODELS, FUNCTIONS):
        edges, size = cost_of(model, function, ROWS)
        # A frontier that names every row takes an edge and 16 bytes for each.
        assert edges / ROWS < ROWS / 4, (model, function)
        assert size / ROWS < 16 * ROWS / 2, (model, function)


@job(workers=3)
def test_layers_of_many_tensors_cost_the_same_each():
    for model, function in itertools.product([in_turn, two_branches], FUNCTIONS[:2]):
        few, many = cost_of(model, function, WIDE, 8), cost_of(model, function, WIDE, 24)
        assert all(b < 3.3 * a for a, b in zip(few, many, strict=True)), (model, function)


@pytest.mark.parametrize("kind", ["context", "plain", "inputs"])
@job(workers=3)
def test_gradients_through_many_tensors_are_those_of_one_process(kind):
    def loss_of(run, model, function, rows):
        results = model(run, function, model(run, function, rows))
        return sum(result * weight for weight, result in enumerate(results[:50:3]))

    for model, function in itertools.product(MODELS, FUNCTIONS):
        rows = rows_of(80)
        inputs = rows[45::9] if kind == "inputs" else rows
        expected = torch.autograd.grad(
            loss_of(locally, model, function, rows), inputs, allow_unused=True
        )
        with autograd.context() as context:
            loss = loss_of(remotely, model, function, rows)
            if kind == "context":
                autograd.backward(context, [loss])
                actual = list(map(autograd.get_gradients(context).get, inputs))
            else:
                loss.backward(inputs=inputs if kind == "inputs" else None)
                actual = [row.grad for row in inputs]
        assert [each is None for each in actual] == [each is None for each in expected]
        assert all(a is None or a.allclose(b) for a, b in zip(actual, expected, strict=True))

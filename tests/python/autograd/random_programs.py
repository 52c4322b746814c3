"""Random forward passes. A body's label seeds its choices, so it does the same wherever it runs."""

import contextlib
import random
import time

import pytest
import torch
from random_calls import call, call_async, fetch, remote
from random_sites import Tagged, site
from torch.utils.checkpoint import checkpoint

from gradwire import CallTimeout, rpc

DEEPEST = 3
ROWS = torch.tensor([0, 2, 0])


class PlannedError(Exception):
    pass


class Pair(torch.autograd.Function):
    """Has two outputs, and passes on that a gradient is absent."""

    @staticmethod
    def forward(ctx, a, b, delay):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a)
        ctx.delay = delay
        return a.sin(), b * 0.5

    @staticmethod
    def backward(ctx, of_a, of_b):
        if ctx.delay:
            time.sleep(ctx.delay)
        (a,) = ctx.saved_tensors
        return None if of_a is None else of_a * a.cos(), None if of_b is None else of_b * 0.5, None


class Body:
    """Draws steps, each of which adds tensors to `values`."""

    def __init__(self, run, here, label, values):
        self.run, self.here, self.label = run, here, label
        self.random = random.Random(label)
        self.site = site(run, here)
        self.values = []
        self.pending = []
        self.labels = 0
        self.receive(values)

    def play(self, steps):
        depth = self.label.count("/")
        for _ in range(steps):
            calls = depth < DEEPEST and self.random.random() < (0.65, 0.35, 0.2)[depth]
            self.random.choice(CALLS if calls else LOCAL_STEPS)(self)
        for finish in self.pending:
            if self.random.random() < 0.85:
                self.receive(finish())
        self.pending.clear()
        return self.values

    def new_label(self, separator="/"):
        self.labels += 1
        return f"{self.label}{separator}{self.labels}"

    def pick(self):
        return self.values[-1 if self.random.random() < 0.5 else self.index()]

    def index(self):
        return self.random.randrange(len(self.values))

    def some(self):
        return [self.values[i] for i in sorted({self.index(), len(self.values) - 1})]

    def worker(self):
        return self.random.randrange(self.run.workers)

    def delay(self):
        delay = self.random.choice((0, 0, 0.0003, 0.001))
        return delay if self.run.delayed else 0

    def add(self, *tensors):
        for tensor in tensors:
            label, draw = self.new_label("."), self.random.random()
            self.site.count_runs(label, tensor)
            if tensor.requires_grad and draw < 0.1:
                tensor.register_hook(self.site.hook(label))
            # torch's own retain_grad is not safe under passes from several threads.
            elif tensor.requires_grad and draw < 0.2 and not self.run.threaded:
                tensor.retain_grad()
                self.site.retained.append((label, tensor))
            self.values.append(tensor)

    def receive(self, tensors):
        for tensor in tensors:
            draw = self.random.random()
            if draw < 0.1:
                tensor.mul_(0.75)
            elif draw < 0.15:
                tensor[1:].neg_()
            self.add(tensor)

    def weigh(self):
        self.add(self.pick() * self.site.leaves[self.random.choice(("first", "second"))])

    def join(self):
        self.add((self.pick() + self.values[self.index()]).tanh())

    def multiply(self):
        self.add(self.pick() * self.values[self.index()])

    def split(self):
        self.add(*Pair.apply(self.pick(), self.values[self.index()], self.delay()))

    def look_up(self, table=None):
        table = self.site.leaves["table"] if table is None else table
        self.add(torch.nn.functional.embedding(ROWS, table, sparse=True).mean(0) * self.pick())

    def call(self):
        self.receive(call(self.run, self.worker(), serve, self.new_label(), self.some()))

    def call_async(self):
        future = call_async(self.run, self.worker(), serve, self.new_label(), self.some())
        self.pending.append(future.wait)

    def call_with_callback(self):
        run, here, label = self.run, self.here, self.new_label()
        future = call_async(run, self.worker(), serve, self.new_label(), self.some())
        future = future.then(lambda done: serve(run, here, label, done.wait()))
        self.pending.append(lambda: [tensor * 1 for tensor in future.wait()])

    def call_deferred(self):
        arguments = self.new_label(), self.worker(), self.some()
        self.receive(call(self.run, self.worker(), serve_later, *arguments))

    def remote(self):
        reference = remote(self.run, self.worker(), serve, self.new_label(), self.some())
        self.pending.append(lambda: [t * 1 for t in fetch(self.run, self.here, reference)])

    def pass_reference_on(self):
        reference = remote(self.run, self.worker(), serve, self.new_label(), self.some())
        self.receive(call(self.run, self.worker(), serve_fetched, self.new_label(), reference))

    def fetch_leaf(self):
        name = self.random.choice(("first", "second", "tagged", "table"))
        leaf = call(self.run, self.worker(), get_leaf, name)[name]
        assert not self.run.distributed or type(leaf) is type(self.site.leaves[name])
        if name == "table":
            self.look_up(leaf)
        else:
            self.add(leaf * self.pick())

    def send_leaves(self):
        leaves = {name: self.site.leaves[name] for name in ("second", "tagged")}
        self.receive(call(self.run, self.worker(), serve_leaves, self.new_label(), leaves))

    def call_unrecorded(self):
        with self.random.choice((torch.no_grad, torch.inference_mode))():
            results = call(self.run, self.worker(), serve_copies, self.new_label(), self.some())
        assert not any(result.requires_grad for result in results)
        self.add(results[0].clone() * self.pick())

    def call_in_vain(self):
        to, how, values = self.worker(), self.random.randrange(3), self.some()
        if how == 0:
            with pytest.raises(PlannedError):
                call(self.run, to, serve_and_fail, self.new_label(), values)
        elif how == 1 and self.run.distributed:
            rpc.rpc_async(to, stay_in_flight, (self.run, to, values))
        elif self.run.distributed:
            with contextlib.suppress(CallTimeout):  # it is in time only after the site has closed
                rpc.rpc_sync(to, stay_in_flight, (self.run, to, values), timeout=0.0005)

    def checkpoint(self):
        run, label, to = self.run, self.new_label(), self.worker()
        value = self.pick()

        def region(x):
            return (call(run, to, serve, label, [x.sin()])[-1] + x).tanh()

        if run.checkpoints == "none" or not (value.requires_grad and torch.is_grad_enabled()):
            self.add(region(value))
        else:
            reentrant = run.checkpoints == "reentrant"
            self.add(checkpoint(region, value, use_reentrant=reentrant, preserve_rng_state=False))


LOCAL_STEPS = [Body.weigh, Body.weigh, Body.join, Body.multiply, Body.split, Body.look_up]
CALLS = [
    Body.call,
    Body.call,
    Body.call_async,
    Body.call_async,
    Body.call_with_callback,
    Body.call_deferred,
    Body.remote,
    Body.pass_reference_on,
    Body.fetch_leaf,
    Body.send_leaves,
    Body.call_unrecorded,
    Body.call_in_vain,
    Body.checkpoint,
]


def serve(run, here, label, values):
    body = Body(run, here, label, values)
    if delay := body.delay():
        time.sleep(delay)
    body.play(body.random.randint(1, 2))
    return body.some()


def serve_copies(run, here, label, values):
    """`serve` may return an argument or a leaf, which keeps its history in any mode."""
    return [result * 1 for result in serve(run, here, label, values)]


@rpc.functions.async_execution
def serve_later(run, here, label, to, values):
    future = call_async(run, to, serve, label + "a", values)
    return future.then(lambda done: serve(run, here, label + "b", done.wait()))


def serve_fetched(run, here, label, reference):
    return serve(run, here, label, [tensor * 1 for tensor in fetch(run, here, reference)])


def serve_leaves(run, here, label, leaves):
    assert not run.distributed or [*map(type, leaves.values())] == [torch.nn.Parameter, Tagged]
    return serve(run, here, label, [leaf * 1 for leaf in leaves.values()])


def serve_and_fail(run, here, label, values):
    serve(run, here, label, values)
    raise PlannedError


def get_leaf(run, here, name):
    return {name: site(run, here).leaves[name]}


@rpc.functions.async_execution
def stay_in_flight(run, here, values):
    here = site(run, here)
    result = values[0] * here.leaves["first"]
    here.count_runs("in flight", result)
    return here.latch.then(lambda _: result)

"""Runs one program in one process and on workers, and compares all that it can observe."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import zlib

import pytest
import torch
from random_calls import Finished, crossed

from gradwire import autograd, rpc
from jobs import run_job

KINDS = ("plain", "context")
both_kinds = pytest.mark.parametrize("kind", KINDS)
NOT_FOUND = "Could not find autograd context with id"

# Threads fill these through `setdefault`, which is atomic for keys that run no Python code.
_weights = {}
_notes = {}
_events = {}


def numbers(name, *shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape or (3,), generator=generator, dtype=torch.float64)


def _event(name):
    """This process's event of that name."""
    return _events.setdefault(name, threading.Event())


def set_event(name):
    _event(name).set()


def await_event(name):
    _event(name).wait()


def backward(kind, context, root, **options):
    if kind == "context":
        autograd.backward(context, root, **options)
    else:
        torch.autograd.backward(root, **options)


@dataclasses.dataclass(frozen=True)
class World:
    """Every function called through it gets it as its first argument."""

    kind: str  # one of KINDS, or "local"
    context: int = 0

    @property
    def local(self):
        return self.kind == "local"

    @property
    def key(self):
        return self.kind, self.context

    def weight(self, name, *shape):
        """A parameter of the worker that asks. Use each name on one worker only."""
        return self.own(name, torch.nn.Parameter(numbers(name, *shape)))

    def own(self, name, leaf):
        return _weights.setdefault(self.key, {}).setdefault(name, leaf)

    def note(self, name, value=None):
        if isinstance(value, torch.Tensor):
            value = value.detach().clone()
        _notes.setdefault(self.key, {}).setdefault(name, []).append(value)

    def call(self, to, function, *arguments):
        if self.local:
            return crossed(function(self, *crossed(list(arguments))))
        return rpc.rpc_sync(to, function, (self, *arguments))

    def call_async(self, to, function, *arguments):
        if self.local:
            return Finished(self.call(to, function, *arguments))
        return rpc.rpc_async(to, function, (self, *arguments))

    def attached(self):
        return contextlib.nullcontext() if self.local else autograd.attach(self.context)

    def backward(self, root, **options):
        backward(self.kind, self.context, root, **options)

    def gradients(self):
        """Of this worker's weights, by name."""
        weights = _weights.get(self.key, {})
        if self.kind != "context":
            return {name: leaf.grad for name, leaf in weights.items() if leaf.grad is not None}
        assert all(leaf.grad is None for leaf in weights.values())
        found = autograd.get_gradients(self.context)
        return {name: found[leaf] for name, leaf in weights.items() if leaf in found}

    def observations(self):
        gradients = {name: each.detach() for name, each in self.gradients().items()}
        notes = _notes.get(self.key, {})
        return gradients | {name: list(values) for name, values in notes.items()}


def layer(world, x, name):
    return (x * world.weight(name)).tanh()


def relay(world, x, name, to, next_name):
    return world.call(to, layer, layer(world, x, name), next_name).sin()


def equals_one_process(*observed, workers=3, kinds=KINDS, **options):
    """Makes a test of a program that takes a World. `observed` names exactly the weights that get
    a gradient, and the notes."""

    def decorate(program):
        def compare(parameters):
            program(World("local"), **parameters)
            expected = World("local").observations()
            assert sorted(expected) == sorted(observed)
            for kind in kinds:
                with autograd.context() as context:
                    world, actual = World(kind, context), {}
                    program(world, **parameters)
                    for rank in range(workers):
                        actual |= rpc.rpc_sync(rank, World.observations, (world,))
                assert sorted(actual) == sorted(expected), kind
                torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)

        def test(**parameters):
            run_job(functools.partial(compare, parameters), workers, **options)

        return _with_fixtures_of(program, test)

    return decorate


def _with_fixtures_of(program, test):
    signature = inspect.signature(program)
    test.__name__ = program.__name__
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test

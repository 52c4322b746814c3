"""Local classes that come back, and compiled functions."""

import enum

import pytest
import torch
from torch import nn

from callees import echo
from gradwire import rpc
from jobs import job


def fail_with(kind):
    raise kind("no")


@job()
def test_a_local_class_is_unchanged_by_what_comes_back():
    settings = {"scale": 1}

    class Scaled:
        def scale(self):
            return settings["scale"]

    class Refusal(Exception):
        scale = Scaled.scale

    class Level(enum.Enum):
        LOW = 1

        def scale(self):
            return settings["scale"]

    assert type(rpc.rpc_sync("w1", echo, (Scaled(),))) is Scaled
    assert type(rpc.remote("w1", Scaled).to_here()) is Scaled
    assert rpc.rpc_sync("w1", echo, (Level.LOW,)) is Level.LOW
    assert type(rpc.rpc_sync("w0", lambda: lambda: Scaled())()) is Scaled
    with pytest.raises(Refusal):
        rpc.rpc_sync("w1", fail_with, (Refusal,))
    with pytest.raises(Refusal):
        rpc.rpc_sync("w0", fail_with, (Refusal,))
    settings["scale"] = 5
    assert [each.scale() for each in (Scaled(), Refusal(), Level.LOW)] == [5, 5, 5]


@job()
def test_a_class_that_comes_back_is_not_defined_again():
    registry = []

    class Base:
        def __init_subclass__(cls):
            registry.append(cls.__name__)

    class Derived(Base):
        pass

    rpc.rpc_sync("w1", echo, (Derived(),))
    assert registry == ["Derived"]


@job(workers=3)
def test_a_copy_of_a_class_follows_the_original_and_never_goes_back():
    class Config:
        rate = 1

    old, held = rpc.remote("w1", Config), rpc.remote("w2", Config)
    rpc.rpc_sync("w1", lambda: old.local_value().rate)
    Config.rate = 2
    assert rpc.rpc_sync("w2", getattr, (Config(), "rate")) == 2
    assert rpc.rpc_sync("w2", lambda: (old.to_here().rate, held.local_value().rate)) == (2, 2)
    assert old.to_here().rate == Config.rate == 2
    Config.rate = 3
    assert rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", getattr, (Config(), "rate"))) == 3


@job()
def test_a_copy_of_a_class_keeps_its_own_state_until_the_original_changes():
    log = []

    class Base:
        step = 1

    class Counter(Base):
        count, step = 0, 10

        def bump(self):
            Counter.count += self.step
            log.append(None)
            return Counter.count, len(log)

    counters, counts = [], []
    for _ in range(3):
        counters.append(rpc.remote("w1", Counter))
        counts.append(counters[-1].rpc_sync().bump())
    assert counts == [(10, 1), (20, 2), (30, 3)]
    assert rpc.rpc_sync("w1", lambda counter: counter.bump(), (Counter(),)) == (40, 4)
    del Counter.step
    assert rpc.remote("w1", Counter).rpc_sync().bump() == (1, 1)


_graphs = []


def counting_backend(graph, inputs):
    _graphs.append(graph)
    return graph.forward


def count_graphs():
    return len(_graphs)


def doubled(x):
    return 2 * x


@job()
def test_compiled_code_is_compiled_on_the_callee_and_only_once(optimizers_imported):
    def compiled(code, **options):
        return torch.compile(code, backend=counting_backend, **options)

    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    x, layer = torch.ones(2), nn.Linear(2, 2)
    for number, code in enumerate([doubled, lambda x: x + 3, layer], 1):
        function = compiled(code)
        for _ in range(3):
            assert rpc.rpc_sync("w1", function, (x,)).equal(code(x))
        assert rpc.rpc_sync("w1", count_graphs) == number
    for weight in (x + 1, x + 2):
        assert rpc.rpc_sync("w1", compiled(lambda x, w=weight: x * w), (x,)).equal(weight)
    assert rpc.rpc_sync("w1", torch.compiler.disable(doubled), (x,)).tolist() == [2, 2]
    assert rpc.rpc_sync("w1", torch.no_grad()(compiled(doubled)), (x,)).tolist() == [2, 2]
    with pytest.raises(Exception, match="graph_break"):
        rpc.rpc_sync("w1", compiled(broken, fullgraph=True), (x,))

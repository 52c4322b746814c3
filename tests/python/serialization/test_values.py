"""Python's and torch's values, other than tensors, on their way between workers."""

import collections
import dataclasses
import enum
import inspect
import math

import pytest
import torch
from torch import nn

from callees import echo
from gradwire import autograd, rpc
from jobs import job
from scripting import script, trace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Batch:
    words: torch.Tensor


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.register_buffer("scale", torch.tensor(3.0))

    def forward(self, x):
        return self.linear(x) * self.scale

    @torch.jit.export
    def shift(self, x, by: float = 1.0):
        return x + by * self.scale


def affine(x, by: int = 2):
    return x * by + 1


@torch.library.custom_op("gradwire_tests::plus_five", mutates_args=())
def plus_five(x: torch.Tensor) -> torch.Tensor:
    return x + 5


def echoed(value):
    return rpc.rpc_sync("w1", echo, (value,))


@job()
def test_plain_values_keep_their_exact_type(transport):
    numbers = [0, -1, 2**63 - 1, -(2**63), 2**63, 10**40, 2.0, -0.0, math.inf, math.nan, 1j, True]
    texts = ["", "é\0😀", "\ud800", "x" * 100_000, b"", bytes(range(256)) * 5000, bytearray(b"a")]
    containers = [(), [], {}, ((),), [()], {1: 2, (3,): [4], None: 5}, {1}, frozenset(), range(3)]
    others = [None, ..., slice(1, 2), Point(1, 2), Colour.RED, collections.OrderedDict(b=1, a=2)]
    for value in [*numbers, *texts, *containers, *others]:
        back = echoed(value)
        assert (type(back), repr(back)) == (type(value), repr(value))


@job()
def test_values_nest_to_any_depth_that_pickle_takes():
    value = []
    for _ in range(150):
        value = [value]
        assert echoed(value) == value


@job()
def test_aliases_and_cycles_are_kept(transport):
    shared = [torch.ones(1)]
    first, second = echoed((shared, {"again": shared}))
    assert first is second["again"]
    shared.append(shared)
    back = echoed(shared)
    assert back[1] is back
    assert rpc.rpc_sync("w1", lambda a, b: a is b, (second,), {"b": second})


@job()
def test_tensors_and_references_are_found_inside_any_object():
    back = echoed(collections.deque([Batch(torch.arange(3)), Point(rpc.RRef("here"), None)]))
    assert back[0].words.tolist() == [0, 1, 2]
    assert back[1].x.local_value() == "here"


@job()
def test_lambdas_and_closures_travel_with_what_they_hold(transport):
    weight, rref = torch.tensor(3), rpc.RRef(4)

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert rpc.rpc_sync("w1", lambda x, y=1: x * weight + rref.to_here() + y, (2,)) == 11
    assert rpc.rpc_sync("w1", factorial, (5,)) == 120
    assert rpc.rpc_sync("w1", lambda n: lambda: n + 1, (1,))() == 2


@job()
def test_a_class_defined_in_a_function_travels_and_comes_back_as_itself():
    class Doubler(nn.Module):
        def forward(self, x):
            return 2 * x

    assert rpc.remote("w1", Doubler).rpc_sync().forward(4) == 8
    assert type(echoed(Doubler())) is Doubler


@job()
def test_modules_keep_their_state_and_tied_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).eval()
    model[2].weight = model[0].weight
    back, x = echoed(model), torch.randn(3, 2)
    assert back[0].weight is back[2].weight
    assert back(x).equal(model(x))
    assert echoed(nn.LazyLinear(4))(x).shape == (3, 4)
    assert echoed(nn.LSTM(2, 5))(x)[0].shape == (3, 5)
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    assert echoed(quantized)(x).equal(quantized(x))


@job()
def test_scripted_functions_modules_and_methods_can_be_called_and_sent(transport):
    x, module = torch.ones(2), script(Scaled())
    function, traced = script(affine), trace(lambda t: t + 5, x)
    assert rpc.rpc_sync("w1", function, (x,)).tolist() == [3, 3]
    assert rpc.remote("w1", function, (x,), {"by": 4}).to_here().tolist() == [5, 5]
    assert rpc.rpc_sync("w1", traced, (x,)).tolist() == [6, 6]
    assert echoed(function)(x).tolist() == [3, 3]
    assert rpc.rpc_sync("w1", module, (x,)).equal(module(x))
    assert rpc.rpc_sync("w1", module.forward, (x,)).equal(module(x))
    assert rpc.rpc_sync("w1", module.shift, (x,), {"by": 2.0}).tolist() == [7, 7]
    assert rpc.rpc_sync("w1", trace(Scaled(), x), (x,)).shape == (2,)
    made_there = rpc.remote("w1", lambda: script(Scaled()))
    assert made_there.to_here()(x).equal(made_there.rpc_sync().forward(x))


@job()
def test_gradients_reach_the_parameters_of_a_scripted_module_that_was_sent():
    x, module = torch.ones(2), script(Scaled())
    for function in (module, module.forward):
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("w1", function, (x,)).sum()])
            assert autograd.get_gradients(context)[module.linear.bias].tolist() == [3, 3]


@job()
def test_torch_functions_take_any_arguments_and_give_any_results():
    def call(function, *args, **kwargs):
        return rpc.rpc_sync("w1", function, args, kwargs)

    x = torch.tensor([[1.0, 5.0], [4.0, 2.0]])
    assert call(torch.max, x, dim=1).indices.tolist() == [1, 0]
    assert type(call(torch.linalg.qr, x)) is type(torch.linalg.qr(x))
    assert call(torch.zeros, 2, 3, dtype=torch.int8, device=torch.device("cpu")).dtype == torch.int8
    assert call(torch.cat, [x, x]).shape == call(torch.Tensor.size, x.repeat(2, 1))
    assert call(torch.einsum, "ii", x) == call(x.trace) == 3
    assert call(torch.result_type, x, 1) is torch.float32
    assert call(torch.nn.functional.max_pool1d, x, 2).tolist() == [[5], [4]]
    assert call(torch.ops.aten.add, x, 1).equal(call(torch.ops.aten.add.Scalar, x, 1))
    assert call(plus_five, x).equal(x + 5)
    seeded = call(torch.rand, 3, generator=torch.Generator().manual_seed(1))
    assert seeded.equal(torch.rand(3, generator=torch.Generator().manual_seed(1)))
    assert call(torch.finfo, torch.half).max == 65504
    assert call(torch.iinfo, torch.int8).min == -128


@job()
def test_the_constants_of_torch_arrive_as_themselves():
    kinds = torch.dtype, torch.layout, torch.memory_format, torch.qscheme
    for value in [each for each in vars(torch).values() if isinstance(each, kinds)]:
        assert echoed(value) is value
    for value in (torch.Size([1, 2]), torch.device("meta"), torch.finfo(), torch.iinfo(torch.int)):
        assert repr(echoed(value)) == repr(value)
    assert echoed(torch.arange(3).byte().untyped_storage()).tolist() == [0, 1, 2]


@job()
def test_every_public_torch_function_can_be_sent():
    spaces = torch, torch.Tensor, torch.linalg, torch.fft, torch.special, torch.nn.functional
    failed = {}
    for space in spaces:
        for name in dir(space):
            function = None if name.startswith("_") else getattr(space, name, None)
            if inspect.isroutine(function):
                try:
                    assert echoed(function).__name__ == function.__name__
                except Exception as error:
                    failed[f"{space.__name__}.{name}"] = repr(error)
    assert not failed

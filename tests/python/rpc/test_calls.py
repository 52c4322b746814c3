"""Synchronous, asynchronous and remote calls."""

import concurrent.futures
import functools
import operator
import os
import threading

import pytest
import torch

from fresh_python import python
from gradwire import rpc
from jobs import LIMIT, job
from latches import Latch


def my_name():
    return rpc.get_worker_info().name


def received(*args, **kwargs):
    return args, kwargs


def bounce(depth, route):
    if depth == 0:
        return [my_name()]
    return [my_name(), *rpc.rpc_sync(route[0], bounce, (depth - 1, route[1:] + route[:1]))]


def bounce_by(style, depth):
    if depth == 0:
        return 0
    call = "w0" if my_name() == "w1" else "w1", bounce_by, (style, depth - 1)
    if style == "future":
        return rpc.rpc_async(*call).wait() + 1
    if style == "then":
        return rpc.rpc_async(*call).then(lambda done: done.value() + 1).wait()
    return rpc.remote(*call).to_here() + 1


class Shapes:
    sides = 4

    @staticmethod
    def double(x):
        return 2 * x

    @classmethod
    def count(cls):
        return cls.sides

    def __init__(self, size):
        self.size = size

    def __call__(self, x):
        return self.size + x

    def area(self):
        return self.size**2


@job()
def test_the_three_kinds_of_call_run_on_the_callee(transport):
    assert rpc.rpc_sync("w1", my_name) == "w1"
    assert rpc.rpc_async("w1", my_name).wait() == "w1"
    assert rpc.remote("w1", my_name).to_here() == "w1"
    assert rpc.rpc_sync("w1", os.getpid) != os.getpid()


@job()
def test_a_worker_is_found_by_name_rank_or_info():
    info = rpc.get_worker_info("w1")
    assert (info.name, info.id) == ("w1", 1)
    assert [rpc.rpc_sync(to, my_name) for to in ("w1", 1, info)] == ["w1"] * 3
    assert rpc.rpc_sync("w1", rpc.get_worker_info) == info


@job()
def test_arguments_arrive_by_position_and_by_keyword():
    assert rpc.rpc_sync("w1", received) == ((), {})
    assert rpc.rpc_sync("w1", received, [1, 2], {"a": 3}) == ((1, 2), {"a": 3})
    assert rpc.rpc_sync(to="w1", func=received, kwargs={"timeout": 1}) == ((), {"timeout": 1})


@job()
def test_any_kind_of_callable_can_be_called():
    assert rpc.rpc_sync("w1", len, ("abc",)) == 3
    assert rpc.rpc_sync("w1", str.upper, ("abc",)) == "ABC"
    assert rpc.rpc_sync("w1", "abc".upper) == "ABC"
    assert rpc.rpc_sync("w1", Shapes.double, (2,)) == 4
    assert rpc.rpc_sync("w1", Shapes.count) == 4
    assert rpc.rpc_sync("w1", Shapes, (3,)).size == 3
    assert rpc.rpc_sync("w1", Shapes(3).area) == 9
    assert rpc.rpc_sync("w1", Shapes(3), (1,)) == 4
    assert rpc.rpc_sync("w1", functools.partial(operator.sub, 5), (3,)) == 2


@job(workers=1)
def test_a_call_to_oneself_gets_copies_like_any_other():
    tensor, items = torch.zeros(2), [1]
    assert rpc.rpc_sync("w0", torch.Tensor.add_, (tensor, 1)).tolist() == [1, 1]
    rpc.rpc_async("w0", list.clear, (items,)).wait()
    assert rpc.remote("w0", my_name).to_here() == "w0"
    assert (tensor.tolist(), items) == ([0, 0], [1])


@pytest.mark.parametrize("route", [["w1", "w0"], ["w1", "w2", "w3"], ["w0"]])
@job(workers=4, num_worker_threads=1)
def test_calls_nest_deeper_than_the_pool(route):
    assert bounce(60, route) == ["w0", *route * (60 // len(route))]


@pytest.mark.parametrize("style", ["future", "then", "reference"])
@job(num_worker_threads=1)
def test_waiting_for_a_future_or_a_reference_gives_up_the_slot(style):
    assert bounce_by(style, 40) == 40


@job(num_worker_threads=3)
def test_as_many_functions_as_worker_threads_run_at_once():
    barrier = rpc.remote("w1", threading.Barrier, (3,))
    futures = [barrier.rpc_async().wait(LIMIT) for _ in range(3)]
    assert sorted(future.wait() for future in futures) == [0, 1, 2]


@job()
def test_a_function_that_blocks_does_not_hold_up_others():
    latch = Latch()
    blocked = rpc.rpc_async("w1", latch.wait, ("late",))
    assert rpc.rpc_sync("w1", my_name) == "w1"
    assert not blocked.done()
    latch.open()
    assert blocked.wait() == "late"


@job()
def test_many_threads_each_get_their_own_answers(transport):
    def work(thread):
        for i in range(50):
            x = torch.full((1 + 1000 * (i % 20),), thread * 100 + i)
            assert rpc.rpc_sync("w1", torch.neg, (x,)).equal(-x)
            assert rpc.rpc_async("w1", abs, (-i,)).wait() == i
            assert rpc.remote("w1", str, (thread,)).to_here() == str(thread)
        return thread

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(16))) == list(range(16))


@job()
def test_bad_arguments_are_refused_with_their_cause():
    mistakes = [
        (("nobody", len), RuntimeError, "nobody"),
        ((7, len), RuntimeError, "7"),
        ((2**70, len), RuntimeError, "rank|id"),
        ((None, len), ValueError, "None"),
        (("w1", b"len"), TypeError, "callable.*'len'"),
        (("w1", len, 3), TypeError, "args must be a tuple.*3"),
        (("w1", len, (), 3), TypeError, "kwargs must be a dict.*3"),
        (("w1", len, (), {}, "soon"), TypeError, "seconds.*soon"),
        (("w1", len, (), {}, -2), ValueError, "timeout.*-2"),
        (("w1", len, (), {}, float("nan")), ValueError, "timeout.*nan"),
    ]
    for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
        for args, kind, text in mistakes:
            with pytest.raises(kind, match=text):
                call(*args)
    with pytest.raises(TypeError, match="keywords must be strings"):
        rpc.rpc_sync("w1", received, (), {1: 2})


@job()
def test_a_function_that_the_callee_lacks_is_named():
    def only_here():
        pass

    only_here.__qualname__ = "only_here"
    globals()["only_here"] = only_here
    with pytest.raises(AttributeError, match="cannot find the function test_calls:only_here"):
        rpc.rpc_sync("w1", only_here)


def test_a_call_before_joining_says_so():
    with pytest.raises(RuntimeError, match="Call init_rpc first"):
        rpc.rpc_sync("w1", len)


def test_importing_starts_no_thread():
    program = (
        "import os, torch\n"
        "before = os.listdir('/proc/self/task')\n"
        "import gradwire.rpc, gradwire.autograd, gradwire.optim\n"
        "print(set(os.listdir('/proc/self/task')) - set(before))"
    )
    assert python("-c", program)[0] == "set()\n"

"""Calls, values and errors between Python and C++."""

import collections
import enum
import math
import signal
import threading

import pytest
import torch
from mixed_jobs import cpp, mixed_job

import gradwire
from callees import die, echo
from gradwire import rpc
from jobs import LIMIT, job

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")
released = threading.Event()

rpc.define("echo", echo)
rpc.define("a_set", lambda _: [{"labels": {1, 2}}])
rpc.define("wait", lambda _: released.wait(LIMIT))
rpc.define("die", lambda _: die())


@rpc.define("divide")
def divide(by):
    return 1 // by


@rpc.define("coroutine")
async def coroutine(value):
    return await rpc.rpc_async("cpp", "echo", (Point(value, value),))


@rpc.define("deferred")
@rpc.functions.async_execution
def deferred(value):
    return rpc.rpc_async("cpp", "echo", (value,)).then(lambda done: Point(done.value(), 0))


def release():
    released.set()


class Index:
    def __index__(self):
        return 7


def there_and_back(value):
    """Python calls C++, which calls Python."""
    return cpp("call", "w1", "echo", value)


@mixed_job()
def test_every_neutral_value_crosses_both_ways_with_its_type():
    scalars = [None, True, False, 0, -(2**63), 2**63 - 1, 2.0, -0.0, math.inf, math.nan]
    strings = ["", "na\0ïve 🙂", b"", b"\xff\0", "x" * 2**20]
    containers = [[], (), {}, [(), [()]], (1, [2.5, ("a",)]), {"b": 1, "a": {2: None, (1, 2): b""}}]
    for value in scalars + strings + containers:
        assert repr(there_and_back(value)) == repr(value)

    dense = torch.arange(2**20).view(1024, 1024)
    for tensor in (dense, dense.t()[1::3], dense[0].bfloat16(), dense[:0], dense[0].to_sparse()):
        torch.testing.assert_close(there_and_back({"t": tensor})["t"], tensor, rtol=0, atol=0)
    first, second = there_and_back([dense, dense])
    assert first is second


@mixed_job()
def test_subclasses_arrive_as_their_base_and_shared_containers_as_copies():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    row = [1, 2]
    sent = [Point(1, 2), Colour.GREEN, ordered, torch.Size([3]), bytearray(b"a"), Index(), row, row]
    expected = [(1, 2), 2, {"b": 2, "a": 1}, (3,), b"a", 7, row, row]
    assert repr(there_and_back(sent)) == repr(expected)
    layer = torch.nn.Linear(2, 2)
    weight, state = there_and_back([layer.weight, layer.state_dict()])
    assert type(weight) is torch.Tensor
    assert weight.requires_grad
    torch.testing.assert_close(state, dict(layer.state_dict()))


@mixed_job()
def test_cpp_types_meet_their_python_counterparts():
    ones = torch.ones(2)
    *plain, (total,), grid, undefined = cpp(
        "typed", True, 1, 3, "é", b"\0", None, (ones, ones), {(0, 1): "a"}
    )
    assert repr(plain) == repr([False, 2, 6.0, "é!", b"\0\xff", None])
    assert (total.tolist(), grid, undefined) == ([2, 2], {(0, 1): "a"}, None)
    assert cpp("nothing") is None
    assert cpp("as_string", b"bytes") == "bytes"
    assert rpc.rpc_async(2, "echo", (1,)).wait() == 1


@mixed_job()
def test_what_the_other_language_cannot_read_is_refused_with_its_place():
    cycle = []
    cycle.append(cycle)
    for arguments, kind, text in [
        ((1, {"x": [0, {1}]}), TypeError, r"args\[1\]\['x'\]\[1\] is of type set, which only"),
        (({len: 1},), TypeError, r"args\[0\]'s key is of type builtin_function"),
        ((2**63,), TypeError, "more than 64 bits"),
        (("\ud800",), TypeError, "lone surrogate"),
        ((cycle,), ValueError, "contains itself"),
    ]:
        with pytest.raises(kind, match=text):
            rpc.rpc_async("cpp", "echo", arguments)
    with pytest.raises(TypeError, match="'echo' is by name, and so takes no keyword"):
        rpc.rpc_async("cpp", "echo", kwargs={"value": 1})
    with pytest.raises(RuntimeError, match=r"(?s)'w1'.*'a_set'.*value\[0\]\['labels'\] is of type"):
        cpp("call", "w1", "a_set", None)
    with pytest.raises(RuntimeError, match="not UTF-8; send it as gradwire::Bytes"):
        cpp("as_string", b"\xff")
    with pytest.raises(RuntimeError, match="a list or a map in its keys"):
        cpp("list_as_key")
    with pytest.raises(RuntimeError, match=r"'cpp'.*'builtins:len'.*C\+\+ worker.*by its name"):
        rpc.rpc_sync("cpp", len, ([],))


@mixed_job()
def test_errors_of_cpp_reach_python():
    for call, text in [
        (("fail", "it broke"), "On worker 'cpp', in the call of 'fail': it broke"),
        (("absent",), "no function 'absent'; this worker defines as_string, barrier"),
        (("echo", 1, 2), "expected 1 arguments, got 2"),
        (("counter", "one"), "argument 1: expected an integer, got a string"),
        (("counter", 1), r"cannot send a .*Counter; keep it on its worker with remote\(\)"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            cpp(*call)
    with pytest.raises(gradwire.CallTimeout, match="'wait'") as caught:
        rpc.rpc_sync("cpp", "wait", timeout=0.05)
    assert caught.value.worker == "cpp"
    cpp("release")


@mixed_job()
def test_errors_of_python_reach_cpp():
    for name, argument, seconds, expected, parts in [
        ("divide", 0, 0, ("RemoteError", "w1"), ["ZeroDivisionError", "return 1 // by"]),
        ("absent", 0, 0, ("RemoteError", "w1"), ["no function 'absent'", "divide"]),
        ("echo", "text", 0, ("Error", ""), ["expected an integer, got a string"]),
        ("wait", 0, 0.05, ("CallTimeout", "w1"), ["'wait'"]),
    ]:
        kind, worker, text = cpp("error_of_call", "w1", name, argument, seconds)
        assert (kind, worker) == expected
        assert [part for part in parts if part not in text] == []
    rpc.rpc_sync("w1", release)


@mixed_job()
def test_a_python_function_may_answer_cpp_later():
    assert cpp("call", "w1", "coroutine", 1) == (1, 1)
    assert cpp("call", "w1", "deferred", 2) == (2, 0)


@mixed_job(ends_with=-signal.SIGKILL)
def test_python_sees_a_cpp_worker_die():
    value = cpp("make_ref", 1)
    for use in (lambda: cpp("die"), value.to_here):
        with pytest.raises(gradwire.WorkerLost) as caught:
            use()
        assert caught.value.worker == "cpp"


@mixed_job(killed=[1])
def test_cpp_sees_a_python_worker_die():
    assert cpp("error_of_call", "w1", "die", None, 0)[:2] == ("WorkerLost", "w1")


@job()
def test_python_calls_python_by_name_and_gets_its_exceptions():
    assert rpc.remote("w1", "divide", (1,)).to_here() == 1
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync("w1", "divide", (0,))
    rpc.rpc_sync("w1", rpc.define, ("divide", abs))
    assert rpc.rpc_sync("w1", "divide", (-3,)) == 3


def test_a_bad_definition_is_refused():
    for arguments, kind, text in [
        ((divide,), TypeError, "name first"),
        (("name", 3), TypeError, "callable, but got 3"),
        (("", len), RuntimeError, "empty"),
        (("gradwire.language", len), RuntimeError, "reserved"),
    ]:
        with pytest.raises(kind, match=text):
            rpc.define(*arguments)

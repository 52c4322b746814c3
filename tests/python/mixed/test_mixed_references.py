"""References and gradients between Python and C++."""

import threading

import pytest
import torch
from mixed_jobs import cpp, mixed_job

from gradwire import autograd, rpc

rpc.define("same", lambda value: value)
rpc.define("fetch", lambda rref: (rref.owner_name(), rref.to_here()))
rpc.define("lock", lambda _: threading.Lock())
rpc.define("acquire", lambda lock: lock.local_value().acquire(blocking=False))
rpc.define("square", torch.square)
rpc.define("cube_through_cpp", lambda x: x * cpp("call", "w1", "square", x))


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError("a bad backward")


rpc.define("faulty", Faulty.apply)


@mixed_job()
def test_references_made_on_either_side_are_fetched_and_passed_on_by_the_other():
    value = {"a": (1, b"2")}
    for owner, rref in [
        ("w0", rpc.RRef(value)),
        ("cpp", cpp("make_ref", value)),
        ("cpp", rpc.remote("cpp", "echo", (value,))),
        ("w1", cpp("remote", "w1", "same", value)),
        ("w1", rpc.remote("w1", dict, (value,))),
    ]:
        assert (rref.owner_name(), rref.to_here()) == (owner, value)
        assert cpp("to_here", rref) == (owner, value)
        assert cpp("call", "w1", "fetch", rref) == (owner, value)
        assert rpc.rpc_sync("w1", cpp, ("to_here", rref)) == (owner, value)


@mixed_job()
def test_an_object_that_cannot_travel_is_used_through_its_reference():
    counter = rpc.remote("cpp", "counter", (10,))
    assert [cpp("count", counter), rpc.rpc_sync("w1", cpp, ("count", counter))] == [11, 12]
    with pytest.raises(RuntimeError, match=r"cannot send a .*Counter"):
        counter.to_here()
    with pytest.raises(RuntimeError, match="runs no Python functions or methods"):
        counter.rpc_sync().count()

    lock = cpp("remote", "w1", "lock", None)
    assert [cpp("call", "w1", "acquire", lock) for _ in range(2)] == [True, False]
    with pytest.raises(RuntimeError, match=r"value is of type _thread\.lock, which only Python"):
        cpp("to_here", lock)


@mixed_job()
def test_one_value_is_pickled_for_python_and_plain_for_cpp():
    size = rpc.remote("w1", torch.Size, ([1, 2],))
    assert type(size.to_here()) is torch.Size
    assert repr(cpp("to_here", size)) == "('w1', (1, 2))"


@mixed_job()
def test_a_failed_creation_fails_every_use_in_the_other_language():
    with pytest.raises(RuntimeError, match="it broke"):
        rpc.rpc_sync("w1", "fetch", (rpc.remote("cpp", "fail", ("it broke",)),))
    with pytest.raises(RuntimeError, match="invalid literal"):
        cpp("to_here", rpc.remote("w1", int, ("one",)))


@mixed_job()
def test_a_pass_from_python_reaches_cpp_and_python_behind_it():
    x = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    weight = cpp("parameter", torch.tensor([3.0, 4.0]))

    def loss():
        return cpp("call", "w1", "square", cpp("times", x, weight)).sum()

    with autograd.context() as context:
        autograd.backward(context, [loss()])
        assert autograd.get_gradients(context)[x].tolist() == [18, 64]
        assert cpp("gradient", context, weight).tolist() == [6, 32]
        assert (x.grad, cpp("grad", weight)) == (None, None)
        loss().backward()
    assert (x.grad.tolist(), cpp("grad", weight).tolist()) == ([18, 64], [6, 32])


@mixed_job()
def test_a_pass_from_cpp_reaches_python_and_cpp_behind_it():
    x = torch.tensor([1.0, 2.0])
    assert cpp("derivative", "w0", "cube_through_cpp", x).tolist() == [3, 12]
    with pytest.raises(RuntimeError, match=r"(?s)'w1'.*a bad backward"):
        cpp("derivative", "w1", "faulty", x)


@mixed_job()
def test_gradients_flow_through_fetched_values_and_from_a_reference():
    x = torch.nn.Parameter(torch.tensor(2.0))
    weight = cpp("parameter", torch.tensor(3.0))
    with autograd.context() as context:
        autograd.backward(context, [cpp("to_here", rpc.RRef(x))[1] * weight.to_here()])
        rpc.remote("cpp", "times", (x, weight)).backward(context)
        assert autograd.get_gradients(context)[x] == 6
        assert cpp("gradient", context, weight) == 4
        with pytest.raises(RuntimeError, match="should contain a tensor"):
            cpp("make_ref", "text").backward(context)

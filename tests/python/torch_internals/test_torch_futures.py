"""What gradwire._torch.futures assumes of torch."""

import pytest
import torch

from gradwire._torch.futures import NativeFuture, mark_async_execution


def test_derived_futures_are_native_ones_and_not_of_the_public_class():
    future = torch.futures.Future()
    assert isinstance(future, NativeFuture)
    assert type(future.then(id)) is type(torch.futures.collect_all([future])) is NativeFuture


@pytest.mark.parametrize("method", ["then", "add_done_callback"])
def test_the_public_class_calls_the_native_method_so_that_one_patch_serves(method, monkeypatch):
    callbacks = []
    monkeypatch.setattr(NativeFuture, method, lambda _, callback: callbacks.append(callback))
    getattr(torch.futures.Future(), method)(id)
    assert callbacks == [id]


def test_the_native_constructor_alone_makes_a_working_future():
    future = torch.futures.Future.__new__(torch.futures.Future)
    NativeFuture.__init__(future, [])
    future.set_result(3)
    assert future.wait() == 3


def test_async_execution_marks_a_function_as_torch_does():
    functions = pytest.importorskip("torch.distributed.rpc.functions")

    def function():
        pass

    def wrapper():
        pass

    mark_async_execution(wrapper, function)
    assert vars(wrapper).items() <= vars(functions.async_execution(function)).items()

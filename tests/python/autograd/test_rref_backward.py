"""A pass whose root is the value of a reference."""

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job


@job()
@pytest.mark.parametrize("unknown", [100, 10**15])
def test_an_unknown_context_is_refused_and_the_owner_is_unharmed(unknown):
    weight = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        total = rpc.remote("w1", torch.sum, (weight,))
        with pytest.raises(RuntimeError, match=f"autograd context with id: {unknown}"):
            total.backward(unknown)
        total.backward(context)
        assert autograd.get_gradients(context)[weight].tolist() == [1, 1]


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        wrapped = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapped.inner = inner
        return wrapped

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(*(getattr(each, "inner", each) for each in args), **(kwargs or {}))


class WrappedDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return Wrapped(x * 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def wrapped_double(x):
    return WrappedDouble.apply(x)


@job()
def test_the_root_may_be_a_subclass_that_cannot_travel():
    weight = torch.tensor(3.0, requires_grad=True)
    with autograd.context() as context:
        root = rpc.remote("w1", wrapped_double, (weight,))
        assert root._get_type() is Wrapped
        root.backward(context)
        assert autograd.get_gradients(context)[weight] == 2

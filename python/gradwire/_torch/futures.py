"""The native base class of torch's futures, and the patch of its callbacks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradwire._extension import native

# What `then` and `collect_all` return, and the base of `torch.futures.Future`.
NativeFuture = torch._C.Future


def mark_async_execution(wrapper: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Sets the attribute that torch's `async_execution` sets, which the native module reads."""
    wrapper._wrapped_async_rpc_function = function  # type: ignore[attr-defined]


@functools.cache
def keep_contexts_in_callbacks() -> None:
    """Patches torch's futures so that a callback added in an autograd context runs in it.

    A callback runs on whichever thread completes the future, which is in no context or, on a
    batching server, in another trainer's. Its calls would silently lose their gradients.
    """
    for name in ("then", "add_done_callback"):
        setattr(NativeFuture, name, _keeping_context(getattr(NativeFuture, name)))


def _keeping_context(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(method)
    def add(self: object, callback: Callable[[Any], Any]) -> Any:
        scope = native.Scope.current()
        if not scope.context or not callable(callback):
            return method(self, callback)
        return method(self, functools.partial(scope.run, callback))

    return add

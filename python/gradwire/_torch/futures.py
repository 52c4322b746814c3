"""Keeps the autograd context in the callbacks of futures that users make by hand.

Such a callback runs on whichever thread completes the future, which is in no context or, on a
batching server, in another trainer's. Its calls would silently lose their gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradwire._extension import native


@functools.cache
def keep_contexts_in_callbacks() -> None:
    """Changes nothing for a callback that is added outside a context."""
    base = torch._C.Future  # what `then` and `collect_all` return, and the public class calls
    for name in ("then", "add_done_callback"):
        setattr(base, name, _keeping_context(getattr(base, name)))


def _keeping_context(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(method)
    def add(self: object, callback: Callable[[Any], Any]) -> Any:
        scope = native.Scope.current()
        if not scope.context or not callable(callback):
            return method(self, callback)
        return method(self, functools.partial(scope.run, callback))

    return add

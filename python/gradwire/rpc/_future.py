"""The futures of asynchronous calls."""

import asyncio
import contextlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from gradwire._extension import native
from gradwire._torch.futures import NativeFuture

T = TypeVar("T")
S = TypeVar("S")


class Future(torch.futures.Future[T]):
    """A `torch.futures.Future` that also works with `await`, Ctrl-C and autograd contexts."""

    _completion: native.Completion
    # For a future from `then`, until its callback starts.
    _parent: "Future[Any] | None" = None

    def __init__(self) -> None:
        """Whoever makes one sets `_completion`."""
        NativeFuture.__init__(self, [])

    def wait(self) -> T:
        self._completion.wait()
        return self.value()

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Runs `callback(self)` once this is done, and logs what it raises."""
        _check_callable(callback)
        self._completion.add_done_callback(self, callback)

    def then(self, callback: Callable[["Future[T]"], S]) -> "Future[S]":
        """A future for what `callback(self)` returns or raises once this is done."""
        _check_callable(callback)
        child: Future[S] = Future()
        self._completion.then(self, callback, child)
        return child

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop = asyncio.get_running_loop()
            done = asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(done.set)

            self.add_done_callback(wake)
            try:
                yield from done.wait().__await__()
            except asyncio.CancelledError:
                self._cancel_if_unsent()
                raise
        return self.value()

    def _cancel_if_unsent(self) -> None:
        first = self
        while (parent := first._parent) is not None:
            first = parent
        first._completion.cancel_if_unsent()


def _check_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"incompatible function arguments: {callback!r} is not callable")

"""The futures of asynchronous calls."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from gradwire._extension import native
from gradwire._worker import Scope

T = TypeVar("T")
S = TypeVar("S")

_Base = torch._C.Future


class Future(torch.futures.Future[T]):
    """A `torch.futures.Future` that also works with `await`, Ctrl-C and autograd contexts."""

    _completion: native.Completion
    _parent: "Future[Any] | None" = None

    def __init__(self) -> None:
        """Whoever makes one sets `_completion`."""
        _Base.__init__(self, [])

    @staticmethod
    def on(worker: native.Worker) -> "Future[Any]":
        """One to complete by hand. A function that waits for it gives up its slot."""
        future: Future[Any] = Future()
        future._completion = worker.watch(future)
        return future

    def wait(self) -> T:
        self._completion.wait()
        return self.value()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        """Runs `callback(self)` once this is done, and logs what it raises."""
        _check_callable(callback)
        scope = Scope.current()

        def run(_: object) -> None:
            # Without a context of its own, it runs in that of the call.
            with scope.entered() if scope.context else contextlib.nullcontext():
                try:
                    callback(self)
                except Exception:
                    logging.getLogger("gradwire").exception("a future's callback failed")

        self._completion.note_callback()
        _Base.add_done_callback(self, run)

    def then(self, callback: Callable[[Any], S]) -> "Future[S]":
        """A future for what `callback(self)` returns or raises once this is done."""
        _check_callable(callback)
        child = Future.on(self._completion.worker())
        child._parent = self

        def run(_: object) -> None:
            child._parent = None
            try:
                result = callback(self)
            except BaseException as error:
                child._fail(error)
            else:
                child.set_result(result)

        self.add_done_callback(run)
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

    def _fail(self, error: BaseException) -> None:
        self._completion.fail(error)

    def _cancel_if_unsent(self) -> None:
        first = self
        while (parent := first._parent) is not None:
            first = parent
        first._completion.cancel_if_unsent()


def _check_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"incompatible function arguments: {callback!r} is not callable")

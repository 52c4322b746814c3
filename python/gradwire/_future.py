"""The futures of asynchronous calls."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from gradwire._contexts import Scope
from gradwire._extension import native

T = TypeVar("T")
S = TypeVar("S")

_Base = torch._C.Future


class Future(torch.futures.Future[T]):
    """A `torch.futures.Future` that also works with `await`, Ctrl-C and autograd contexts."""

    _completion: native.Completion
    # These two are for a future from `then`.
    _parent: "Future[Any] | None" = None
    _scope: Scope | None = None

    def __init__(self) -> None:
        """Whoever makes one sets `_completion`."""
        _Base.__init__(self, [])

    def wait(self) -> T:
        self._completion.wait()
        return self.value()

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Runs `callback(self)` once this is done, and logs what it raises."""
        _check_callable(callback)
        self._when_done(self._callback_scope(), lambda: _chain.aside(callback, self))

    def then(self, callback: Callable[["Future[T]"], S]) -> "Future[S]":
        """A future for what `callback(self)` returns or raises once this is done."""
        _check_callable(callback)
        child: Future[S] = Future()
        child._completion = self._completion.worker().watch(child)
        child._parent = self
        child._scope = self._callback_scope()

        def run() -> None:
            child._parent = None
            try:
                result = _chain.aside(callback, self)
            except BaseException as error:
                _chain.complete(child._completion.fail, error)
            else:
                _chain.complete(native.on_current_streams(child._completion.succeed), result)

        self._when_done(child._scope, run)
        return child

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop = asyncio.get_running_loop()
            done = asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(done.set)

            _Base.add_done_callback(self, wake)
            try:
                yield from done.wait().__await__()
            except asyncio.CancelledError:
                self._cancel_if_unsent()
                raise
        return self.value()

    def _callback_scope(self) -> Scope:
        """The context of the thread that adds a callback, or else that of the call."""
        here = Scope.current()
        return here if here.context else self._scope or Scope(*self._completion.scope())

    def _when_done(self, scope: Scope, job: Callable[[], object]) -> None:
        job = native.on_current_streams(job)

        def run(_: object) -> None:
            with scope.entered():
                try:
                    job()
                except Exception:
                    logging.getLogger("gradwire").exception("a future's callback failed")

        self._completion.note_callback()
        _Base.add_done_callback(self, run)

    def _cancel_if_unsent(self) -> None:
        first = self
        while (parent := first._parent) is not None:
            first = parent
        first._completion.cancel_if_unsent()


class _Chain(threading.local):
    """Completing a future runs its callbacks, which complete those from `then`, and so on. This
    keeps a long chain within Python's recursion limit.
    """

    _DEEPEST = 16

    def __init__(self) -> None:
        self._depth = 0
        self._postponed: list[tuple[Callable[[Any], None], object]] = []

    def complete(self, how: Callable[[Any], None], outcome: object) -> None:
        if self._depth == self._DEEPEST:
            self._postponed.append((how, outcome))
            return
        self._depth += 1
        try:
            how(outcome)
        finally:
            while self._depth == 1 and self._postponed:
                try:
                    self.complete(*self._postponed.pop(0))
                except Exception:  # the user completed that future by hand
                    logging.getLogger("gradwire").exception("a future's callback failed")
            self._depth -= 1

    def aside(self, callback: Callable[[Any], S], future: object) -> S:
        """Runs the user's code, which may wait for a chain of its own."""
        outer = self._depth, self._postponed
        self._depth, self._postponed = 0, []
        try:
            return callback(future)
        finally:
            self._depth, self._postponed = outer


_chain = _Chain()


def _check_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"incompatible function arguments: {callback!r} is not callable")

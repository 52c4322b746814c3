"""Runs a function on several items at once, with the effects of a plain loop."""

import collections
import contextvars
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

import torch

from gradwire import _worker
from gradwire._extension import native
from gradwire._split.arguments import positive
from gradwire._torch.pipelines import patched_for_pipeline, trains_local_buffers

T = TypeVar("T")
R = TypeVar("R")

_STALL_SECONDS = 60.0


def pipeline(
    function: Callable[[T], R], items: Iterable[T], *, in_flight: int | None = None
) -> Generator[R, None, None]:
    """Gives what `map(function, items)` gives, while several items are on different workers.

    Gradients and buffers end as a plain loop leaves them. Each item runs on a thread of its own, in
    the caller's modes and with a random generator of its own. At most `in_flight` are under way, by
    default one more than there are workers with remote tensors.
    """
    if not callable(function):
        raise TypeError(f"pipeline takes a function first, not a {type(function).__name__}")
    if in_flight is not None:
        in_flight = positive("in_flight", in_flight)
    return _results(function, iter(items), in_flight)


def _results(
    function: Callable[[T], R], items: Iterator[T], in_flight: int | None
) -> Generator[R, None, None]:
    if native.is_in_item():
        yield from map(function, items)
        return
    owners = _worker.current.add_tensor_barrier() if _worker.current else 0
    with patched_for_pipeline() as depth:
        window = _Window(function, items, in_flight or owners + 1, depth)
        try:
            while window.fill():
                yield window.take()
        finally:
            window.close()


class _Window(Generic[T, R]):
    """The items that have begun, and whose results the caller has not taken."""

    def __init__(
        self, function: Callable[[T], R], items: Iterator[T], size: int, depth: int
    ) -> None:
        self._function = function
        self._items: Iterator[T] = items
        self._size = size
        self._native = native.Pipeline(size, depth)
        self._is_sequential = trains_local_buffers()
        self._pid = os.getpid()
        self._taken = 0
        self._has_warned = False
        # Each outcome has the result, and whether the item has drawn random numbers.
        self._begun = collections.deque[tuple[Future[tuple[R, bool]], threading.Thread | None]]()

    def fill(self) -> bool:
        """Begins as many items as there is room for. False at the end."""
        self._native.give_turn(self._taken, self._taken + self._size)
        try:
            for item in itertools.islice(self._items, self._size - len(self._begun)):
                self._begin(item)
        except Exception as error:  # raised at its place
            self._items = iter(())
            self._begun.append((Future(), None))
            self._begun[-1][0].set_exception(error)
        self._native.give_turn(self._taken, self._taken + len(self._begun))
        return bool(self._begun)

    def take(self) -> R:
        outcome = self._begun[0][0]
        self._warn_if_stalled(outcome)
        if isinstance(outcome.exception(), Exception):
            self._native.refuse_turns()
            self._wait()
        if _worker.current is not None:
            _worker.current.check_tensors()
        result, has_drawn = outcome.result()
        self._begun.popleft()
        self._taken += 1
        if has_drawn:
            torch.rand((), device="cpu")  # so that the next pipeline draws other numbers
        return result

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._native.cancel()
        if not sys.is_finalizing():
            self._wait()

    def _warn_if_stalled(self, outcome: Future[Any]) -> None:
        while len(self._begun) > 1 and not self._has_warned:
            progress = self._native.progress()
            if wait([outcome], _STALL_SECONDS).done:
                return
            if self._native.progress() == progress:
                self._has_warned = True
                logging.getLogger("gradwire").warning(
                    "item %d of a pipeline has run no remote operator for %g s. If it waits for a "
                    "lock, a later item may hold that while it waits for this one to end",
                    self._taken,
                    _STALL_SECONDS,
                )

    def _begin(self, item: T) -> None:
        outcome = Future[tuple[R, bool]]()
        index = self._taken + len(self._begun)
        modes = (contextvars.copy_context(), native.TaskSettings(), native.Scope.current())

        def run() -> None:
            variables, settings, scope = modes
            call: tuple[Any, ...] = (self._native.run, index, self._call, item)
            try:
                outcome.set_result(variables.run(scope.run, settings.run, *call))
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name=f"gradwire item {index}", daemon=True)
        thread.start()
        self._begun.append((outcome, thread))

    def _call(self, item: T) -> R:
        if self._is_sequential:
            native.before_change("a buffer on the driver")
        return self._function(item)

    def _wait(self) -> None:
        for outcome, thread in self._begun:
            if thread is not threading.current_thread():
                outcome.exception()

"""Runs calls on several owners at once."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from gradwire.rpc._future import Future
from gradwire.rpc._rref import DEFAULT_TIMEOUT, RRef

# A reference whose owner is the callee, a function, and its arguments.
CallSpec = tuple[RRef[Any], Callable[..., Any], tuple[Any, ...]]


def call_all(calls: Sequence[CallSpec]) -> list[Any]:
    """Runs the calls at once, this worker's on this thread, and returns their results.

    Waits for all before it raises, so that no owner is still at work when the caller goes on.
    """
    results: list[Any] = [None] * len(calls)
    futures: dict[int, Future[Any]] = {}
    try:
        for i, (rref, function, args) in enumerate(calls):
            if not rref._handle.is_owner():
                futures[i] = rref._call_async(rref, function, args, None, DEFAULT_TIMEOUT)
        for i, (_, function, args) in enumerate(calls):
            if i not in futures:
                results[i] = function(*args)
    finally:
        for future in futures.values():
            future._completion.wait()
            with contextlib.suppress(Exception):  # one error is raised, and none logged as unread
                future.value()
    for i, future in futures.items():
        results[i] = future.value()
    return results

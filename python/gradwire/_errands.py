"""Calls that manage modules and optimizers on their owners."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

from gradwire._future import Future
from gradwire._rref import DEFAULT_TIMEOUT, RRef

T = TypeVar("T")

# A reference that stands for its owner, a function, and its arguments. The function may be a
# reference with the name of a method of its value, or the name under which it is defined there.
Errand = tuple[RRef[Any], Callable[..., Any] | tuple[RRef[Any], str] | str, tuple[Any, ...]]


def run_errands(errands: Sequence[Errand]) -> list[Any]:
    """Runs them all at once, this worker's on this thread, and returns their results.

    Waits for all before it raises, so that no owner is still at work when the caller goes on.
    """
    results: list[Any] = [None] * len(errands)
    futures: dict[int, Future[Any]] = {}
    try:
        for i, (rref, function, args) in enumerate(errands):
            if isinstance(function, str) or not rref._handle.is_owner():
                futures[i] = rref._call_async(rref, function, args, None, DEFAULT_TIMEOUT)
        for i, (_, function, args) in enumerate(errands):
            if i in futures:
                continue
            if isinstance(function, tuple):
                results[i] = getattr(function[0]._handle.local_value(), function[1])(*args)
            elif callable(function):
                results[i] = function(*args)
    finally:
        for future in futures.values():
            future._completion.wait()
            with contextlib.suppress(Exception):  # one error is raised, and none logged as unread
                future.value()
    for i, future in futures.items():
        results[i] = future.value()
    return results


def on_cpu(value: T, copy: bool = False) -> T:
    """With every tensor in it detached and on the CPU, where it needs no device map to travel."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=copy)

    return cast(T, tree_map_only(torch.Tensor, moved, value))

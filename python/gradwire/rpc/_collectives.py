"""Barriers, and a gather that is built from them."""

import math
import numbers
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from gradwire._exceptions import CallTimeout, WorkerLost
from gradwire._extension import native
from gradwire._worker import WorkerInfo, worker
from gradwire.rpc._calls import To, rpc_async
from gradwire.rpc._rref import DEFAULT_TIMEOUT

T = TypeVar("T")

_Group = tuple[str, ...]
# A group, and the topic of the barriers of one of its gathers.
_Key = tuple[_Group, int]

# The values that this worker has of each gather that it is in, by member.
_gathers: dict[_Key, dict[str, Any]] = {}


def barrier(workers: Iterable[To] | None = None, timeout: float = 0) -> None:
    """Waits until each of `workers`, by default all, has called this with the same workers.

    Raises WorkerLost if one of them is lost, and CallTimeout after `timeout` seconds (0 for never).
    A barrier that one member gives up fails for those that wait in it or come later.
    """
    all_gather(None, workers, timeout)


def all_gather(value: T, workers: Iterable[To] | None, timeout: float) -> dict[str, T]:
    """A barrier that returns each member's value under its name. With C++ members, only Nones.

    With DEFAULT_TIMEOUT, members may take any time to arrive, and then have the worker's
    `rpc_timeout` to exchange their values.
    """
    _check_timeout(timeout)
    here, group = worker(), _group_of(workers)
    deadline = _Deadline(max(timeout, 0))
    topic = here.barrier(group, 0, deadline.left(), value is not None)
    if not topic:
        return dict.fromkeys(group, value)
    if timeout == DEFAULT_TIMEOUT:
        deadline = _Deadline(here.get_timeout())
    name, key = here.identity()[0], (group, topic)
    values = _gathers[key] = {name: value}
    try:
        here.barrier(*key, deadline.left(), False)  # after which all have listed their values
        if name == group[0]:
            _exchange(key, deadline)
        here.barrier(*key, deadline.left(), False)
    finally:
        del _gathers[key]
    return {member: values[member] for member in group}


class _Deadline:
    """One time limit for several waits. 0 seconds means none."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """As the timeout of something that must end by then."""
        return self._seconds and max(self._end - time.monotonic(), 0.001)


def _check_timeout(timeout: float) -> None:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"the timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout) or (timeout < 0 and timeout != DEFAULT_TIMEOUT):
        raise ValueError(f"the timeout must be 0 or more seconds, not {timeout}")


def _group_of(workers: Iterable[To] | None) -> _Group:
    if isinstance(workers, (str, int, WorkerInfo)):
        raise TypeError(f"expected a list of workers, not {workers!r}")
    members = worker().members() if workers is None else map(worker().find, workers)
    group = tuple(sorted({name for name, _ in members}))
    if (here := worker().identity()[0]) not in group:
        raise ValueError(f"worker '{here}' is not one of the workers that it waits for, {group}")
    return group


def _exchange(key: _Key, deadline: _Deadline) -> None:
    """Collects the values and hands them out, while the other members wait in the next barrier."""
    leader, *others = key[0]
    values = _gathers[key]
    failed_worker = leader
    try:
        for known in ({}, values):
            calls = [rpc_async(name, _swap, (key, known), None, deadline.left()) for name in others]
            for name, call in zip(others, calls, strict=True):
                failed_worker = name
                values.update(call.wait())
            failed_worker = leader
    except (CallTimeout, WorkerLost) as error:
        kinds = native.FailureKind
        kind = kinds.TIMEOUT if isinstance(error, CallTimeout) else kinds.LOST
        worker().abandon_barrier(*key, kind, str(error), error.worker)
        raise
    except BaseException as error:
        reason = f"worker '{failed_worker}' gave up a gather: {type(error).__name__}: {error}"
        worker().abandon_barrier(*key, native.FailureKind.REMOTE, reason, failed_worker)
        if failed_worker != leader and isinstance(error, Exception):
            raise RuntimeError(reason) from error
        raise


def _swap(key: _Key, known: dict[str, Any]) -> dict[str, Any]:
    """Takes all the values, or given none, returns this member's.

    It has none if it has given up, which the others hear from the barrier.
    """
    values = _gathers.get(key, {})
    values.update(known)
    return {} if known else values

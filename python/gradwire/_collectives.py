"""Barriers, and a gather that is built from two of them."""

import collections
import itertools
import math
import numbers
import threading
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from gradwire import _worker
from gradwire._calls import To, rpc_async
from gradwire._exceptions import CallTimeout, WorkerLost
from gradwire._extension import native
from gradwire._rref import DEFAULT_TIMEOUT
from gradwire._worker import WorkerInfo, worker

T = TypeVar("T")

_Group = tuple[str, ...]
# A group, and the number of one of its gathers. That is also the topic of the gather's barriers.
_Key = tuple[_Group, int]

_lock = threading.Lock()  # guards `_numbers`
_numbers: dict[tuple[native.Worker, _Group], "itertools.count[int]"] = collections.defaultdict(
    lambda: itertools.count(1)
)
# The values that this worker has of each gather that it is in, by member.
_gathers: dict[_Key, dict[str, Any]] = {}

_worker.after_shutdown.append(_numbers.clear)


def barrier(workers: Iterable[To] | None = None, timeout: float = 0) -> None:
    """Waits until each of `workers`, by default all, has called this with the same workers.

    Raises WorkerLost if one of them is lost, and CallTimeout after `timeout` seconds (0 for never).
    A barrier that one member gives up fails for those that wait in it or come later.
    """
    _check_timeout(timeout)
    worker().barrier(_group_of(workers), 0, max(timeout, 0))


def all_gather(value: T, workers: Iterable[To] | None, timeout: float) -> dict[str, T]:
    """A barrier of Python workers that returns each member's value under its name.

    With DEFAULT_TIMEOUT, members may take any time to arrive, and then have the worker's
    `rpc_timeout` to exchange their values.
    """
    _check_timeout(timeout)
    here, group = worker(), _group_of(workers)
    name = here.identity()[0]
    with _lock:
        key = group, next(_numbers[here, group])
    values = _gathers[key] = {name: value}
    try:
        deadline = _Deadline(max(timeout, 0))
        here.barrier(*key, deadline.left())
        if timeout == DEFAULT_TIMEOUT:
            deadline = _Deadline(here.get_timeout())
        if name == group[0]:
            _exchange(key, deadline)
        here.barrier(*key, deadline.left())
    finally:
        del _gathers[key]
    return {member: values[member] for member in group}


class _Deadline:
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
    try:
        for call in [rpc_async(name, _values, (key,), None, deadline.left()) for name in others]:
            values.update(call.wait())
        arguments = (key, values)
        for call in [rpc_async(name, _add, arguments, None, deadline.left()) for name in others]:
            call.wait()
    except (CallTimeout, WorkerLost) as error:
        kinds = native.FailureKind
        kind = kinds.TIMEOUT if isinstance(error, CallTimeout) else kinds.LOST
        worker().abandon_barrier(*key, kind, str(error), error.worker)
        raise
    except BaseException as error:
        reason = f"worker '{leader}' gave up a gather: {type(error).__name__}: {error}"
        worker().abandon_barrier(*key, native.FailureKind.REMOTE, reason, leader)
        raise


def _values(key: _Key) -> dict[str, Any]:
    """Empty if this member has given up, which the others hear from the barrier."""
    return _gathers.get(key, {})


def _add(key: _Key, values: dict[str, Any]) -> None:
    _values(key).update(values)

"""Barriers and gathers, built from calls so that they keep timeouts and notice a lost worker.

In a round, each member calls the leader with its value and is answered with all of them. The leader
calls each member and is answered when that member leaves the round. So both sides always have a
call under way to whoever they wait for, and the leader is the last to leave.
"""

import math
import numbers
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from gradwire import _rounds
from gradwire._calls import To, async_execution, rpc_async, rpc_sync
from gradwire._exceptions import CallTimeout
from gradwire._future import Future
from gradwire._rounds import ASK_AGAIN, Failure, Group, Round
from gradwire._rref import DEFAULT_TIMEOUT
from gradwire._worker import WorkerInfo, worker

T = TypeVar("T")


def barrier(workers: Iterable[To] | None = None, timeout: float = 0) -> None:
    """Waits until each of `workers`, by default all, has called this with the same workers.

    Raises WorkerLost if one of them is lost, and CallTimeout after `timeout` seconds (0 for never).
    A barrier that one member gives up fails for those that wait in it or come later.
    """
    all_gather(None, workers, timeout)


def all_gather(value: T, workers: Iterable[To] | None, timeout: float) -> dict[str, T]:
    """A barrier that returns each member's value under its name.

    With DEFAULT_TIMEOUT, members may take any time to arrive, and then have the worker's
    `rpc_timeout` to exchange their values.
    """
    _check_timeout(timeout)
    rounds = _rounds.current()
    here = rounds.worker.identity()[0]
    meeting, exchange = rounds.enter(_group_of(workers, here), 2)
    failure = None
    try:
        deadline = _Deadline(0 if timeout == DEFAULT_TIMEOUT else timeout)
        has_value = _run(meeting, here, value is not None, deadline)
        if not any(has_value.values()):
            return dict.fromkeys(has_value, value)
        meeting.settle(None)
        if timeout == DEFAULT_TIMEOUT:
            deadline = _Deadline(rounds.worker.get_timeout())
        return _run(exchange, here, value, deadline)
    except BaseException as error:
        failure = Failure.of(error, here)
        raise
    finally:
        rounds.leave(meeting, failure)
        rounds.leave(exchange, failure)


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def timeout(self) -> float:
        """For a call that must end by then."""
        return self._seconds and max(self._end - time.monotonic(), 0.001)

    def check(self, awaited: str) -> None:
        if self._seconds and time.monotonic() >= self._end:
            raise self.missed(awaited)

    def missed(self, awaited: str) -> CallTimeout:
        return CallTimeout(
            f"RPC ran for more than its timeout of {self._seconds:g} s: a barrier or gather was "
            f"waiting for worker '{awaited}'",
            awaited,
        )


def _check_timeout(timeout: float) -> None:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"the timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout) or (timeout < 0 and timeout != DEFAULT_TIMEOUT):
        raise ValueError(f"the timeout must be 0 or more seconds, not {timeout}")


def _group_of(workers: Iterable[To] | None, here: str) -> Group:
    if isinstance(workers, (str, int, WorkerInfo)):
        raise TypeError(f"expected a list of workers, not {workers!r}")
    members = worker().members() if workers is None else map(worker().find, workers)
    group = tuple(sorted({name for name, _ in members}))
    if here not in group:
        raise ValueError(f"worker '{here}' is not one of the workers that it waits for, {group}")
    return group


def _run(round_: Round, here: str, value: object, deadline: _Deadline) -> dict[str, Any]:
    outcome = (_lead if here == round_.group[0] else _follow)(round_, here, value, deadline)
    if isinstance(outcome, dict):
        return outcome
    raise (outcome if isinstance(outcome, Failure) else _out_of_step(round_.group[0])).error()


def _follow(round_: Round, here: str, value: object, deadline: _Deadline) -> object:
    leader = round_.group[0]
    arguments = (round_.group, round_.number, here, value)
    while True:
        try:
            outcome = rpc_sync(leader, _join_barrier, arguments, timeout=deadline.timeout())
        except CallTimeout:
            raise deadline.missed(_ask_who_is_absent(round_)) from None
        if outcome != ASK_AGAIN:
            return outcome
        deadline.check(leader)


def _ask_who_is_absent(round_: Round) -> str:
    leader = round_.group[0]
    try:
        return str(rpc_sync(leader, _absent_from, (round_.group, round_.number), timeout=1))
    except CallTimeout:
        return leader


def _absent_from(group: Group, number: int) -> str:
    round_ = _rounds.current().visit(group, number)
    if round_.outcome.done() and isinstance(failure := round_.outcome.value(), Failure):
        return failure.worker
    return round_.first_absent() or group[0]


def _lead(round_: Round, here: str, value: object, deadline: _Deadline) -> object:
    departures = {name: Future.on(worker()) for name in round_.group[1:]}
    for name, departure in departures.items():
        _watch(round_, name, departure, deadline)
    round_.contribute(here, value)
    outcome = round_.outcome.wait()
    # Were the leader to go on, it might exit before its answers have left.
    for name, departure in departures.items():
        if round_.has_heard_from(name):
            departure.wait()
    return outcome


def _watch(round_: Round, name: str, departure: Future[None], deadline: _Deadline) -> None:
    """Completes `departure` when that member is out of the round, and fails an unfinished round."""

    def answered(call: Future[Any]) -> None:
        try:
            answer = call.value()
            if answer == ASK_AGAIN and (not round_.outcome.done() or round_.has_heard_from(name)):
                deadline.check(name)
                _watch(round_, name, departure, deadline)
                return
        except CallTimeout:
            answer = Failure.of(deadline.missed(round_.first_absent() or name), name)
        except Exception as error:
            answer = Failure.of(error, name)
        round_.settle(answer if isinstance(answer, Failure) else _out_of_step(name))
        departure.set_result(None)

    call = rpc_async(name, _await_barrier, (round_.group, round_.number), None, deadline.timeout())
    call.add_done_callback(answered)


def _out_of_step(name: str) -> Failure:
    error = RuntimeError("it has been through more barriers of this group than another member")
    return Failure.of(error, name)


@async_execution
def _join_barrier(group: Group, number: int, name: str, value: object) -> Future[Any]:
    round_ = _rounds.current().visit(group, number)
    round_.contribute(name, value)
    return round_.outcome


@async_execution
def _await_barrier(group: Group, number: int) -> Future[Any]:
    return _rounds.current().visit(group, number).outcome

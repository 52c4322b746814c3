"""What a worker remembers of the collectives that it, or another member, has entered.

Each group of workers numbers its rounds, and the n-th round that one member enters meets the n-th
of the others. Another member may visit a round before this worker enters it. Such a visitor is told
to ask again when this worker enters, or after a second. So a visitor that died or gave up is not
counted, leaves nothing behind, and holds up no shutdown.
"""

import dataclasses
import threading
from typing import Any

from gradwire import _worker
from gradwire._exceptions import CallTimeout, WorkerError, WorkerLost
from gradwire._extension import native
from gradwire._future import Future

Group = tuple[str, ...]
_Key = tuple[Group, int]

ASK_AGAIN = "ask again"
_PATIENCE = 1.0


@dataclasses.dataclass(frozen=True)
class Failure:
    """An error as plain data, so that keeping it keeps no frame alive."""

    kind: type[WorkerError]
    message: str
    worker: str

    @staticmethod
    def of(error: BaseException, here: str) -> "Failure":
        if isinstance(error, (CallTimeout, WorkerLost)):
            kind = CallTimeout if isinstance(error, CallTimeout) else WorkerLost
            return Failure(kind, str(error), error.worker)
        reason = f"worker '{here}' gave up a barrier or gather: {type(error).__name__}: {error}"
        return Failure(WorkerError, reason, here)

    def error(self) -> WorkerError:
        return self.kind(self.message, self.worker)


class Round:
    def __init__(self, worker: native.Worker, group: Group, number: int) -> None:
        self.group = group
        self.number = number
        # The values by name, a Failure, ASK_AGAIN, or None from a member that has its result.
        self.outcome = Future.on(worker)
        self._lock = threading.Lock()  # guards the rest
        self._values: dict[str, Any] = {}
        self._settled = False

    def contribute(self, name: str, value: object) -> None:
        with self._lock:
            self._values[name] = value
            complete = len(self._values) == len(self.group)
        if complete:
            self.settle({member: self._values[member] for member in self.group})

    def has_heard_from(self, name: str) -> bool:
        with self._lock:
            return name in self._values

    def first_absent(self) -> str | None:
        return next((name for name in self.group if not self.has_heard_from(name)), None)

    def settle(self, outcome: object) -> None:
        """The first outcome counts."""
        with self._lock:
            first, self._settled = not self._settled, True
        if first:
            self.outcome.set_result(outcome)


class Rounds:
    def __init__(self, worker: native.Worker) -> None:
        self.worker = worker
        self._lock = threading.Lock()  # guards the rest
        self._open: dict[_Key, Round] = {}
        self._early: dict[_Key, tuple[Round, threading.Timer]] = {}
        self._entered: dict[Group, int] = {}
        self._last_failure: dict[Group, Failure] = {}

    def enter(self, group: Group, count: int) -> list[Round]:
        """The group's next rounds. The caller must `leave` each."""
        with self._lock:
            first = self._entered.get(group, 0)
            self._entered[group] = first + count
            rounds = {(group, n): Round(self.worker, group, n) for n in range(first, first + count)}
            self._open.update(rounds)
        for key in rounds:
            self._dismiss(key)
        return list(rounds.values())

    def leave(self, round_: Round, failure: Failure | None) -> None:
        with self._lock:
            del self._open[round_.group, round_.number]
            if failure is not None:
                self._last_failure[round_.group] = failure
        round_.settle(failure)

    def visit(self, group: Group, number: int) -> Round:
        """The round if this worker is in it, and otherwise a stand-in that gives the answer."""
        key = group, number
        with self._lock:
            if key in self._open:
                return self._open[key]
            if number >= self._entered.get(group, 0):
                if key not in self._early:
                    timer = threading.Timer(_PATIENCE, self._dismiss, (key,))
                    timer.daemon = True
                    timer.start()
                    self._early[key] = Round(self.worker, group, number), timer
                return self._early[key][0]
            failure = self._last_failure.get(group)
        over = Round(self.worker, group, number)
        over.settle(failure)
        return over

    def dismiss_visitors(self) -> None:
        with self._lock:
            keys = list(self._early)
        for key in keys:
            self._dismiss(key)

    def _dismiss(self, key: _Key) -> None:
        with self._lock:
            if key not in self._early:
                return
            round_, timer = self._early.pop(key)
        timer.cancel()
        round_.settle(ASK_AGAIN)


# Keyed by the worker, because a forked child that joins a job inherits its parent's entry.
_by_worker: dict[native.Worker, Rounds] = {}


def current() -> Rounds:
    here = _worker.worker()
    return _by_worker.setdefault(here, Rounds(here))


_worker.before_shutdown.append(lambda: current().dismiss_visitors())
_worker.after_shutdown.append(_by_worker.clear)

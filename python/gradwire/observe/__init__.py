"""Seeing inside a running job."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Literal

from gradwire._worker import worker


@dataclasses.dataclass(frozen=True)
class CallStatus:
    """A call that has no answer yet, or one worker's part of a backward pass."""

    caller: str
    callee: str
    function: str
    state: Literal["held back", "sent", "queued", "running"]
    seconds: float
    timed_out: bool


@dataclasses.dataclass(frozen=True)
class LinkStatus:
    """What has gone between a worker and `peer` since they joined."""

    peer: str
    kind: str
    bytes_sent: int
    bytes_received: int
    messages_sent: int
    messages_received: int


@dataclasses.dataclass(frozen=True)
class WorkerStatus:
    """A worker that is not alive has a `reason`, and nothing in the fields after that."""

    name: str
    rank: int
    state: Literal["alive", "silent", "lost"]
    reason: str
    calls: int
    contexts: int
    values: int
    references: int
    links: tuple[LinkStatus, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Status:
    """The workers by rank, and their calls, the oldest first. It prints as tables."""

    workers: tuple[WorkerStatus, ...]
    calls: tuple[CallStatus, ...]
    _tables: str

    def __repr__(self) -> str:
        return self._tables


def status(timeout: float = 5.0) -> Status:
    """Asks every worker what it is doing. They answer while their functions are stuck.

    One that gives no answer within `timeout` seconds (0 for never) is listed as silent.
    """
    workers, calls, tables = worker().status(timeout)
    for fields in workers:
        fields["links"] = tuple(LinkStatus(**link) for link in fields["links"])
    return Status(
        tuple(WorkerStatus(**fields) for fields in workers),
        tuple(CallStatus(**fields) for fields in calls),
        tables,
    )


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], timeout: float = 5.0) -> Iterator[None]:
    """Records what all workers do during the block, and writes it to `path` for Perfetto.

    Raises OSError, before the block, if `path` cannot be written. At each end of the block it waits
    at most `timeout` seconds (0 for ever) for a worker that is silent.
    """
    tracing = worker().trace(os.fsencode(path), timeout)
    try:
        yield
    except BaseException:
        try:
            tracing.finish()
        except OSError as error:  # the block's own error matters more
            logging.getLogger("gradwire").warning("%s", error)
        raise
    tracing.finish()

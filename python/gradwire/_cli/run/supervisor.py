"""Runs a command so that an interruption leaves none of its processes behind."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Mapping, Sequence, Set

from gradwire._cli.run.processes import descendants, send
from gradwire._cli.run.signal_probe import GroupSignalProbe

ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
RELAYED = {signal.SIGUSR1, signal.SIGUSR2}
# Seconds that an interrupted command has to end, and then what it leaves behind.
_GRACE = 30.0
_GRACE_OF_ORPHANS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the command's exit status, as a shell would give it."""
    # Orphans become children of this process, where it can still find them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    heeded = {each for each in ENDING | RELAYED if signal.getsignal(each) != signal.SIG_IGN}
    awaited = {*heeded, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = _Child(os.posix_spawn(command[0], list(command), environment, setsigmask=mask))

    try:
        # Made first, it would see signals to the group that the command has missed.
        with contextlib.closing(GroupSignalProbe()) as probe:
            deadline = _relay_until_end(child, probe, awaited)
    except BaseException:
        _kill_all(child)
        raise
    if deadline is not None:
        _await_orphans(child, min(deadline, time.monotonic() + _GRACE_OF_ORPHANS), awaited)
    status = -signal.SIGKILL if child.status is None else child.status
    if deadline is not None or status < 0:  # it may have had no chance to end its own children
        _kill_all(child)
    return status if status >= 0 else 128 - status


class _Child:
    """The command's process, and its exit status once it has ended."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.status: int | None = None

    def reap(self) -> bool:
        """Collects the processes that have ended, and returns whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True


def _relay_until_end(child: _Child, probe: GroupSignalProbe, awaited: Set[int]) -> float | None:
    """Returns the deadline that an interruption has set, which a second Ctrl-C brings forward."""
    deadline = None
    while child.status is None and (number := _next_signal(awaited, deadline)) is not None:
        if number != signal.SIGCHLD:
            _relay(child, number, reached_group=probe.saw(number))
        if number in ENDING and deadline is None:
            deadline = time.monotonic() + _GRACE
        elif number == signal.SIGINT:
            deadline = time.monotonic()
        child.reap()
    return deadline


def _await_orphans(child: _Child, deadline: float, awaited: Set[int]) -> None:
    while child.reap() and _next_signal(awaited, deadline) not in (None, signal.SIGINT):
        pass


def _next_signal(awaited: Set[int], deadline: float | None) -> int | None:
    """None once the deadline has passed."""
    if deadline is None:
        return signal.sigwaitinfo(awaited).si_signo
    received = signal.sigtimedwait(awaited, max(deadline - time.monotonic(), 0))
    return received.si_signo if received and time.monotonic() < deadline else None


def _relay(child: _Child, number: int, reached_group: bool) -> None:
    """Passes a signal on to those that it has not reached by itself."""
    if not _is_in_group(child.pid) or (number != signal.SIGINT and not reached_group):
        send(child.pid, number)
    if number == signal.SIGINT and not reached_group:
        for pid in filter(_is_in_group, descendants()):  # as the terminal does
            send(pid, number)


def _is_in_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except ProcessLookupError:
        return False


def _kill_all(child: _Child) -> None:
    while child.reap():
        killed = [pid for pid in descendants() if send(pid, signal.SIGKILL)]
        if not killed:
            return
        signal.sigtimedwait({signal.SIGCHLD}, 0.1)

"""Runs a command so that an interruption leaves none of its processes behind."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_RELAYED = {signal.SIGUSR1, signal.SIGUSR2}
# Seconds that an interrupted command has to end, and then what it leaves behind.
_GRACE = 30.0
_GRACE_OF_ORPHANS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the command's exit status, as a shell would give it."""
    # Orphans become children of this process, where it can still find them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    heeded = {each for each in _ENDING | _RELAYED if signal.getsignal(each) != signal.SIG_IGN}
    awaited = {*heeded, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = _Child(os.posix_spawn(command[0], list(command), environment, setsigmask=mask))

    while child.status is None:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo in _ENDING:
            _interrupt(child, received, awaited)
        elif received.si_signo in _RELAYED:
            os.kill(child.pid, received.si_signo)
        child.reap()
    if child.status < 0:  # it had no chance to end its own children
        _kill_all(child)
    return child.status if child.status >= 0 else 128 - child.status


class _Child:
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


def _interrupt(child: _Child, received: signal.struct_siginfo, awaited: Iterable[int]) -> None:
    """Gives the processes time to end, which a second Ctrl-C cuts short, and kills the rest."""
    _relay(child, received)
    deadline = time.monotonic() + _GRACE
    while child.reap():
        if child.status is not None:
            deadline = min(deadline, time.monotonic() + _GRACE_OF_ORPHANS)
        following = signal.sigtimedwait(awaited, max(deadline - time.monotonic(), 0))
        if following is None or following.si_signo == signal.SIGINT:
            break
    _kill_all(child)


def _relay(child: _Child, received: signal.struct_siginfo) -> None:
    # torchrun gives each rank a process group, and signals all of it.
    from_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and received.si_pid == os.getppid()
    if from_torchrun and os.getpgrp() == os.getpid():
        return
    if received.si_signo != signal.SIGINT:
        os.kill(child.pid, received.si_signo)
    elif received.si_pid != 0:  # do as the terminal does, which signals the whole process group
        for pid in _descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getpgid(pid) == os.getpgrp():
                    os.kill(pid, received.si_signo)


def _kill_all(child: _Child) -> None:
    while child.reap():
        killed = False
        for pid in _descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
                killed = True
        if not killed:
            return
        signal.sigtimedwait({signal.SIGCHLD}, 0.1)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            fields = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append(int(entry))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found

"""Finds and signals the processes below this one."""

import contextlib
import os
from pathlib import Path


def send(pid: int, number: int) -> bool:
    """Returns whether the process got the signal."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def descendants() -> list[int]:
    by_parent = _by_parent()
    found = by_parent.pop(os.getpid(), [])
    for pid in found:
        found.extend(by_parent.pop(pid, []))
    return found


def _by_parent() -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = {}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            fields = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
            by_parent.setdefault(int(fields[1]), []).append(int(entry))
    return by_parent

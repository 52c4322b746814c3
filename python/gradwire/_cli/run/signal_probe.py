"""Tells a signal to this process from one to its whole process group.

A signal does not say which it was. So another process of the group, whose id nobody else knows,
blocks the same signals and is asked whether it has this one pending.
"""

import signal
import subprocess
import sys

# `timeout` signals the command and then its group, and means that as one. So a signal to the group
# that follows within this many seconds counts as the same.
_SAME_SIGNAL = 0.2

_PROGRAM = """
import os, signal, sys
while asked := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(asked, float(sys.argv[1])) else b"n")
"""


class GroupSignalProbe:
    """A child process that detects signals to the group. Make it with those signals blocked."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, str(_SAME_SIGNAL)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def saw(self, number: int) -> bool:
        """Call it once for each signal that this process takes."""
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(bytes([number]))
        except BrokenPipeError:  # someone has killed it
            return False
        seen = self._process.stdout.read(1) == b"y"
        if seen:
            signal.sigtimedwait({number}, 0)  # the group's copy, if it came second
        return seen

    def close(self) -> None:
        with self._process:
            self._process.kill()

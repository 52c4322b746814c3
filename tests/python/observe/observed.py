"""Odd names and stuck or dead workers, for traces, the status and the log to tell of."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

from gradwire import rpc
from jobs import LIMIT, joiner, run_processes

# Quotes, a terminal's escape, a line break, markup, a format, and letters beyond ASCII.
ODD_NAME = 'a"b\\c\x1b[31m\n</script>%s{}é😀'
ODD_NAME_SHOWN = 'a"b\\c\\x1b[31m\\x0a</script>%s{}é😀'


def named(name, function):
    def renamed(*args):
        return function(*args)

    renamed.__qualname__ = name
    return renamed


def stuck(entered, latch):
    entered.open()
    latch.wait()


@contextlib.contextmanager
def stopped(worker):
    pid = rpc.rpc_sync(worker, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    while any(") T " not in (thread / "stat").read_text() for thread in threads.iterdir()):
        os.sched_yield()
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def hold_the_gil_until_read(entered, pipe):
    """Writes to `entered` and reads from `pipe` through C, so that no other thread runs Python."""
    libc = ctypes.PyDLL(None)
    byte = ctypes.create_string_buffer(1)
    libc.write(entered, byte, 1)
    libc.read(pipe, byte, 1)


def run_with_losses(driver, workers, killed):
    """Like `run_job`, for a driver that kills the ranks in `killed`. There are no pings."""
    join = joiner(workers, failure_timeout=0)

    def body(rank):
        join(rank)
        if rank == 0:
            driver()
        rpc.shutdown(timeout=LIMIT)

    run_processes(workers, body, killed)

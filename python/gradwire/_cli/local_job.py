"""Runs a function in several processes that all end together."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Callable


def launch(worker: Callable[[int], None], world_size: int) -> None:
    """Calls `worker(rank)` in a forked process per rank, and waits for them all.

    If one fails, or on Ctrl-C, kills the rest and exits. Call it before computing anything with
    torch, whose thread pools do not survive a fork.
    """
    fork = multiprocessing.get_context("fork")
    running = {}
    try:
        for rank in range(world_size):
            process = fork.Process(target=_run, args=(worker, rank), name=f"rank {rank}")
            process.start()
            running[process.sentinel] = process
        while running:
            ended = multiprocessing.connection.wait(running)
            for process in [running.pop(key) for key in list(running) if key in ended]:
                process.join()
                if process.exitcode != 0:
                    sys.exit(f"error: {process.name} ended with exit code {process.exitcode}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for process in running.values():
            process.kill()
        for process in running.values():
            process.join()


def _run(worker: Callable[[int], None], rank: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    worker(rank)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

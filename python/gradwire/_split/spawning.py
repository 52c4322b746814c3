"""Starts workers on this machine."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Sequence
from types import TracebackType

import torch

from gradwire import _worker
from gradwire._split.arguments import positive
from gradwire.rpc._membership import free_loopback_url, join, refuse_second_job, shutdown
from gradwire.rpc._options import Options

# The workers have imported torch by the time that anybody joins.
_JOIN_TIMEOUT = 60.0
# How long a worker may take to exit, after which it is killed.
_EXIT_TIMEOUT = 10.0
# Finds modules where the driver does. The settings come by the pipe, since they hold the key.
_PROGRAM = (
    "import json, sys; settings = json.loads(sys.stdin.readline());"
    "sys.path[:] = settings.pop('path');"
    "from gradwire._split.spawned_worker import serve; serve(**settings)"
)

_processes = weakref.WeakSet["subprocess.Popen[bytes]"]()


class spawn:
    """Starts `count` workers on this machine, and joins this process to them as "driver".

    `with spawn(3) as workers:` gives their names. They listen on loopback only, with a key of
    their own, and end with the block or with this process. Each has `threads` compute threads, by
    default an equal part of this process's. They take this machine's GPUs in turn, if it has any,
    unless `devices` names one for each.
    """

    __module__ = "gradwire"

    def __init__(
        self, count: int, *, threads: int | None = None, devices: Sequence[str] | None = None
    ) -> None:
        self._count = positive("the number of workers", count)
        default = max(1, torch.get_num_threads() // self._count)
        self._threads = default if threads is None else positive("threads", threads)
        if devices is not None and (isinstance(devices, str) or len(devices) != self._count):
            raise ValueError(f"devices must be a list with one for each worker, not {devices!r}")
        self._devices = [None] * self._count if devices is None else list(map(str, devices))
        self._workers: dict[str, subprocess.Popen[bytes]] = {}
        self._driver_pid = os.getpid()

    def __enter__(self) -> list[str]:
        refuse_second_job()
        self._driver_pid = os.getpid()
        job = {
            "url": f"{free_loopback_url()}?private=1",
            "key": secrets.token_hex(32),
            "size": self._count + 1,
        }
        try:
            self._start_workers(job)
            options = Options(init_method=str(job["url"]), join_timeout=_JOIN_TIMEOUT)
            join("driver", 0, self._count + 1, options, str(job["key"]))
        except BaseException:
            self._end_workers(timeout=0)
            raise
        return list(self._workers)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._driver_pid:
            return
        timeout = 0.0
        try:
            if kind is None and _worker.current is not None:
                _worker.current.synchronize_tensors()
                shutdown()
                timeout = _EXIT_TIMEOUT
        finally:
            _worker.forget(_worker.current)
            self._end_workers(timeout)

    def _start_workers(self, job: dict[str, object]) -> None:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self._threads))
        with contextlib.ExitStack() as stack:
            readiness = {}
            for index in range(self._count):
                name = f"worker{index}"
                reader, writer = os.pipe()
                readiness[name] = stack.enter_context(open(reader, "rb"))
                with open(writer, "wb"):
                    # In a session of its own, Ctrl-C at the terminal reaches only the driver.
                    process = self._workers[name] = subprocess.Popen(
                        [sys.executable, "-c", _PROGRAM],
                        stdin=subprocess.PIPE,
                        bufsize=0,
                        pass_fds=[writer],
                        env=os.environ | threads,
                        start_new_session=True,
                    )
                _processes.add(process)
                own = {
                    "name": name,
                    "rank": index + 1,
                    "ready": writer,
                    "device": self._devices[index],
                    "path": list(map(str, sys.path)),
                }
                assert process.stdin is not None
                with contextlib.suppress(BrokenPipeError):  # reported below
                    process.stdin.write(json.dumps(job | own).encode() + b"\n")
            for name, ready in readiness.items():
                if not ready.read(1):
                    raise RuntimeError(
                        f"{name} could not start, and ended with the status "
                        f"{self._workers[name].wait()}. Its error is on the standard error stream"
                    )

    def _end_workers(self, timeout: float) -> None:
        try:
            for process in self._workers.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
        finally:
            for process in self._workers.values():
                process.kill()
            while self._workers:
                with self._workers.popitem()[1]:  # closes its pipe, and waits
                    pass


def _close_pipes_in_child() -> None:
    """A worker exits when its pipe closes, which a forked process must not delay."""
    for process in _processes:
        if process.stdin is not None:
            process.stdin.close()


os.register_at_fork(after_in_child=_close_pipes_in_child)

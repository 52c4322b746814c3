"""Runs a test as a job of two Python workers, w0 and w1, and the C++ worker of peer.cpp."""

import contextlib
import os
import subprocess
from pathlib import Path

from folders import BUILD
from gradwire import rpc
from jobs import LIMIT, assert_nothing_left, driver_of, eventually, free_url, run_processes

PEER = BUILD / "tests" / "cpp" / "mixed_peer"


@contextlib.contextmanager
def running(command, ends_with=0, **environment):
    """The program must end by itself, after the block."""
    assert Path(command[0]).exists(), f"{command[0]} is missing; `make build` builds it"
    environment = {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(command, env={**os.environ, **environment}) as process:
        try:
            yield
            assert process.wait(LIMIT) == ends_with
        finally:
            process.kill()


def cpp(function, *arguments):
    return rpc.rpc_sync("cpp", function, arguments)


def held_by_cpp():
    return {name: n for name, n in cpp("counts").items() if n and name != "calls"}


def run_mixed_job(driver, names=("w0", "w1", "cpp"), ends_with=0, killed=(), **options):
    """Runs `driver()` on w0, then checks that no worker that is left holds anything."""
    init_method = free_url()

    def body(index):
        name = f"w{index}"
        settings = rpc.Options(init_method=init_method, **options)
        rpc.init_rpc(name, None, names.index(name), len(names), settings)
        if index == 0:
            driver()
            assert_nothing_left([f"w{each}" for each in range(2) if each not in killed])
            if ends_with == 0:
                eventually(lambda: not held_by_cpp(), lambda: f"left over: {held_by_cpp()}")
        rpc.shutdown()

    with running([PEER, init_method], ends_with, RANK=names.index("cpp"), WORLD_SIZE=len(names)):
        run_processes(2, body, killed)


def mixed_job(**options):
    return driver_of(run_mixed_job, **options)

"""Runs a test as a job of real processes, forked from pytest, on loopback."""

import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback

import torch

from gradwire import _worker, rpc
from gradwire.rpc._membership import free_loopback_url

# Only a hang takes this long.
LIMIT = 120

MIB = 1 << 20


def free_url():
    return free_loopback_url()


def free_port():
    return int(free_url().rpartition(":")[2])


def eventually(condition, describe=None):
    """Waits for something that gradwire does in the background and does not announce."""
    deadline = time.monotonic() + LIMIT / 4
    while not condition():
        assert time.monotonic() < deadline, describe() if describe else "it never happened"
        time.sleep(0.002)


def held():
    """What this worker still holds, apart from calls."""
    gc.collect()
    return {name: n for name, n in _worker.worker().counts().items() if n and name != "calls"}


def assert_nothing_left(names):
    def leftovers():
        return {name: left for name in names if (left := rpc.rpc_sync(name, held))}

    eventually(lambda: not leftovers(), lambda: f"left over: {leftovers()}")


def _child(body, rank, report):
    faulthandler.register(signal.SIGUSR1, file=sys.__stderr__)
    torch.set_num_threads(1)
    gc.freeze()  # makes `held` quick
    try:
        body(rank)
    except BaseException:
        report.send(traceback.format_exc())
    else:
        report.send(None)


def run_processes(count, body, killed=(), limit=LIMIT):
    """Runs `body(rank)` in each process. The ranks in `killed` must die, and the others pass."""
    context = multiprocessing.get_context("fork")
    running = {}
    try:
        for rank in range(count):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_child, args=(body, rank, writer))
            process.start()
            writer.close()
            running[reader] = rank, process
        deadline = time.monotonic() + limit
        while running:
            ready = multiprocessing.connection.wait(list(running), deadline - time.monotonic())
            if not ready:
                for _, process in running.values():
                    os.kill(process.pid, signal.SIGUSR1)  # prints its stacks
                    process.join(0.2)
                raise AssertionError(f"ranks {[rank for rank, _ in running.values()]} hang")
            for reader in ready:
                rank, process = running[reader]
                try:
                    error = reader.recv()
                except EOFError:
                    error = None
                assert error is None, f"rank {rank} failed:\n{error}"
                process.join(limit)
                expected = -signal.SIGKILL if rank in killed else 0
                assert process.exitcode == expected, f"rank {rank} ended with {process.exitcode}"
                del running[reader]
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def joiner(workers, **options):
    """Gives `join(rank)`, by which forked processes become w0, w1... of one new job.

    With None for `workers` the group is dynamic. `join` also takes options for its worker alone.
    """
    init_method = free_url()

    def join(rank, **own):
        settings = rpc.Options(init_method=init_method, **options, **own)
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=workers, rpc_backend_options=settings)

    return join


def run_job(driver, workers=2, limit=LIMIT, **options):
    """Runs `driver()` on w0 while w1, w2... serve, then checks that no worker holds anything."""
    join = joiner(workers, **options)

    def body(rank):
        join(rank)
        if rank == 0:
            driver()
            assert_nothing_left([f"w{each}" for each in range(workers)])
        rpc.shutdown()

    run_processes(workers, body, limit=limit)


def driver_of(run, **options):
    """Makes a test the driver of `run`. A parameter `transport` also sets that option."""

    def decorate(test):
        @functools.wraps(test)
        def drive(**parameters):
            transport = {key: parameters[key] for key in parameters.keys() & {"transport"}}
            run(lambda: test(**parameters), **options, **transport)

        return drive

    return decorate


def job(workers=2, **options):
    """Makes a test the driver of `run_job`."""
    return driver_of(run_job, workers=workers, **options)

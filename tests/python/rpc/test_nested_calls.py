"""Bursts of calls that wait for other calls take a bounded number of threads."""

import os
import threading
import time

import pytest
import torch

import procfs
from gradwire import rpc
from gradwire.rpc.functions import async_execution
from jobs import MIB, job
from procfs import leave_address_space

BOUND = 1024
BURST = 2 * BOUND
arrivals = []
arrivals_lock = threading.Lock()
burst_is_made = threading.Event()


def bounce(hops):
    """Goes back and forth between w1 and w0, and counts the threads where it ends."""
    if hops == 0:
        return len(procfs.threads(os.getpid()))
    return rpc.rpc_sync(1 - rpc.get_worker_info().id, bounce, (hops - 1,))


def bounce_after_the_burst():
    burst_is_made.wait()
    return bounce(1)


def bounce_with(_ballast):
    return rpc.rpc_sync("w0", bounce_after_the_burst)


def bounce_in_callback(hops):
    return rpc.rpc_async("w0", int).then(lambda _: bounce(hops)).wait()


@async_execution
def gather(count):
    future = torch.futures.Future()
    with arrivals_lock:
        arrivals.append(future)
        complete = len(arrivals) == count
    for each in arrivals if complete else ():
        each.set_result(count)
    return future


def gather_at_w0(count):
    return rpc.rpc_sync("w0", gather, (count,))


def sleep_until(end):
    time.sleep(max(end - time.monotonic(), 0))


def wait_for_w0(end):
    rpc.rpc_sync("w0", sleep_until, (end,))


def error_of(future):
    try:
        future.wait()
    except RuntimeError as error:
        return str(error)
    return None


@pytest.mark.parametrize("function", [bounce, bounce_in_callback])
@job()
def test_a_burst_of_nested_calls_completes_within_the_bound(function):
    futures = [rpc.rpc_async("w1", function, (2,), timeout=0) for _ in range(BURST)]
    assert max(future.wait() for future in futures) < BOUND


@job()
def test_inner_calls_are_not_held_back_behind_a_burst_that_fills_the_flow_control_window():
    ballast = bytes(MIB // 32)
    futures = [rpc.rpc_async("w1", bounce_with, (ballast,), timeout=0) for _ in range(BURST)]
    burst_is_made.set()
    assert max(future.wait() for future in futures) < BOUND


@job()
def test_calls_that_wait_for_each_other_get_more_than_the_usual_quota():
    count = BOUND // 3
    futures = [rpc.rpc_async("w1", gather_at_w0, (count,), timeout=0) for _ in range(count)]
    assert [future.wait() for future in futures] == [count] * count


@job()
def test_calls_wait_for_slow_nested_ones_when_the_system_refuses_threads():
    rpc.rpc_sync("w1", bounce, (2,))
    rpc.rpc_sync("w1", leave_address_space, (500 * MIB,))
    end = time.monotonic() + 3
    futures = [rpc.rpc_async("w1", wait_for_w0, (end,)) for _ in range(200)]
    assert [error_of(future) for future in futures] == [None] * len(futures)


@job(rpc_timeout=15)
def test_calls_complete_or_name_the_cause_when_the_system_refuses_threads():
    rpc.rpc_sync("w1", bounce, (2,))
    rpc.rpc_sync("w1", leave_address_space, (500 * MIB,))
    with pytest.raises(RuntimeError, match=r"out of threads.*the system refuses"):
        rpc.rpc_sync("w1", bounce, (BOUND,), timeout=0)
    futures = [rpc.rpc_async("w1", bounce, (2,), timeout=0) for _ in range(200)]
    errors = [error_of(future) for future in futures]
    assert all("out of threads" in error for error in errors if error)
    assert rpc.rpc_sync("w1", bounce, (2,)) < BOUND

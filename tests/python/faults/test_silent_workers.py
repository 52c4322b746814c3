"""A silent worker is lost after the failure timeout. One that is only slow recovers."""

import ctypes
import time

import pytest
import torch

from callees import echo
from gradwire import CallTimeout, WorkerLost, autograd, rpc
from worker_process import WorkerState, await_nothing_held, block_in_backward, release, shut_down

FAILURE_TIMEOUT = 2


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.parametrize("linked", [True, False])
def test_a_stopped_worker_is_lost_for_good(cluster, transport, linked):
    w0, w1 = cluster.job(2, transport=transport, failure_timeout=FAILURE_TIMEOUT)
    if linked:
        w1.run(lambda: setattr(WorkerState, "value", rpc.rpc_sync("w0", rpc.RRef, (1,))))
    w1.stop()
    with pytest.raises(WorkerLost, match="'w1'.*silent for the failure timeout of 2000 ms"):
        w0.call("w1", echo, 1)
    await_nothing_held(w0)
    w1.resume()
    with pytest.raises(WorkerLost, match="'w0'"):
        w1.call("w0", echo, 1)
    shut_down(w0)
    shut_down(w1)


def test_shutdown_ends_although_rank_0_is_silent(cluster):
    w0, w1, w2 = cluster.job(3, failure_timeout=FAILURE_TIMEOUT)
    w0.stop()
    shut_down(w1, w2)
    with pytest.raises(RuntimeError, match="not been initialized"):
        w1.call("w2", echo, 1)


def test_a_worker_that_was_given_up_cannot_shut_down_the_others(cluster):
    w0, w1, w2 = cluster.job(3, failure_timeout=FAILURE_TIMEOUT)
    w2.begin(rpc.shutdown)
    w1.stop()
    with pytest.raises(WorkerLost):
        w0.call("w1", echo, 1)
    w1.resume()
    with pytest.raises(CallTimeout):
        w1.run(rpc.shutdown, timeout=1)
    assert w0.call("w2", echo, 1) == 1
    shut_down(w0)
    w2.finish()


def test_a_briefly_stopped_worker_causes_timeouts_and_then_recovers(cluster, transport):
    w0, w1 = cluster.job(2, transport=transport)
    w0.call("w1", echo, 1)
    w1.stop()
    with pytest.raises(CallTimeout, match="'w1'"):
        w0.run(lambda: rpc.rpc_sync("w1", torch.sum, (torch.ones(1 << 22),), timeout=0.2))
    w1.resume()
    assert w0.call("w1", echo, 2) == 2
    shut_down(w0, w1)


def test_holding_the_gil_past_the_failure_timeout_is_not_silence(cluster, transport):
    w0, w1 = cluster.job(2, transport=transport, failure_timeout=FAILURE_TIMEOUT)
    with pytest.raises(CallTimeout):
        w0.run(rpc.rpc_sync, "w1", hold_the_gil, (FAILURE_TIMEOUT + 1,), timeout=0.2)
    assert w0.call("w1", echo, 2) == 2
    shut_down(w0, w1)


def test_a_job_that_is_suspended_as_a_whole_goes_on(cluster):
    workers = cluster.job(2, failure_timeout=FAILURE_TIMEOUT)
    workers[0].call("w1", echo, 1)
    for each in workers:
        each.stop()
    time.sleep(FAILURE_TIMEOUT + 0.5)  # the fault itself
    for each in workers:
        each.resume()
    assert workers[0].call("w1", echo, 2) == 2
    shut_down(*workers)


@pytest.mark.parametrize("plain", [False, True])
def test_rpc_timeout_bounds_a_backward_pass(cluster, plain):
    def train():
        with autograd.context() as context:
            leaf = torch.ones(2, requires_grad=True)
            loss = rpc.rpc_sync("w1", block_in_backward, (leaf,), timeout=0).sum()
            loss.backward() if plain else autograd.backward(context, [loss])

    w0, w1 = cluster.job(2, rpc_timeout=0.3)
    with pytest.raises(CallTimeout, match="'w1'"):
        w0.run(train)
    w1.run(release)
    await_nothing_held(w0, w1)
    shut_down(w0, w1)

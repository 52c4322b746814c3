"""What a job is doing now."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from observed import (
    ODD_NAME,
    ODD_NAME_SHOWN,
    hold_the_gil_until_read,
    named,
    run_with_losses,
    stopped,
    stuck,
)

import gradwire
from callees import die
from gradwire import autograd, rpc
from jobs import LIMIT, MIB, eventually, job, run_job
from latches import Latch


def status():
    return gradwire.status(timeout=LIMIT)


def rows(found):
    return [(call.caller, call.callee, call.function, call.state) for call in found.calls]


def relay(entered, latch):
    rpc.rpc_sync("w2", stuck, (entered, latch))


def stuck_in_backward(tensor, entered, latch):
    result = tensor * 2
    result.register_hook(lambda _: stuck(entered, latch))
    return result


@job(workers=3, num_worker_threads=1)
def test_it_shows_who_waits_on_whom_while_every_slot_is_stuck():
    entered, latch = Latch(), Latch()
    futures = [rpc.rpc_async("w1", relay, (entered, latch))]
    entered.wait()
    futures += [rpc.rpc_async("w2", len, (torch.empty(16 * MIB),)) for _ in range(3)]
    expected = [
        ("w0", "w1", f"{__name__}:relay", "running"),
        ("w1", "w2", "observed:stuck", "running"),
        ("w0", "w2", "builtins:len", "queued"),
        ("w0", "w2", "builtins:len", "queued"),
        ("w0", "w2", "builtins:len", "held back"),
    ]
    # Workers answer at different moments, so calls of nearly the same age come in any order.
    eventually(lambda: sorted(rows(status())) == sorted(expected), status)
    before, after = status(), status()
    assert [worker.calls for worker in after.workers] == [4, 1, 0]
    assert after.calls[0].seconds > before.calls[0].seconds > before.calls[-1].seconds > 0
    lines = [line.split() for line in str(after).splitlines()]
    assert ["w1", "w2", "running", "observed:stuck"] in [line[:2] + line[-2:] for line in lines]
    latch.open()
    torch.futures.wait_all(futures)
    assert "No calls are in flight." in repr(status())


def test_a_worker_whose_gil_is_held_answers():
    entered, release = os.pipe(), os.pipe()

    def driver():
        future = rpc.rpc_async("w1", hold_the_gil_until_read, (entered[1], release[0]))
        os.read(entered[0], 1)
        assert rows(status()) == [("w0", "w1", "observed:hold_the_gil_until_read", "running")]
        os.write(release[1], b".")
        future.wait()

    try:
        run_job(driver)
    finally:
        for descriptor in (*entered, *release):
            os.close(descriptor)


@pytest.mark.parametrize(("transport", "kind"), [("auto", "shm"), ("tcp", "tls")])
@job(failure_timeout=0)  # no pings
def test_it_counts_contexts_references_and_bytes(transport, kind):
    with autograd.context():
        kept = [rpc.remote("w1", torch.clone, (torch.ones(MIB),)) for _ in range(3)]
        for reference in kept:
            reference._get_future().wait()
        kept[0].to_here()
        here, there = status().workers
    assert (here.name, here.rank, here.state) == ("w0", 0, "alive")
    assert (here.contexts, here.values, here.references) == (1, 0, 3)
    assert (there.contexts, there.values) == (1, 3)
    (out,), (back,) = here.links, there.links
    assert (out.peer, out.kind, back.peer, back.kind) == ("w1", kind, "w0", kind)
    assert out.bytes_sent // MIB == back.bytes_received // MIB == 12
    assert out.bytes_received // MIB == back.bytes_sent // MIB == 4
    assert out.messages_received == back.messages_sent == 4


@job()
def test_a_call_that_timed_out_stays_listed_while_it_runs():
    entered, latch = Latch(), Latch()
    rpc.rpc_sync("w1", int)  # opens the link, so that the call leaves at once
    with pytest.raises(gradwire.CallTimeout):
        rpc.rpc_sync("w1", named(ODD_NAME, stuck), (entered, latch), timeout=0.01)
    entered.wait()
    found = rpc.rpc_sync("w1", status)  # the result can be sent, and a function can ask
    (call,) = (call for call in found.calls if call.timed_out)
    assert (call.function, call.state) == (ODD_NAME, "running")
    assert f"running, timed out  {ODD_NAME_SHOWN}\n" in str(found)
    latch.open()


@job()
def test_a_stuck_backward_pass_is_listed():
    entered, latch = Latch(), Latch()
    with autograd.context() as context, ThreadPoolExecutor(1) as thread:
        x = torch.ones(1, requires_grad=True)
        loss = rpc.rpc_sync("w1", stuck_in_backward, (x, entered, latch))
        backward = thread.submit(autograd.backward, context, [loss])
        entered.wait()
        assert sorted(rows(status())) == [
            ("w0", worker, "backward pass", "running") for worker in ("w0", "w1")
        ]
        latch.open()
        backward.result()


@job(num_worker_threads=1)
def test_many_calls_are_counted_and_only_the_oldest_listed():
    entered, latch = Latch(), Latch()
    futures = [rpc.rpc_async("w1", stuck, (entered, latch))]
    futures += [rpc.rpc_async("w1", abs, (1,)) for _ in range(1100)]
    entered.wait()
    found = status()
    assert (found.workers[0].calls, len(found.calls)) == (1101, 1000)
    assert found.calls[0].state == "running"
    assert "\nand 960 more\n" in str(found)
    latch.open()
    torch.futures.wait_all(futures)


@job()
def test_a_silent_worker_is_listed_and_its_late_answer_harms_nothing():
    with stopped("w1"):
        future = rpc.rpc_async("w1", abs, (1,))
        found = gradwire.status(timeout=0.05)
    assert [worker.state for worker in found.workers] == ["alive", "silent"]
    assert rows(found) == [("w0", "w1", "builtins:abs", "sent")]
    assert "silent  it gave no answer within 50 ms" in str(found)
    future.wait()
    assert status().workers[1].state == "alive"


def test_a_dead_worker_is_listed_with_the_function_that_it_left_running():
    def driver():
        entered, latch = Latch(), Latch()
        relayed = rpc.rpc_async("w1", relay, (entered, latch))
        entered.wait()
        for wait in (rpc.rpc_async("w1", die).wait, relayed.wait):
            with pytest.raises(gradwire.WorkerLost):
                wait()
        found = gradwire.status(timeout=0)
        assert [worker.state for worker in found.workers] == ["alive", "lost", "alive"]
        assert found.workers[1].reason
        assert [link.kind for link in found.workers[0].links] == ["closed", "shm"]
        assert rows(found) == [("w1", "w2", "observed:stuck", "running")]
        latch.open()

    run_with_losses(driver, workers=3, killed=[1])

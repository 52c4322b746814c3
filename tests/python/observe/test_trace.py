"""One trace of all workers."""

import ctypes
import errno
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from observed import (
    ODD_NAME,
    ODD_NAME_SHOWN,
    named,
    run_with_losses,
    stopped,
    stuck,
)
from traces import Trace

import gradwire
from callees import die
from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import LIMIT, MIB, eventually, job, joiner, run_processes
from latches import Latch
from logged import Logged


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.json"


def trace(path):
    return gradwire.trace(path, timeout=LIMIT)


def inner(tensor):
    return tensor * 2


def outer(tensor):
    return rpc.rpc_sync("w2", inner, (tensor,))


def scaled(weight, tensor):
    return weight.local_value() * tensor


@rpc.functions.async_execution
def later(latch):
    return rpc.rpc_async("w0", latch.wait)


def full_name(function):
    return f"{function.__module__}:{function.__name__}"


def messages_from(peer):
    (link,) = (link for link in gradwire._worker.worker().links() if link["peer"] == peer)
    return link["messages_received"]


@job(workers=3)
def test_nested_calls_appear_on_one_clock_with_arrows_both_ways(path, transport):
    rpc.rpc_sync("w1", abs, (1,))
    with trace(path):
        rpc.rpc_sync("w1", outer, (torch.ones(MIB),))
    seen = Trace(path)
    assert seen.workers == ["w0", "w1", "w2"]
    assert "builtins:abs" not in seen.names("w1")

    call = seen.one("w0", f"call {full_name(outer)}")
    ran_outer, ran_inner = seen.one("w1", full_name(outer)), seen.one("w2", full_name(inner))
    assert call.details == {"callee": "w1"}
    assert ran_inner.details == {"caller": "w1"}
    answer = seen.one("w1", f"send result of {full_name(outer)}")
    assert call.begin < ran_outer.begin < ran_inner.begin < answer.begin < call.end
    assert seen.one("w1", "queued").end == ran_outer.begin
    assert ran_outer.contains(seen.one("w1", f"wait for {full_name(inner)}"))
    assert {(a.worker, a.name, b.worker, b.name) for a, b in seen.arrows} == {
        arrow
        for caller, callee, name in [("w0", "w1", full_name(outer)), ("w1", "w2", full_name(inner))]
        for arrow in [
            (caller, f"send {name}", callee, name),
            (callee, f"send result of {name}", caller, f"receive result of {name}"),
        ]
    }
    transfer = seen.one("w2", "transfer from w1")
    assert 4 * MIB < transfer.details["bytes"] < 4 * MIB + 1000
    assert transfer.begin == seen.one("w1", f"send {full_name(inner)}").begin


def set_clock_ahead(seconds):
    """Moves this process, which must have one thread, to a time namespace. False if it may not."""
    libc, new_time = ctypes.CDLL(None), 0x80
    if libc.unshare(new_time) != 0:
        return False
    Path("/proc/self/timens_offsets").write_text(f"monotonic {seconds} 0")
    with open("/proc/self/ns/time_for_children") as namespace:
        return libc.setns(namespace.fileno(), new_time) == 0


def test_workers_with_other_clocks_are_put_on_one(path):
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if set_clock_ahead(1) else 1)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] != 0:
        pytest.skip("this user cannot make a time namespace")
    join = joiner(3)

    def body(rank):
        assert rank == 0 or set_clock_ahead(100_000)
        join(rank)
        if rank == 0:
            assert rpc.rpc_sync("w1", time.monotonic) > time.monotonic() + 90_000
            with trace(path):
                rpc.rpc_sync("w1", outer, (1,))
        rpc.shutdown()

    run_processes(3, body)
    seen = Trace(path)
    (mark,) = (name for name in seen.names("w1") if name.startswith("clock matched to within"))
    error = int(mark.split()[-2]) * 1000
    call, ran = seen.one("w0", f"call {full_name(outer)}"), seen.one("w1", full_name(outer))
    assert call.begin - 2 * error < ran.begin < call.end + 2 * error
    assert {a.worker + b.worker for a, b in seen.arrows if "inner" in a.name} == {"w1w2", "w2w1"}


@pytest.mark.usefixtures("optimizers_imported")
@pytest.mark.parametrize("plain", [False, True])
@job()
def test_a_training_step_shows_backward_gradients_and_the_optimizer(path, plain):
    weight = rpc.remote("w1", torch.ones, (3,), {"requires_grad": True})
    optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.1)
    with trace(path), autograd.context() as context:
        optimizer.zero_grad()
        loss = rpc.rpc_sync("w1", scaled, (weight, torch.ones(3, requires_grad=True))).sum()
        if plain:
            loss.backward()
            optimizer.step()
        else:
            autograd.backward(context, [loss])
            optimizer.step(context)
    seen = Trace(path)
    root, part = seen.one("w0", "backward"), seen.one("w1", "backward")
    assert part.details == root.details == {"root": "w0"}
    assert root.contains(part)
    assert seen.all("w1", "optimizer")[0].end < root.begin
    assert root.end < seen.one("w1", "optimizer step").begin
    arrows = [(a.worker, a.name, b.worker, b.name) for a, b in seen.arrows]
    assert ("w0", "send start of backward", "w1", "backward") in arrows
    assert ("w0", "send gradient", "w1", "receive gradient") in arrows
    assert ("w1", "send gradient", "w0", "receive gradient") in arrows


@job(num_worker_threads=1)
def test_calls_show_as_queued_held_back_and_deferred(path):
    latch, second = Latch(), Latch()
    with trace(path):
        futures = [rpc.rpc_async("w1", latch.wait)]
        futures += [rpc.rpc_async("w1", len, (torch.empty(16 * MIB),)) for _ in range(3)]
        latch.open()
        torch.futures.wait_all(futures)
        deferred = rpc.rpc_async("w1", later, (second,))
        rpc.rpc_sync("w1", abs, (1,))  # it needs the one slot, so `later` has returned
        second.open()
        deferred.wait()
    seen = Trace(path)
    assert seen.one("w0", "held back").details == {"callee": "w1", "function": "builtins:len"}
    assert len(seen.all("w1", "queued")) == 6
    assert seen.one("w1", f"deferred {full_name(later)}").begin == (
        seen.one("w1", full_name(later)).end
    )


@job()
def test_a_block_that_raises_still_leaves_its_trace_with_what_failed_or_is_stuck(path):
    entered, latch = Latch(), Latch()
    with pytest.raises(ValueError, match="invalid literal"), trace(path):
        future = rpc.rpc_async("w1", stuck, (entered, latch))
        entered.wait()
        rpc.rpc_sync("w1", int, ("x",))
    latch.open()
    future.wait()
    seen = Trace(path)
    assert "On worker 'w1'" in seen.one("w0", "call builtins:int").details["error"]
    assert "unfinished" not in seen.one("w1", "builtins:int").details
    assert seen.one("w0", f"call {full_name(stuck)}").details["unfinished"]
    running = seen.one("w1", full_name(stuck))
    assert running.details["unfinished"]
    assert running.contains(seen.one("w1", "send error of builtins:int"))


def test_a_trace_keeps_what_a_worker_did_before_it_died(path):
    def driver():
        logged = Logged()
        with trace(path):
            rpc.rpc_sync("w1", abs, (1,))
            polled = messages_from("w1")
            eventually(lambda: messages_from("w1") >= polled + 3)
            with pytest.raises(gradwire.WorkerLost):
                rpc.rpc_sync("w1", die)
            rpc.rpc_sync("w2", abs, (1,))
        seen = Trace(path)
        assert seen.one("w1", "builtins:abs").end < seen.one("w2", "builtins:abs").begin
        assert any(name.startswith("lost: ") for name in seen.names("w1"))
        assert "Lost worker 'w1'" in seen.one("w0", "call callees:die").details["error"]
        (message,) = logged.messages
        assert "ends early for worker 'w1', which was lost" in message

        with trace(path):  # and one that begins with a dead worker
            rpc.rpc_sync("w2", abs, (1,))
        assert Trace(path).all("w2", "builtins:abs")

    run_with_losses(driver, workers=3, killed=[1])


@job()
def test_a_silent_worker_holds_a_trace_up_only_for_its_timeout(path):
    with stopped("w1"), gradwire.trace(path, timeout=0.05):
        rpc.rpc_sync("w0", abs, (1,))
    seen = Trace(path)
    assert seen.all("w0", "builtins:abs")
    assert seen.names("w1") == {"silent: it gave no answer in time"}


def trace_a_call(path):
    with trace(path):
        rpc.rpc_sync("w0", max, (1, 2))


@job()
def test_overlapping_traces_each_get_their_own_time(tmp_path):
    first, second = trace(tmp_path / "first"), trace(tmp_path / "second")
    first.__enter__()
    rpc.rpc_sync("w1", abs, (1,))
    second.__enter__()
    rpc.rpc_sync("w1", trace_a_call, (tmp_path / "third",))
    first.__exit__(None, None, None)
    rpc.rpc_sync("w1", min, (1, 2))
    second.__exit__(None, None, None)

    def builtins_in(name):
        slices = Trace(tmp_path / name).slices
        return {each.name[9:] for each in slices if each.name.startswith("builtins:")}

    assert builtins_in("first") == {"abs", "max"}
    assert builtins_in("second") == {"max", "min"}
    assert builtins_in("third") == {"max"}


@job()
def test_a_path_that_cannot_be_written_raises_and_hides_no_other_error(tmp_path):
    for path, error in [(tmp_path / "no/a", FileNotFoundError), (tmp_path, IsADirectoryError)]:
        with pytest.raises(error, match=f"cannot write the trace to '{path}'"), trace(path):
            pytest.fail("the block ran")
    with pytest.raises(OSError, match="No space left") as raised, trace("/dev/full"):
        pass
    assert raised.value.errno == errno.ENOSPC
    logged = Logged()
    with pytest.raises(KeyError), trace("/dev/full"):
        raise KeyError
    assert "No space left" in logged.messages[0]
    with pytest.raises(ValueError, match="timeout"), gradwire.trace(tmp_path / "a", -1):
        pass
    assert not list(tmp_path.iterdir())


@job()
def test_an_old_file_stays_until_the_trace_replaces_it_where_it_was(tmp_path):
    os.chdir(tmp_path)
    (tmp_path / "job.json").write_text("old" * 10_000)
    with trace("job.json"):
        os.chdir("/")
        assert (tmp_path / "job.json").read_text() == "old" * 10_000
    assert Trace(tmp_path / "job.json").workers == ["w0", "w1"]


@job()
def test_any_name_stays_text(path):
    with trace(path):
        rpc.rpc_sync("w1", named(ODD_NAME, abs), (1,))
        rpc.rpc_sync("w1", named("x" + "é" * 1000, abs), (1,))
    assert {ODD_NAME_SHOWN, "x" + "é" * 255 + "\\xc3"} <= Trace(path).names("w1")


@job()
def test_a_forked_child_that_leaves_the_block_does_not_end_the_trace(path):
    with trace(path):
        if (child := os.fork()) != 0:
            assert os.waitpid(child, 0)[1] == 0
            assert path.read_text() == ""
            rpc.rpc_sync("w1", abs, (1,))
    if child == 0:
        os._exit(0)
    assert Trace(path).all("w1", "builtins:abs")


@pytest.mark.parametrize("tracer", [0, 1])
def test_a_trace_may_hold_the_shutdown(path, tracer):
    join = joiner(2)
    tracing = Latch()

    def body(rank):
        join(rank)
        if rank == tracer:
            with trace(path):
                tracing.open()
                rpc.shutdown()
        else:
            tracing.wait()
            rpc.rpc_sync(tracer, abs, (1,))
            rpc.shutdown()

    run_processes(2, body)
    seen = Trace(path)
    assert len(seen.arrows) == 2
    assert not [each for each in seen.slices if each.category == "worker"]


def test_a_worker_that_joins_and_leaves_during_a_trace_is_in_it(path):
    join = joiner(None)
    tracing, left = Latch(), Latch()

    def body(rank):
        if rank == 1:
            tracing.wait()
        join(rank)
        if rank == 0:
            with trace(path):
                tracing.open()
                left.wait()
        else:
            rpc.rpc_sync("w0", abs, (1,))
        rpc.shutdown()
        left.open()

    run_processes(2, body)
    assert Trace(path).one("w1", "call builtins:abs").details == {"callee": "w0"}


def test_tracing_needs_a_worker(path):
    with pytest.raises(RuntimeError, match="Call init_rpc first"), trace(path):
        sys.exit("the block ran")
    assert not path.exists()

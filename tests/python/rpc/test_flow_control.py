"""A caller that is faster than its callee."""

import asyncio

import pytest
import torch

import gradwire
from gradwire import rpc
from jobs import MIB, job
from latches import Latch

started = []


def note(label, ballast=None):
    started.append(label)


def labels():
    return started


def total(tensor):
    return tensor.sum().item()


def fill_the_window():
    """Blocks w1's one slot and sends it more than it will queue. Gives what unblocks it."""
    latch = Latch()
    futures = [rpc.rpc_async("w1", latch.wait)]
    futures += [rpc.rpc_async("w1", len, (torch.empty(16 * MIB // 4),)) for _ in range(9)]

    def drain():
        latch.open()
        torch.futures.wait_all(futures)

    return drain


@job(num_worker_threads=1, rpc_timeout=0)
def test_a_hundred_thousand_calls_can_be_in_flight():
    latch = Latch()
    rpc.rpc_async("w1", latch.wait)
    futures = [rpc.rpc_async("w1", abs, (-i,)) for i in range(100_000)]
    assert not futures[0].done()
    latch.open()
    assert [future.wait() for future in futures] == list(range(100_000))


@job(num_worker_threads=1)
def test_a_held_back_call_keeps_its_values_and_references(transport):
    drain = fill_the_window()
    tensor = torch.ones(MIB)
    plain = rpc.rpc_async("w1", total, (tensor,))
    with_reference = rpc.rpc_async("w1", lambda r, _: r.to_here(), (rpc.RRef("kept"), tensor))
    tensor.zero_()
    drain()
    assert (plain.wait(), with_reference.wait()) == (MIB, "kept")


@pytest.mark.parametrize("chained", [False, True])
@job(num_worker_threads=1)
def test_cancelling_a_held_back_call_drops_it(chained):
    drain = fill_the_window()
    future = rpc.rpc_async("w1", note, ("dropped", [torch.ones(MIB), rpc.RRef(1)]))
    after = rpc.rpc_async("w1", note, ("kept", torch.ones(MIB)))

    async def cancel():
        task = asyncio.ensure_future(future.then(lambda done: done.value()) if chained else future)
        await asyncio.sleep(0)  # lets the task begin to wait
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    with pytest.raises(RuntimeError, match="note' was cancelled before it was sent"):
        future.wait()
    drain()
    after.wait()
    assert rpc.rpc_sync("w1", labels) == ["kept"]


@job(num_worker_threads=1)
def test_a_held_back_call_that_times_out_never_runs():
    drain = fill_the_window()
    with pytest.raises(gradwire.CallTimeout):
        rpc.rpc_sync("w1", note, ("late", torch.ones(MIB)), timeout=0.05)
    after = rpc.rpc_async("w1", note, ("kept", torch.ones(MIB)))
    drain()
    after.wait()
    assert rpc.rpc_sync("w1", labels) == ["kept"]


@job(num_worker_threads=1)
def test_a_reference_can_be_used_while_its_creation_is_held_back():
    drain = fill_the_window()
    rref = rpc.remote("w1", torch.clone, (torch.ones(MIB),))
    overtaking = rref.rpc_async().sum()
    drain()
    assert overtaking.wait() == MIB

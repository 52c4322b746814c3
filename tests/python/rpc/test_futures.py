"""Futures: as torch's, in asyncio, and as the results of functions."""

import asyncio
import concurrent.futures
import gc
import logging
import logging.handlers
import queue
import sys
import threading
import weakref

import pytest
import torch

from gradwire import CallTimeout, autograd, rpc
from gradwire.rpc.functions import async_execution
from jobs import LIMIT, eventually, job
from latches import Latch

batch = []
arrived = asyncio.Queue()


class Tracked:
    pass


def fail(*ignored):
    raise KeyError("missing")


@async_execution
def relay(to, function, *args):
    return rpc.rpc_async(to, function, args)


@async_execution
def sum_of_batch(x, size):
    future = torch.futures.Future()
    batch.append((x, future))
    if len(batch) == size:
        for _, each in batch:
            each.set_result(sum(x for x, _ in batch))
    return future


async def relay_twice(to, function, x):
    return await rpc.rpc_async(to, function, (await rpc.rpc_async(to, function, (x,)),))


async def take():
    return await arrived.get()


async def give(x):
    await arrived.put(x)


@job()
def test_a_future_is_one_of_torch():
    latch = Latch()
    future = rpc.rpc_async("w1", latch.wait, ([1],))
    assert isinstance(future, torch.futures.Future)
    assert not future.done()
    latch.open()
    eventually(future.done)
    assert future.value() == [1]
    assert future.wait() is future.value()


@job()
def test_wait_all_and_collect_all_take_ours_among_those_of_torch():
    theirs = torch.futures.Future()
    futures = [rpc.rpc_async("w1", abs, (-1,)), theirs]
    futures.append(futures[0].then(lambda done: done.value() + 2))
    collected = torch.futures.collect_all(futures)
    theirs.set_result(2)
    assert [each.wait() for each in collected.wait()] == [1, 2, 3]
    assert torch.futures.wait_all(futures) == [1, 2, 3]


@job()
def test_wait_all_leaves_at_the_first_failure():
    latch = Latch()
    slow = rpc.rpc_async("w1", latch.wait)
    for failing in (rpc.rpc_async("w1", fail), rpc.rpc_async("w1", int).then(fail)):
        with pytest.raises(KeyError, match="missing"):
            torch.futures.wait_all([slow, failing])
    assert not slow.done()
    latch.open()


@job(num_worker_threads=1)
def test_the_wait_all_of_torch_keeps_the_slot_of_a_function():
    def ask_oneself():
        return torch.futures.wait_all([rpc.rpc_async("w1", int, timeout=0.05)])

    with pytest.raises(CallTimeout, match="builtins:int"):
        rpc.rpc_sync("w1", ask_oneself)


@pytest.mark.parametrize("pending", [False, True])
@job()
def test_a_callback_from_a_thread_without_a_context_runs_in_that_of_the_call(pending):
    def chain(future):
        return future.then(lambda _: None).then(lambda _: rpc.rpc_sync("w1", torch.sum, (x,)))

    x, latch = torch.ones(2, requires_grad=True), Latch()
    with autograd.context() as context, concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = rpc.rpc_async("w1", latch.wait if pending else int)
        if not pending:
            future.wait()
        last = pool.submit(chain, future).result()
        latch.open()
        autograd.backward(context, [last.wait()])
        assert autograd.get_gradients(context)[x].tolist() == [1, 1]


@job()
def test_many_threads_can_wait_for_one_future():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for i in range(200):
            future = rpc.rpc_async("w1", set, ([i],))
            results = list(pool.map(lambda each: each.wait(), [future] * 4))
            assert results[0] == {i}
            assert all(each is results[0] for each in results)


@pytest.mark.parametrize("last", [abs, fail])
@job()
def test_a_long_chain_of_callbacks_passes_on_the_outcome(last):
    latch = Latch()
    future = rpc.rpc_async("w1", latch.wait, (0,))
    for _ in range(3000):
        future = future.then(lambda done: done.value() + 1)
    future = future.then(lambda done: last(done.value()))
    for _ in range(20):
        future = future.then(lambda done: done.value())
    latch.open()
    if last is fail:
        with pytest.raises(KeyError, match="missing") as caught:
            future.wait()
        assert isinstance(caught.value, RuntimeError)
    else:
        assert future.wait() == 3000


@job(num_worker_threads=1)
def test_a_callback_can_make_calls_and_wait_for_other_callbacks():
    def step(done):
        inner = done.then(lambda same: same.value() + 1).wait()
        return rpc.rpc_sync("w0", abs, (inner,))

    latch = Latch()
    future = rpc.rpc_async("w1", latch.wait, (0,))
    for _ in range(50):
        future = future.then(step)
    latch.open()
    assert future.wait() == 50


@job()
def test_callbacks_that_block_hold_up_no_other_future():
    latch, together = Latch(), threading.Barrier(8, timeout=LIMIT)
    futures = [rpc.rpc_async("w1", latch.wait).then(lambda _: together.wait()) for _ in range(8)]
    latch.open()
    assert sorted(future.wait() for future in futures) == list(range(8))


@job()
def test_a_callback_that_fails_is_logged_and_the_others_run():
    latch, seen = Latch(), queue.Queue()
    logging.getLogger("gradwire").addHandler(logging.handlers.QueueHandler(seen))
    future = rpc.rpc_async("w1", latch.wait, (5,))
    future.add_done_callback(fail)
    future.add_done_callback(seen.put)
    latch.open()
    assert "KeyError: 'missing'" in seen.get(timeout=LIMIT).getMessage()
    assert seen.get(timeout=LIMIT) is future
    future.add_done_callback(seen.put)
    assert seen.get_nowait().value() == 5
    with pytest.raises(TypeError, match="3 is not callable"):
        future.then(3)


@job()
def test_a_future_can_be_completed_by_hand_ahead_of_its_call():
    latch = Latch()
    early, failed, awaited = (rpc.rpc_async("w1", latch.wait, timeout=0) for _ in range(3))
    early.set_result(1)
    assert early.wait() == 1
    failed.set_exception(KeyError("by hand"))
    with pytest.raises(KeyError, match="by hand"):
        failed.wait()

    def complete(waiter):
        eventually(lambda: sys._current_frames()[waiter].f_code is type(awaited).wait.__code__)
        awaited.set_result(3)

    threading.Thread(target=complete, args=(threading.get_ident(),)).start()
    assert awaited.wait() == 3
    latch.open()
    with pytest.raises(RuntimeError, match="once"):
        early.set_result(2)


@job()
def test_a_failed_future_keeps_no_frame_alive():
    def wait_in_vain(start):
        tracked = Tracked()
        future = start(tracked)
        for _ in range(2):
            try:
                future.wait()
            except KeyError:
                continue
            raise AssertionError
        return weakref.ref(tracked), weakref.ref(future)

    gc.disable()
    for start in (
        lambda tracked: rpc.rpc_async("w1", fail),
        lambda tracked: rpc.rpc_async("w1", int).then(lambda done: fail(tracked)),
        lambda tracked: rpc.rpc_async("w1", fail).then(lambda done: (tracked, done.value())),
    ):
        left = wait_in_vain(start)
        eventually(lambda left=left: all(each() is None for each in left))


@job()
def test_a_function_that_fails_frees_its_arguments_without_the_collector():
    async def fail_later(rref):
        fail(rref)

    rpc.rpc_sync("w1", gc.disable)
    for function in (fail, fail_later, async_execution(lambda rref: rpc.rpc_async("w1", fail))):
        tracked = Tracked()
        future = rpc.rpc_async("w1", function, (rpc.RRef(tracked),))
        tracked = weakref.ref(tracked)
        with pytest.raises(KeyError):
            future.wait()
        eventually(lambda tracked=tracked: tracked() is None, lambda f=function: f)


@job()
def test_futures_can_be_awaited_without_blocking_the_loop():
    latch = Latch()

    async def main():
        slow = asyncio.ensure_future(rpc.rpc_async("w1", latch.wait, ("slow",)))
        futures = [rpc.rpc_async("w1", abs, (-i,)) for i in range(100)]
        assert await asyncio.gather(*futures) == list(range(100))
        assert await futures[5].then(lambda done: done.value() * 2) == 10
        with pytest.raises(KeyError, match="missing"):
            await rpc.rpc_async("w1", fail)
        latch.open()
        return await slow

    assert asyncio.run(main()) == "slow"


@job()
def test_cancelling_ends_the_wait_and_a_call_that_was_sent_goes_on():
    latch = Latch()
    future = rpc.rpc_async("w1", latch.wait, ("done",))
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(future, 0.01))
    latch.open()
    assert future.wait() == "done"


@job(workers=3, num_worker_threads=1)
def test_a_coroutine_function_can_be_called():
    assert rpc.rpc_sync("w1", relay_twice, ("w2", torch.neg, torch.ones(1))) == 1
    assert rpc.remote("w1", relay_twice, ("w1", str, 1)).to_here() == "1"
    with pytest.raises(KeyError, match="missing"):
        rpc.rpc_sync("w1", relay_twice, ("w2", fail, 1))


@job(num_worker_threads=1)
def test_coroutine_functions_share_a_loop_and_hold_no_slot():
    takers = [rpc.rpc_async("w1", take) for _ in range(50)]
    for i in range(50):
        rpc.rpc_sync("w1", give, (i,))
    assert sorted(torch.futures.wait_all(takers)) == list(range(50))


@job()
def test_a_coroutine_that_exits_or_is_cancelled_fails_only_its_call():
    async def end_with(kind):
        raise kind

    for kind in (SystemExit, asyncio.CancelledError):
        with pytest.raises(RuntimeError, match=kind.__name__):
            rpc.rpc_sync("w1", end_with, (kind,))
    assert rpc.rpc_sync("w1", asyncio.sleep, (0, "alive")) == "alive"


@job(num_worker_threads=1)
def test_async_execution_holds_no_slot():
    futures = [rpc.rpc_async("w1", sum_of_batch, (i, 10)) for i in range(10)]
    assert torch.futures.wait_all(futures) == [45] * 10
    assert rpc.remote("w1", relay, ("w0", relay, "w1", abs, -2)).to_here() == 2


@job()
def test_async_execution_reports_what_goes_wrong():
    def failed():
        future = torch.futures.Future()
        future.set_exception(KeyError("missing"))
        return future

    for function, text in [
        (failed, "missing"),
        (lambda: rpc.rpc_async("w0", fail), "missing"),
        (lambda: rpc.rpc_async("w0", int).then(lambda _: threading.Lock()), "cannot pickle"),
        (lambda: 3, "must return a torch.futures.Future object, but .* returned int"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            rpc.rpc_sync("w1", async_execution(function))

"""Each test here fails, with a wrong value, if one particular wait is missing."""

import asyncio
import contextlib
import logging.handlers
import queue
import threading

import pytest
import torch

import devices
from callees import echo
from devices import FIRST, SECOND, assert_is, delay, job, late, on_hold, side_stream, simulated_only
from gradwire import CallTimeout, WorkerLost, autograd, rpc
from jobs import LIMIT, MIB, eventually, held
from latches import Latch

VALUES = torch.arange(1.0, 9.0)
kept = []


def on_host(*tensors):
    return [tensor.cpu() for tensor in tensors]


def make(values=VALUES):
    return late(values, SECOND)


def pattern(mebibytes):
    return torch.arange(mebibytes * MIB // 4, dtype=torch.int32)


@job()
def test_a_send_waits_for_the_streams_that_made_its_tensors():
    with side_stream(FIRST), side_stream(SECOND):
        first, second = rpc.rpc_sync("w1", on_host, (late(VALUES), late(-VALUES, SECOND)))
    assert_is(first, VALUES)
    assert_is(second, -VALUES)


@job()
def test_a_reply_waits_for_the_stream_of_its_function():
    assert_is(rpc.rpc_sync("w1", make), VALUES, FIRST)


@job()
def test_a_call_does_not_wait_for_the_device_and_sends_the_values_as_of_the_call():
    tensor, on_cpu = VALUES.to(FIRST), VALUES.clone()
    with on_hold():
        futures = []
        for _ in range(3):
            futures.append(rpc.rpc_async("w1", on_host, (tensor.mul_(2), on_cpu.mul_(2))))
        tensor.zero_()
        on_cpu.zero_()
        assert rpc.rpc_sync("w1", echo, (1,)) == 1
    for count, future in enumerate(futures, 1):
        for arrived in future.wait():
            assert_is(arrived, VALUES * 2**count)


@job()
def test_a_tensor_may_be_overwritten_while_its_call_waits_for_another():
    first, second = VALUES.to(FIRST), VALUES.to(SECOND)
    with on_hold(SECOND):
        future = rpc.rpc_async("w1", on_host, (first, second))
        assert first.zero_().sum().item() == 0
    assert_is(future.wait()[0], VALUES)


@job()
def test_a_reference_is_usable_while_its_arguments_wait_for_the_device():
    tensor = VALUES.to(FIRST)
    with on_hold():
        made = rpc.remote("w1", echo, (tensor.add_(1),))
        total = made.rpc_async().sum()
    assert total.wait().item() == (VALUES + 1).sum()


def keep(value):
    kept.append(value)


@simulated_only
@job(num_worker_threads=1)
def test_a_call_that_times_out_while_it_waits_for_the_device_is_never_sent():
    tensor = VALUES.to(FIRST)
    with on_hold():
        with pytest.raises(CallTimeout):
            rpc.rpc_sync("w1", keep, ((tensor, rpc.RRef(1)),), timeout=0.05)
        behind_it = rpc.rpc_async("w1", keep, (tensor + 1,))
    behind_it.wait()
    (only,) = rpc.rpc_sync("w1", take_kept)
    assert_is(only, VALUES + 1)


@simulated_only
@job()
def test_a_value_is_made_even_if_its_creation_times_out_while_it_waits_for_the_device():
    tensor = VALUES.to(FIRST)
    with on_hold():
        made = rpc.remote("w1", echo, (tensor,), timeout=0.05)
        elsewhere = rpc.rpc_async("w1", fetch_to_host, (made,))
        with pytest.raises(CallTimeout):
            made.to_here()
    assert_is(elsewhere.wait(), VALUES)


@job()
def test_a_context_that_is_left_while_its_call_waits_for_the_device_stays_released():
    tensor = VALUES.to(FIRST).requires_grad_()
    with on_hold():
        with autograd.context():
            future = rpc.rpc_async("w1", on_host, (tensor * 2,))
        assert rpc.rpc_sync("w1", echo, (1,)) == 1  # behind the release
    assert_is(future.wait()[0], VALUES * 2)


@job()
def test_a_message_too_large_to_set_aside_waits_for_its_stream():
    tensor = late(torch.ones(1, dtype=torch.uint8)).expand(257 * MIB).contiguous()
    smallest = rpc.rpc_async("w1", ends_of, (tensor,))
    tensor[-1:].zero_()
    assert smallest.wait() == (1, 1)


def ends_of(tensor):
    return tensor[0].item(), tensor[-1].item()


@simulated_only
@job()
def test_copies_wait_for_no_other_stream():
    with on_hold(), side_stream():
        assert_is(rpc.rpc_sync("w1", echo, (late(VALUES),)), VALUES)
        assert_is(rpc.rpc_async("w1", echo, (late(-VALUES),)).wait(), -VALUES)
    with side_stream():
        first = VALUES.to(FIRST)
        devices.hold()
        stuck = rpc.rpc_async("w1", echo, (first,))
    assert_is(rpc.rpc_sync("w1", echo, (late(-VALUES),)), -VALUES)
    assert not stuck.done()
    devices.release()
    assert_is(stuck.wait(), VALUES)


@job()
def test_each_piece_waits_for_its_copy_and_for_its_buffer(transport):
    values = pattern(5)
    assert torch.equal(rpc.rpc_sync("w1", on_host, (values.to(FIRST),))[0], values)


@job()
def test_many_large_calls_at_once_keep_their_bytes_apart(transport):
    values = pattern(3)
    futures = []
    for number in range(12):
        with side_stream():
            futures.append(rpc.rpc_async("w1", echo, (late(values + number),)))
    for number, future in enumerate(futures):
        assert torch.equal(future.wait().cpu(), values + number)


@simulated_only
@job()
def test_pinned_memory_is_small_and_reused():
    tensor = pattern(8).to(FIRST)
    for _ in range(3):
        rpc.rpc_sync("w1", echo, (tensor,))
    assert 0 < devices.fake_library().fake_pinned_bytes() <= 4 * MIB


@simulated_only
@job()
def test_a_fault_of_the_callers_kernel_fails_its_calls_with_device_tensors():
    tensor = rpc.rpc_sync("w1", echo, (VALUES.to(FIRST),))
    devices.fake_library().fake_hold(0)
    devices.fake_library().fake_fail(0)
    future = rpc.rpc_async("w1", echo, ((tensor, rpc.RRef(1)),))
    devices.release()
    with pytest.raises(RuntimeError, match="could not be sent.*illegal instruction"):
        future.wait()
    with pytest.raises(RuntimeError, match="illegal instruction"):
        rpc.rpc_sync("w1", echo, (tensor,))
    del tensor
    assert_is(rpc.rpc_sync("w1", echo, (VALUES,)), VALUES)


@simulated_only
@job()
def test_a_callee_outlives_a_fault_and_answers_with_the_devices_error():
    tensor = VALUES.to(FIRST)
    earlier = rpc.remote("w1", echo, (tensor,))
    rpc.rpc_sync("w1", keep, (earlier.to_here(),))
    with pytest.raises(RuntimeError, match="On worker 'w1'.*illegal instruction"):
        rpc.rpc_sync("w1", fail_on_device, (tensor,))
    for use in (earlier.to_here, lambda: rpc.rpc_sync("w1", echo, (tensor,))):
        with pytest.raises(RuntimeError, match="illegal instruction") as raised:
            use()
        assert not isinstance(raised.value, WorkerLost)
    rpc.rpc_sync("w1", drop_kept)
    assert_is(rpc.rpc_sync("w1", echo, (VALUES,)), VALUES)


def drop_kept():
    kept.clear()


@simulated_only
@job()
def test_a_call_that_a_kernel_fails_is_logged_if_nobody_waits_for_it():
    records = queue.SimpleQueue()
    logging.getLogger("gradwire").addHandler(logging.handlers.QueueHandler(records))
    tensor = VALUES.to(FIRST)
    devices.hold()
    devices.fake_library().fake_fail(0)
    rpc.rpc_async("w1", echo, (tensor,))
    devices.release()
    assert "illegal instruction" in records.get(timeout=LIMIT / 4).getMessage()


@simulated_only
@pytest.mark.parametrize("owner", ["w0", "w1"])
@job(workers=3)
def test_a_reference_whose_call_a_kernel_fails_leaves_no_holder_waiting(owner):
    tensor = VALUES.to(FIRST)
    devices.hold()
    devices.fake_library().fake_fail(0)
    reference = rpc.remote(owner, echo, (tensor,))
    fetched = rpc.rpc_async("w2", fetch, (reference,))
    rpc.rpc_sync("w2", rpc.RRef.confirmed_by_owner, (reference,))
    rpc.rpc_sync(owner, echo, (0,))  # its answer comes after its question about the reference
    devices.release()
    with pytest.raises(RuntimeError, match="the call that makes it could not be sent") as raised:
        fetched.wait()
    assert not isinstance(raised.value, WorkerLost)


def fetch(reference):
    return reference.to_here(timeout=LIMIT / 4)


def fail_on_device(tensor):
    devices.fake_library().fake_fail(tensor.device.index)
    return tensor


def own_and_block_the_stream():
    """As a worker that enters a collective, before the last kernel of the value has run."""
    kept.append(make())
    rpc.RRef(kept[-1])  # whose mark goes with it
    eventually(lambda: held().get("values", 0) == 0)
    reference = rpc.RRef({"values": [kept[-1]]})
    devices.hold(SECOND)
    return reference


def stream_is_blocked():
    return not torch.accelerator.current_stream(SECOND).query()


@devices.sees_writes
@job()
def test_a_value_waits_only_for_the_work_that_made_it():
    reference = rpc.rpc_sync("w1", own_and_block_the_stream)
    assert_is(reference.to_here()["values"][0], VALUES)
    assert_is(rpc.rpc_sync("w1", last_kept), VALUES)
    assert rpc.rpc_sync("w1", stream_is_blocked)
    rpc.rpc_sync("w1", devices.release)


def last_kept():
    return kept[-1]


def write_to_kept(how):
    with torch.no_grad():
        eval(how, {"x": kept[-1], "torch": torch})


@pytest.mark.parametrize("how", ["x.mul_(2)", "x.data.mul_(2)", "torch._foreach_mul_([x[:]], 2)"])
@job()
def test_a_fetch_waits_for_a_later_write_through_any_alias(how):
    reference = rpc.rpc_sync("w1", own_and_block_the_stream)
    rpc.rpc_sync("w1", write_to_kept, (how,))
    fetched = rpc.rpc_async("w0", fetch, (reference,))
    rpc.rpc_sync("w1", devices.release)
    assert_is(fetched.wait()["values"][0], VALUES * 2)


def still_being_filled():
    return late(VALUES).to("cpu", non_blocking=True)


@job()
def test_a_pinned_tensor_is_sent_once_its_stream_has_filled_it():
    assert_is(rpc.rpc_sync("w1", echo, (still_being_filled(),)), VALUES)
    assert_is(rpc.rpc_sync("w1", still_being_filled), VALUES)


def read_on_another_stream(tensor):
    with side_stream(tensor.device):
        return tensor.cpu()


@job()
def test_arguments_are_there_for_any_stream():
    assert_is(rpc.rpc_sync("w1", read_on_another_stream, (VALUES.to(FIRST),)), VALUES)


def keep_doubled(tensor):
    if not kept:
        devices.hold(tensor.device)
    kept.append(tensor * 2)


def take_kept():
    devices.release()
    return kept


@job()
def test_the_memory_of_arguments_is_not_reused_under_a_functions_kernels():
    for number in range(4):
        rpc.rpc_sync("w1", keep_doubled, ((VALUES + number).to(FIRST),))
    for number, doubled in enumerate(rpc.rpc_sync("w1", take_kept)):
        assert_is(doubled, (VALUES + number) * 2)


def by_wait(future):
    return future.wait()


def by_wait_all(future):
    return torch.futures.wait_all([future])[0]


def by_await(future):
    async def get():
        return await future

    return asyncio.run(get())


def completed_elsewhere(future):
    future.add_done_callback(lambda _: None)
    future._completion.wait()
    return future


def assert_outlives_its_kernels(get, disturb):
    """`get()` is the last use of VALUES, and `disturb()` would reuse their memory."""
    tensor = get()
    with on_hold():
        doubled = tensor * 2
        del tensor
        disturb()
    assert_is(doubled, VALUES * 2)


def receive_others():
    for _ in range(3):
        kept.append(rpc.rpc_sync("w1", make, (-VALUES,)))


@job()
def test_the_memory_of_a_result_is_not_reused_under_the_callers_kernels():
    with side_stream():
        assert_outlives_its_kernels(lambda: rpc.rpc_sync("w1", make), receive_others)


@job()
def test_a_result_may_go_on_to_the_default_stream():
    def get():
        with side_stream():
            return rpc.rpc_sync("w1", make)

    assert_outlives_its_kernels(get, receive_others)


@pytest.mark.parametrize("read", [by_wait, by_wait_all, by_await])
@job()
def test_the_memory_of_a_futures_result_is_kept_for_whoever_reads_it(read):
    def get():
        return read(completed_elsewhere(rpc.rpc_async("w1", make)))

    with side_stream():
        assert_outlives_its_kernels(get, receive_others)


class Doubling:
    """Runs a kernel when it is unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        delay(state["tensor"].device)
        self.tensor = state["tensor"].mul_(2)


@job()
def test_a_futures_result_comes_after_the_kernels_that_unpickled_it():
    future = completed_elsewhere(rpc.rpc_async("w1", Doubling, (VALUES.to(FIRST),)))
    with side_stream():
        assert_is(future.wait().tensor, VALUES * 2)


@job()
def test_a_callback_runs_on_the_streams_of_whoever_added_it():
    gate = Latch()
    future = rpc.rpc_async("w1", gate.wait, (VALUES.to(FIRST),))
    with side_stream():
        mine = late(VALUES)
        total = future.then(lambda done: (done.wait() + mine).cpu())
    gate.open()
    assert_is(total.wait(), VALUES * 2)


@pytest.mark.parametrize("read", [by_wait, by_wait_all])
@pytest.mark.parametrize("maker", [contextlib.nullcontext, side_stream])
@job()
def test_the_result_of_a_callback_comes_after_its_kernels(maker, read):
    with maker():
        future = rpc.rpc_async("w1", echo, (VALUES,)).then(lambda done: late(done.wait()))
    with side_stream():
        assert_is(read(future), VALUES)


@rpc.functions.async_execution
def relay(tensor):
    with side_stream(tensor.device):
        return rpc.rpc_async("w0", on_host, (tensor,)).then(lambda done: make(done.wait()[0]))


async def relay_by_await(tensor):
    return make((await rpc.rpc_async("w0", echo, (tensor,))).cpu())


@pytest.mark.parametrize("function", [relay, relay_by_await])
@job()
def test_a_function_that_answers_later_replies_after_its_kernels(function):
    assert_is(rpc.rpc_sync("w1", function, (late(VALUES),)), VALUES, FIRST)


def fetch_to_host(reference):
    return reference.to_here().cpu()


def make_on_a_stream_and_stay(values):
    torch.accelerator.set_stream(side_stream(SECOND))
    return make(values)


@job()
def test_a_fetch_waits_for_the_stream_that_made_the_value():
    with side_stream():
        reference = rpc.RRef(late(VALUES))
    assert_is(rpc.rpc_sync("w1", fetch_to_host, (reference,)), VALUES)


@job()
def test_a_value_from_a_function_comes_after_that_functions_stream():
    made = rpc.remote("w0", make_on_a_stream_and_stay, (VALUES,))
    assert_is(made.to_here(), VALUES)


@job()
def test_an_owner_reads_a_value_after_the_stream_that_made_it():
    with side_stream():
        reference = rpc.RRef([late(VALUES)])
    with side_stream():
        assert_is(reference.local_value()[0], VALUES)


def double_in_place(reference):
    delay()
    reference.local_value().mul_(2)


@job()
def test_an_owner_reads_a_value_after_the_functions_that_changed_it():
    reference = rpc.RRef(VALUES.to(FIRST))
    rpc.rpc_sync("w0", double_in_place, (reference,))
    with side_stream():
        assert_is(reference.to_here(), VALUES * 2)


@job()
def test_the_memory_of_a_value_is_kept_for_whoever_reads_it():
    maker = side_stream()

    def get():
        with maker:
            reference = rpc.RRef({"in a dict": VALUES.to(FIRST)})
        return reference.local_value().pop("in a dict")

    def disturb():
        with maker:
            kept.extend((-VALUES).to(FIRST) for _ in range(3))

    with side_stream():
        assert_outlives_its_kernels(get, disturb)


def where_this_thread_is():
    streams = [torch.accelerator.current_stream(each).stream_id for each in (FIRST, SECOND)]
    return threading.get_ident(), torch.accelerator.current_device_index(), streams


def leave_a_stream_set():
    torch.accelerator.set_stream(side_stream(SECOND))
    torch.accelerator.set_device_index(SECOND)
    kept.append(late(VALUES, SECOND))
    return threading.get_ident()


def read_kept_here():
    return where_this_thread_is(), kept[-1].cpu()


@job(num_worker_threads=1)
def test_a_stream_or_device_that_a_function_leaves_set_holds_for_no_later_one():
    _, *expected = rpc.rpc_sync("w1", where_this_thread_is)
    dirtied, thread = set(), None
    while thread not in dirtied:
        dirtied.add(rpc.rpc_sync("w1", leave_a_stream_set))
        (thread, *seen), values = rpc.rpc_sync("w1", read_kept_here)
        assert seen == expected
    assert_is(values, VALUES)


async def where_this_coroutine_is():
    return where_this_thread_is()


async def set_a_stream_and_wait(started, resume):
    leave_a_stream_set()
    before = where_this_thread_is()
    started.open()
    await asyncio.to_thread(resume.wait)
    return before, where_this_thread_is()


@job()
def test_a_stream_or_device_that_a_coroutine_sets_holds_for_itself_alone():
    expected = rpc.rpc_sync("w1", where_this_coroutine_is)
    started, resume = Latch(), Latch()
    waiting = rpc.rpc_async("w1", set_a_stream_and_wait, (started, resume))
    started.wait()
    assert rpc.rpc_sync("w1", where_this_coroutine_is) == expected
    resume.open()
    before, after = waiting.wait()
    assert before == after != expected

"""A function runs on a pool thread as it would on a new Python thread."""

import asyncio
import functools
import sys
import threading

import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import BaseTorchDispatchMode

from gradwire import rpc
from jobs import job
from latches import Latch

_left_open = []


def settings():
    return {
        "default device": (torch.get_default_device().type, torch.empty(0).device.type),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "inference tensors": torch.empty(0).is_inference(),
        "autocast": (torch.is_autocast_enabled("cpu"), str(torch.get_autocast_dtype("cpu"))),
        "casts": (torch.is_autocast_cache_enabled(), autocast_depth()),
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "hooks": torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
    }


def autocast_depth():
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def leave_everything_set():
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    for manager in (
        torch.autocast("cpu", torch.float16, cache_enabled=False),
        torch.autograd.graph.save_on_cpu(),
        BaseTorchFunctionMode(),
        BaseTorchDispatchMode(),
        torch.inference_mode(),
    ):
        _left_open.append(manager)
        manager.__enter__()
    return threading.get_ident()


def settings_of_thread():
    return threading.get_ident(), settings()


def assert_thread_is_reset(dirty, look):
    """Repeats until a thread that was left with settings has been looked at."""
    expected, dirtied = settings(), set()
    while True:
        dirtied.add(dirty())
        thread, seen = look()
        assert seen == expected
        if thread in dirtied:
            return


@job(num_worker_threads=1)
def test_what_a_function_leaves_set_holds_for_no_later_one():
    assert_thread_is_reset(
        lambda: rpc.rpc_sync("w1", leave_everything_set),
        lambda: rpc.rpc_sync("w1", settings_of_thread),
    )


def yield_in_autocast():
    with torch.autocast("cpu"):
        yield


def start_generator():
    _left_open.append(yield_in_autocast())
    next(_left_open[-1])


def finish_generator():
    next(_left_open.pop(), None)
    return threading.get_ident()


@job(num_worker_threads=1)
def test_an_autocast_block_may_end_in_a_later_call_than_it_began_in():
    def end_later():
        rpc.rpc_sync("w1", start_generator)
        return rpc.rpc_sync("w1", finish_generator)

    assert_thread_is_reset(end_later, lambda: rpc.rpc_sync("w1", settings_of_thread))


@job(num_worker_threads=1)
def test_what_a_callback_leaves_set_holds_for_no_later_one():
    def in_callback(function):
        latch = Latch()
        result = rpc.rpc_async("w1", latch.wait).then(lambda _: function())
        latch.open()
        return result.wait()

    assert_thread_is_reset(
        lambda: in_callback(leave_everything_set), lambda: in_callback(settings_of_thread)
    )


async def settings_of_coroutine():
    return settings()


async def leave_everything_set_and_wait(started, resume):
    leave_everything_set()
    before = settings()
    started.open()
    await asyncio.to_thread(resume.wait)
    return before, settings(), await asyncio.create_task(settings_of_coroutine())


@job()
def test_what_a_coroutine_sets_holds_for_itself_and_its_tasks_alone():
    started, resume = Latch(), Latch()
    waiting = rpc.rpc_async("w1", leave_everything_set_and_wait, (started, resume))
    started.wait()
    assert rpc.rpc_sync("w1", settings_of_coroutine) == settings()
    resume.open()
    before, after, in_task = waiting.wait()
    assert before == after == in_task != settings()
    assert rpc.rpc_sync("w1", settings_of_coroutine) == settings()


@job()
def test_builtins_that_need_a_frame_can_be_called():
    assert rpc.rpc_sync("w1", eval, ("1 + 1",)) == 2
    assert rpc.rpc_sync("w1", functools.partial(eval, "__name__")) == "__main__"
    assert rpc.rpc_sync("w1", eval, ("x", {"x": 3})) == 3
    assert rpc.rpc_sync("w1", exec, ("global kept_by_exec; kept_by_exec = 4",)) is None
    assert rpc.rpc_sync("w1", eval, ("kept_by_exec",)) == 4
    assert "kept_by_exec" not in vars(sys.modules["__main__"])
    assert isinstance(rpc.rpc_sync("w1", dir), list)

"""The accelerator that tests run on: GRADWIRE_TEST_DEVICE, or else that of tests/fake_accelerator.

Only the processes of a job touch it, since no accelerator survives a fork.
"""

import contextlib
import ctypes
import functools
import os
import types
from pathlib import Path

import pytest
import torch

from folders import BUILD
from gradwire import rpc
from jobs import assert_nothing_left, driver_of, joiner, run_processes

TYPE = os.environ.get("GRADWIRE_TEST_DEVICE", "fake")
SIMULATED = TYPE == "fake"
COUNT = 2 if SIMULATED else torch.get_device_module(TYPE).device_count()
assert COUNT > 0, f"this machine has no {TYPE} device"

FIRST = f"{TYPE}:0"
SECOND = f"{TYPE}:{min(COUNT - 1, 1)}"
ABSENT = f"{TYPE}:{COUNT}"
SWAP = {FIRST: SECOND, SECOND: FIRST}

_STORAGE = "c10/core/StorageImpl.h"

needs_two = pytest.mark.skipif(COUNT < 2, reason="needs two devices")
simulated_only = pytest.mark.skipif(not SIMULATED, reason="a real device cannot be told to do this")
sees_writes = pytest.mark.skipif(
    "set_materializer"
    not in Path(torch.__file__).with_name("include").joinpath(_STORAGE).read_text(),
    reason="this torch cannot tell whether a storage has been written",
)

# Of a GPU's clock.
_CYCLES_PER_SECOND = 2 * 10**9


@functools.cache
def fake_library():
    return ctypes.CDLL(BUILD / "tests/fake_accelerator/libfake_accelerator.so")


@functools.cache
def start():
    """Call it in each process of a job, before joining."""
    if not SIMULATED:
        return
    fake_library().fake_register()
    module = types.ModuleType("fake")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: COUNT,
        current_device=lambda: torch.accelerator.current_device_index(),
        get_amp_supported_dtype=lambda: [torch.float16],
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module(TYPE, module)


def run_job(driver, workers=2, maps=None, **options):
    """As `jobs.run_job`. `maps[caller][callee]` is a device map; by default all are SWAP."""
    join = joiner(workers, **options)
    names = [f"w{rank}" for rank in range(workers)]
    if maps is None:
        maps = {name: {other: SWAP for other in names if other != name} for name in names}

    def body(rank):
        start()
        join(rank, device_maps=maps.get(names[rank], {}))
        if rank == 0:
            driver()
            assert_nothing_left(names)
        rpc.shutdown()
        assert not SIMULATED or fake_library().fake_accelerator_waits() == 0

    run_processes(workers, body)


def job(workers=2, maps=None, **options):
    """As `jobs.job`."""
    return driver_of(run_job, workers=workers, maps=maps, **options)


def side_stream(device=FIRST):
    """A new stream, for `with`. It waits for nothing."""
    return torch.Stream(device)


def delay(device=FIRST, seconds=0.1):
    """Makes the next work of this thread's stream run late, as the test device always does."""
    if not SIMULATED:
        with torch.cuda.device(device):
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def late(values, device=FIRST):
    """A tensor that has `values` only once this thread's stream has caught up."""
    tensor = (values - 1).to(device)
    delay(device)
    return tensor.add_(1)


def hold(device=FIRST):
    """Stops this thread's stream until `release`; on a real device, for two seconds."""
    if SIMULATED:
        fake_library().fake_hold(torch.device(device).index)
    else:
        delay(device, seconds=2)


def release():
    if SIMULATED:
        fake_library().fake_release()


@contextlib.contextmanager
def on_hold(device=FIRST):
    """Stops this thread's stream, and checks that nothing in the block has waited for it."""
    stream = torch.accelerator.current_stream(device)
    hold(device)
    try:
        yield
        # A real device may wait by itself, to load a kernel or to allocate.
        assert not SIMULATED or not stream.query()
    finally:
        release()


def assert_is(tensor, expected, device=None):
    """Reads `tensor` on this thread's stream."""
    assert device is None or tensor.device == torch.device(device)
    torch.testing.assert_close(tensor.detach().cpu(), expected, rtol=0, atol=0)

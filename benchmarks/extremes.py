"""Times the loss of a killed worker, and a call with 5 GiB. Needs up to 11 GiB of memory."""

import multiprocessing
import os
import signal
import tempfile
import time
from functools import partial

import torch

from gradwire import WorkerLost, rpc
from pair import CALLEE, CALLER, Setting, Transport, run_alone, run_pair
from table import duration, print_table
from units import GIB

LINKS: dict[str, Transport] = {"shared memory": "auto", "TCP with TLS": "tcp"}
KILLS = 5
HUGE = 5 * GIB
MARKS = [0, (1 << 31) + 1, (1 << 32) + 1, HUGE - 1]


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def time_loss(transport: Transport, store: str) -> float:
    """From the start of a call that kills its callee to the error."""
    os.environ["GRADWIRE_INTERFACE"] = "lo"
    options = rpc.Options(init_method=f"file://{store}", transport=transport)

    def serve() -> None:
        rpc.init_rpc(CALLEE, rank=1, world_size=2, rpc_backend_options=options)
        rpc.shutdown()

    victim = multiprocessing.get_context("fork").Process(target=serve)
    victim.start()
    rpc.init_rpc(CALLER, rank=0, world_size=2, rpc_backend_options=options)
    rpc.rpc_sync(CALLEE, os.getpid)
    start = time.perf_counter()
    try:
        rpc.rpc_sync(CALLEE, die)
    except WorkerLost:
        return time.perf_counter() - start
    finally:
        rpc.shutdown()
        victim.join()
    raise AssertionError("the call returned")


def read_marks(tensor: torch.Tensor) -> list[int]:
    return [len(tensor), *tensor[MARKS].tolist()]


def time_huge_tensor() -> float:
    tensor = torch.empty(HUGE, dtype=torch.uint8)
    tensor[MARKS] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
    start = time.perf_counter()
    arrived = rpc.rpc_sync(CALLEE, read_marks, args=(tensor,), timeout=0)
    assert arrived == [HUGE, 1, 2, 3, 4], arrived
    return time.perf_counter() - start


def main() -> None:
    rows = []
    for link, transport in LINKS.items():
        setting = Setting("gradwire", transport)
        with tempfile.TemporaryDirectory() as folder:
            kill = partial(time_loss, transport, f"{folder}/store")
            losses = [run_alone(setting, kill) for _ in range(KILLS)]
        rows.append([link, duration(max(losses)), duration(run_pair(setting, time_huge_tensor))])
    print_table(["Link", f"WorkerLost, slowest of {KILLS}", "A call with 5 GiB"], rows)


if __name__ == "__main__":
    main()

"""What a 256 MiB transfer does to small calls on the same link, and to the sender's memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from memory import memory, reset_peak
from pair import CALLEE, Setting, backends, run_pair
from table import duration, print_table
from timing import Action, summarize
from units import MIB

SIZE = 256 * MIB
TRANSFERS = 6
PAUSE_BETWEEN_CALLS, IDLE_SECONDS = 0.001, 2.5
LINKS = {
    "torch": Setting("torch"),
    "gradwire": Setting("gradwire"),
    "gradwire, TCP": Setting("gradwire", "tcp", encrypt=False),
    "gradwire, TLS": Setting("gradwire", "tcp"),
}


def seconds_for(action: Action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def wait_for(reference: Any) -> None:
    reference.local_value()


def calls_during(transfer: Action) -> list[str]:
    """The transfer's median, then the median, p99 and maximum of the calls made meanwhile."""
    from workloads import empty_call

    small, calls = empty_call(), []
    with ThreadPoolExecutor(1) as sender:
        transfers = [sender.submit(seconds_for, transfer) for _ in range(TRANSFERS)]
        while not transfers[-1].done():
            time.sleep(PAUSE_BETWEEN_CALLS)
            calls.append(seconds_for(small))
    large, meanwhile = summarize([[each.result() for each in transfers]]), summarize([calls])
    return [duration(each) for each in (large.median, meanwhile.median, meanwhile.p99, max(calls))]


def measure_link() -> tuple[dict[str, list[str]], list[str]]:
    from gradwire import rpc
    from workloads import tensor_of

    send = partial(rpc.rpc_sync, CALLEE, len, args=(tensor_of(SIZE),))
    stored = rpc.remote(CALLEE, tensor_of, args=(SIZE,))
    rpc.rpc_sync(CALLEE, wait_for, args=(stored,))

    def resident() -> list[int]:
        return [memory("VmRSS"), rpc.rpc_sync(CALLEE, memory, args=("VmRSS",))]

    before = resident()
    reset_peak()
    send()
    peak = memory("VmHWM") - before[0]
    times = {"Sending": calls_during(send), "Fetching": calls_during(stored.to_here)}
    time.sleep(IDLE_SECONDS)
    kept = [f"{(now - then) / MIB:.1f} MiB" for now, then in zip(resident(), before, strict=True)]
    return times, [f"{peak / SIZE:.2f}", *kept]


def main() -> None:
    results = {
        name: run_pair(setting, measure_link)
        for name, setting in LINKS.items()
        if setting.backend in backends()
    }
    print_table(
        ["Link", "256 MiB", "Takes", "An empty call meanwhile", "p99", "Slowest"],
        [[name, way, *row] for name, (times, _) in results.items() for way, row in times.items()],
        text_columns=2,
    )
    print_table(
        ["Link", "Extra copies at the peak", f"Kept after {IDLE_SECONDS} s: sender", "receiver"],
        [[name, *sizes] for name, (_, sizes) in results.items()],
    )


if __name__ == "__main__":
    main()

"""What a 256 MiB transfer does to small calls on the same link, and to the sender's memory."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pair import CALLEE, Setting, backends, run_pair
from table import duration, print_table
from timing import Action, summarize

MIB = 1 << 20
SIZE = 256 * MIB
TRANSFERS = 6
PAUSE_BETWEEN_CALLS, IDLE_SECONDS = 0.001, 2.5
LINKS = {
    "torch": Setting("torch"),
    "gradwire": Setting("gradwire"),
    "gradwire, TCP": Setting("gradwire", "tcp", encrypt=False),
    "gradwire, TLS": Setting("gradwire", "tcp"),
}


def memory(field: str) -> int:
    """A field of this process's status, in bytes. Shared memory counts in full."""
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def seconds_for(action: Action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_link() -> tuple[list[str], list[str]]:
    from gradwire import rpc
    from workloads import empty_call, tensor_of

    tensor, small = tensor_of(SIZE), empty_call()

    def transfer() -> None:
        rpc.rpc_sync(CALLEE, len, args=(tensor,))

    def resident() -> list[int]:
        return [memory("VmRSS"), rpc.rpc_sync(CALLEE, memory, args=("VmRSS",))]

    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    transfer()
    peak = memory("VmHWM") - before[0]

    calls = []
    with ThreadPoolExecutor(1) as sender:
        transfers = [sender.submit(seconds_for, transfer) for _ in range(TRANSFERS)]
        while not transfers[-1].done():
            time.sleep(PAUSE_BETWEEN_CALLS)
            calls.append(seconds_for(small))
    large, meanwhile = summarize([[each.result() for each in transfers]]), summarize([calls])

    time.sleep(IDLE_SECONDS)
    kept = [f"{(now - then) / MIB:.1f} MiB" for now, then in zip(resident(), before, strict=True)]
    times = [duration(each) for each in (large.median, meanwhile.median, meanwhile.p99)]
    return times, [f"{peak / SIZE:.2f}", *kept]


def main() -> None:
    results = {
        name: run_pair(setting, measure_link)
        for name, setting in LINKS.items()
        if setting.backend in backends()
    }
    print_table(
        ["Link", "Sending 256 MiB", "An empty call meanwhile", "p99"],
        [[name, *times] for name, (times, _) in results.items()],
    )
    print_table(
        ["Link", "Extra copies at the peak", f"Kept after {IDLE_SECONDS} s: sender", "receiver"],
        [[name, *sizes] for name, (_, sizes) in results.items()],
    )


if __name__ == "__main__":
    main()

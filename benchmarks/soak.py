"""Shows whether memory and descriptors stay flat over many calls, contexts and references."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from flags import add_transport
from gradwire import rpc
from pair import CALLEE, CALLER, Setting, run_pair
from table import print_table
from timing import Action
from units import KIB, MIB
from workloads import backward_through, echo, remote_then_fetch

CASES: dict[str, tuple[Callable[[], Action], int]] = {
    "calls": (partial(echo, KIB), 1_000_000),
    "contexts with a backward pass": (partial(backward_through, 1), 100_000),
    "references": (remote_then_fetch, 100_000),
}


def footprint() -> tuple[int, int]:
    """This process's resident bytes and open descriptors."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(list(Path("/proc/self/fd").iterdir()))


def soak(case: str) -> list[list[str]]:
    """Compares each worker after a tenth of the work, which warms it up, and after all of it."""
    prepare, count = CASES[case]
    action = prepare()
    marks = []
    for repeats in (count // 10, count - count // 10):
        for _ in range(repeats):
            action()
        marks.append({name: rpc.rpc_sync(name, footprint) for name in (CALLER, CALLEE)})
    early, late = marks
    return [
        [
            f"{count:,} {case}",
            name,
            f"{(late[name][0] - early[name][0]) / MIB:+.2f} MiB",
            f"{late[name][1] - early[name][1]:+d}",
        ]
        for name in (CALLER, CALLEE)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_transport(parser)
    setting = Setting("gradwire", parser.parse_args().transport)
    rows = [row for case in CASES for row in run_pair(setting, partial(soak, case))]
    print("Growth between the first tenth of the work and its end.")
    print_table(["Work", "Worker", "Resident memory", "Descriptors"], rows, text_columns=2)


if __name__ == "__main__":
    main()

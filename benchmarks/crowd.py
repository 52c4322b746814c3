"""What waiting costs: the CPU of an idle worker, and the speed of eight workers on two cores."""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

from flags import add_transport
from pair import CALLEE, Setting, backends, name_of, run_group
from table import duration, print_table
from timing import Action, alternating, summarize
from units import KIB

WORKERS, CORES, ROUNDS = 8, 2, 3
IDLE_SECONDS, BUSY_SECONDS = 3.0, 1.0


def ring(rank: int) -> Action:
    from gradwire import rpc
    from workloads import nothing

    return partial(rpc.rpc_sync, name_of((rank + 1) % WORKERS), nothing)


def one_server(rank: int) -> Action | None:
    from workloads import echo

    return None if name_of(rank) == CALLEE else echo(KIB)


def ring_that_computes(rank: int) -> Action:
    import torch

    call, matrix = ring(rank), torch.rand(384, 384)
    return lambda: (matrix @ matrix, call())


def one_pair_calls(rank: int) -> Action | None:
    """Six workers compute and are not timed, while one calls another."""
    import torch

    from workloads import empty_call

    matrix = torch.rand(384, 384)
    return empty_call() if rank == 0 else None if rank == 1 else partial(torch.mm, matrix, matrix)


def trainers(rank: int) -> Action | None:
    from workloads import split_step

    return None if name_of(rank) == CALLEE else split_step()


# With the ranks that are timed.
CASES: dict[str, tuple[Callable[[int], Action | None], slice]] = {
    "Each calls the next": (ring, slice(None)),
    "Seven call one": (one_server, slice(None)),
    "Each computes, then calls the next": (ring_that_computes, slice(None)),
    "One calls another while six compute": (one_pair_calls, slice(1)),
    "Seven train the split RNN on one server": (trainers, slice(None)),
}


def time_cases(start_together: Callable[[], object], rank: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    for name, (prepare, _) in CASES.items():
        times[name] = []
        if action := prepare(rank):
            action()
        start_together()
        deadline = time.perf_counter() + BUSY_SECONDS
        while action and (start := time.perf_counter()) < deadline:
            action()
            times[name].append(time.perf_counter() - start)
        start_together()
    return times


def idle_share(rank: int) -> float:
    """Of a core, from the moment that a burst of calls ends."""
    from gradwire import rpc
    from workloads import nothing

    for _ in range(100):
        rpc.rpc_sync(name_of(1 - rank), nothing)
    before = time.process_time()
    time.sleep(IDLE_SECONDS)
    return (time.process_time() - before) / IDLE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_transport(parser)
    setting = partial(Setting, transport=parser.parse_args().transport)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    shares = [f"{max(run_group(setting(each), 2, idle_share)):.2%}" for each in backends()]
    print_table(["Share of a core", *backends()], [["An idle worker", *shares]])

    job = partial(time_cases, multiprocessing.get_context("fork").Barrier(WORKERS).wait)
    rounds: dict[str, list[list[dict[str, list[float]]]]] = {each: [] for each in backends()}
    for order in alternating(rounds, ROUNDS):
        for backend in order:
            rounds[backend].append(run_group(setting(backend), WORKERS, job))

    # The mean, since a median would hide the time slices that a spinning thread loses.
    rows, both = [], len(rounds) == 2
    for name, (_, timed) in CASES.items():
        row, means = [name], []
        for by_round in rounds.values():
            runs = [[t for rank in ranks[timed] for t in rank[name]] for ranks in by_round]
            means.append(statistics.median(map(statistics.mean, runs)))
            row += [duration(means[-1]), duration(summarize(runs).p99)]
        rows.append([*row, f"{means[0] / means[1]:.1f}×"] if both else row)
    columns = [title for backend in rounds for title in (f"{backend}, mean", "p99")]
    columns += ["Speed-up"] if both else []
    print_table([f"{WORKERS} workers on {CORES} cores", *columns], rows)


if __name__ == "__main__":
    main()

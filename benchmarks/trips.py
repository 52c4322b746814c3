"""Counts the one-way trips of a backward pass, by timing it over a link with real delay."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from torch import Tensor

from pair import CALLEE, Setting, backends, name_of, run_group
from slow_loopback import slow_loopback
from table import print_table
from units import KIB

DELAY, WORKERS, RUNS = 0.02, 4, 5
OTHERS = [name_of(rank) for rank in range(1, WORKERS)]


def through(workers: list[str], value: Tensor) -> Tensor:
    from gradwire import rpc
    from workloads import scale

    for worker in workers:
        value = rpc.rpc_sync(worker, scale, args=(value,))
    return value


def fan_out(value: Tensor) -> Tensor:
    return sum((through([worker], value) for worker in OTHERS), start=value)


PROGRAMS: dict[str, Callable[[Tensor], Tensor]] = {
    "One call": partial(through, [CALLEE]),
    "A chain of three calls to one worker": partial(through, [CALLEE] * 3),
    "A chain through three workers": partial(through, OTHERS),
    "Three workers side by side": fan_out,
}


def backward_seconds(program: Callable[[Tensor], Tensor]) -> float:
    from gradwire import autograd
    from workloads import tensor_of

    with autograd.context() as context_id:
        loss = program(tensor_of(KIB).requires_grad_()).sum()
        start = time.perf_counter()
        autograd.backward(context_id, [loss])
        return time.perf_counter() - start


def count_trips(rank: int) -> dict[str, float]:
    return {
        name: statistics.median(backward_seconds(program) for _ in range(RUNS)) / DELAY
        for name, program in PROGRAMS.items()
        if rank == 0
    }


def main() -> None:
    with slow_loopback(DELAY):
        trips = [run_group(Setting(each, "tcp"), WORKERS, count_trips)[0] for each in backends()]
    print(f"The time of a backward pass, in one-way delays of {DELAY * 1000:.0f} ms.")
    rows = [[name, *(f"{each[name]:.1f}" for each in trips)] for name in PROGRAMS]
    print_table(["Forward pass", *backends()], rows)


if __name__ == "__main__":
    main()

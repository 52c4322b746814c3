"""Times an action, and sums up rounds of such times."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Action = Callable[[], object]

WARM_UP_SECONDS, WARM_UP_RUNS = 0.15, 3
MEASURED_SECONDS, MEASURED_RUNS = 0.55, 7


def measure(action: Action) -> list[float]:
    """Warms `action` up, then returns the seconds that each of many runs took."""
    _repeat(action, WARM_UP_SECONDS, WARM_UP_RUNS)
    return _repeat(action, MEASURED_SECONDS, MEASURED_RUNS)


def _repeat(action: Action, min_seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while (start := time.perf_counter()) < deadline or len(times) < min_runs:
        action()
        times.append(time.perf_counter() - start)
    return times


def alternating(sides: Iterable[T], rounds: int) -> Iterator[list[T]]:
    """The order of `sides` in each round. It alternates, so that none is always first."""
    order = list(sides)
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        yield order[::-1] if number % 2 else order


@dataclass(frozen=True)
class Summary:
    """Times in seconds."""

    median: float  # The median of the rounds' medians, so that one disturbed round does not count.
    p99: float  # Over the runs of all rounds. With under 100 runs, it is the slowest.
    round_medians: list[float]
    runs: int


def summarize(rounds: list[list[float]]) -> Summary:
    medians = [statistics.median(times) for times in rounds]
    pooled = sorted(seconds for times in rounds for seconds in times)
    p99 = pooled[math.ceil(0.99 * len(pooled)) - 1]
    return Summary(statistics.median(medians), p99, medians, len(pooled))

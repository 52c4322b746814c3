"""Measures the link from this worker to another."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import torch

from gradwire import rpc
from gradwire._worker import worker

_MIB = 1 << 20


@dataclasses.dataclass
class Measurement:
    kind: str
    round_trip: float
    bytes_per_second: float

    def __str__(self) -> str:
        return (
            f"{self.kind:<8}{self.round_trip * 1e6:>9,.0f} µs round trip"
            f"{self.bytes_per_second / 1e6:>10,.1f} MB/s"
        )


def measure(peer: int, options: rpc.Options) -> Measurement:
    """Takes a quarter of a second, or longer on a slow link. Fails if UCX is wanted in vain."""
    if options.ucx:
        _await_ucx(peer, options.failure_timeout)
    round_trip = _median_time(lambda: rpc.rpc_sync(peer, _drop, (None,)), 0.05)
    # A slow link is spared the large tensor, which a fast one needs to show its speed.
    for size in (_MIB, 16 * _MIB):
        tensor = torch.ones(size, dtype=torch.uint8)
        seconds = _time_to_send(peer, tensor)
        if seconds > 0.02:
            break
    # Only now, since it takes a large tensor for gradwire to warn of the cause.
    if options.ucx and not _has_ucx(peer):
        raise RuntimeError(f"the {worker().link_kind(peer)} link works, but UCX does not")
    return Measurement(worker().link_kind(peer), round_trip, size / seconds)


def _has_ucx(peer: int) -> bool:
    return worker().link_kind(peer).endswith("+ucx")


def _await_ucx(peer: int, timeout: float) -> None:
    """The first messages on a link do not wait for UCX."""
    rpc.rpc_sync(peer, _drop, (None,))
    deadline = time.monotonic() + timeout
    while not _has_ucx(peer) and time.monotonic() < deadline:
        time.sleep(0.01)


def _time_to_send(peer: int, tensor: torch.Tensor) -> float:
    return _median_time(lambda: rpc.rpc_sync(peer, _drop, (tensor,)), 0.1)


def _median_time(action: Callable[[], object], budget: float) -> float:
    action()  # opens the link, and touches the memory
    times: list[float] = []
    end = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _drop(_: object) -> None:
    pass

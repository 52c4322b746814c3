"""How busy each owner is."""

import contextlib
import time
from collections.abc import Iterator

from gradwire._worker import worker


@contextlib.contextmanager
def utilization() -> Iterator[dict[str, float]]:
    """Measures the share of the block's time, from 0 to 1, in which each worker runs operators.

    The dict that it gives is filled when the block ends. It waits for the workers at both ends.
    """
    shares: dict[str, float] = {}
    before = worker().synchronize_tensors()
    start = time.perf_counter()
    yield shares
    after = worker().synchronize_tensors()
    elapsed = time.perf_counter() - start
    shares.update({name: (busy - before.get(name, 0)) / elapsed for name, busy in after.items()})

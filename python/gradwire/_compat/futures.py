"""Replaces `torch.futures.wait_all`, with which programs wait for their calls."""

from typing import Any

import torch

from gradwire import _worker


def wait_all(futures: list[torch.futures.Future[Any]]) -> list[Any]:
    """As PyTorch's, but a function that waits here gives up its slot, and Ctrl-C interrupts it."""
    collected = torch.futures.collect_all(futures)
    if (here := _worker.current) is not None:
        here.watch(collected).wait()
    return [future.wait() for future in collected.wait()]

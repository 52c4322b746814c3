"""Builds modules on a worker in the order in which a thread asks for them.

Calls may start in any order, and a seeded worker would then draw other weights in each run.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from gradwire._worker import worker
from gradwire.nn._placement import place
from gradwire.rpc._calls import remote
from gradwire.rpc._contexts import outside_context
from gradwire.rpc._rref import RRef


class _LastBuilt(threading.local):
    """The module that this thread last asked each worker to build."""

    def __init__(self) -> None:
        self.by_owner = weakref.WeakValueDictionary[str, RRef[Module]]()


_last_built = _LastBuilt()


def build_ordered(owner: str, *arguments: object) -> RRef[Module]:
    previous = _last_built.by_owner.get(owner)
    if previous is not None and previous._handle.worker() is not worker():
        previous = None  # of a job that has ended
    with outside_context():
        # No timeout, which would count the wait for the others. Each use has its own.
        built = _last_built.by_owner[owner] = remote(
            owner, _build, (previous, *arguments), timeout=0
        )
    return built


def _build(
    previous: RRef[Module] | None,
    factory: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: str,
) -> Module:
    if previous is not None:
        with contextlib.suppress(Exception):  # its own users get the error
            previous.local_value()
    module = factory(*args, **kwargs)
    if not isinstance(module, Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but got {type(module)}"
        )
    place(module, device)
    return module

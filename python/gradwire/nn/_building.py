"""Builds modules on a worker in the order in which a thread asks for them.

Calls may start in any order, and a seeded worker would then deal out other weights in each run.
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


class _Latest(threading.local):
    def __init__(self) -> None:
        self.by_owner = weakref.WeakValueDictionary[str, RRef[Module]]()


_latest = _Latest()


def build_ordered(owner: str, *recipe: object) -> RRef[Module]:
    previous = _latest.by_owner.get(owner)
    if previous is not None and previous._handle.worker() is not worker():
        previous = None  # of a job that has ended
    with outside_context():
        # No timeout, which would count the wait for the others. Each use has its own.
        built = _latest.by_owner[owner] = remote(owner, _build, (previous, *recipe), timeout=0)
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

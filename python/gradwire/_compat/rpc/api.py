"""Replaces `torch.distributed.rpc.api`, with the private names that libraries rely on."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from gradwire import _worker
from gradwire._compat.rpc import _joining
from gradwire._compat.rpc.constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from gradwire._exceptions import CallTimeout
from gradwire._extension import native
from gradwire._worker import WorkerInfo, worker
from gradwire.rpc import _membership
from gradwire.rpc._calls import remote, rpc_async, rpc_sync
from gradwire.rpc._collectives import all_gather, barrier
from gradwire.rpc._membership import shutdown
from gradwire.rpc._rref import RRef

__all__ = [
    "AllGatherStates",
    "PyRRef",
    "RRef",
    "RpcAgent",
    "TensorPipeAgent",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_set_rpc_timeout",
    "barrier",
    "get_rpc_timeout",
    "get_worker_info",
    "method_factory",
    "new_method",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
T = TypeVar("T")

PyRRef = RRef
GenericWithOneTypeVar = Generic[T]  # type: ignore[index]


def method_factory(method_name: str, docstring: str) -> Callable[..., Any]:
    """A function that calls that method of `RRef`, for use as a method of a subclass."""

    def method(rref: RRef[Any], *args: Any, **kwargs: Any) -> Any:
        return getattr(RRef, method_name)(rref, *args, **kwargs)

    method.__doc__ = docstring
    return method


# PyTorch exports the variable of the loop in which it makes the methods, of which this is the last.
new_method = RRef.to_here


class AllGatherStates:
    """What a library needs to keep for an all-gather of its own."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


class RpcAgent:
    """The part of PyTorch's agent that describes the group."""

    def __init__(self, here: native.Worker) -> None:
        self._worker = here

    @property
    def is_static_group(self) -> bool:
        return not self._worker.is_dynamic()

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        here = self._worker
        return WorkerInfo(*(here.identity() if worker is None else here.find(worker)))

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [WorkerInfo(*member) for member in self._worker.members()]

    def _get_device_map(self, worker: WorkerInfo) -> dict[torch.device, torch.device]:
        return dict(_joining.options_in_use.device_maps.get(worker.name, {}))


class TensorPipeAgent(RpcAgent):
    """The class of the current agent, since TensorPipe's name here means gradwire."""


def _is_current_rpc_agent_set() -> bool:
    return _worker.current is not None


def _get_current_rpc_agent() -> TensorPipeAgent:
    return TensorPipeAgent(worker())


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """That worker's name and rank, or this one's."""
    worker()
    try:
        return _membership.get_worker_info(worker_name)
    except RuntimeError as error:
        raise RuntimeError(f"could not find destination: {error}") from None


def get_rpc_timeout() -> float:
    """The timeout, in seconds, of calls that have none of their own."""
    return worker().get_timeout()


def _set_rpc_timeout(timeout: float) -> None:
    worker().set_timeout(timeout)


def _require_initialized(func: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        worker()
        return func(*args, **kwargs)

    return checked


def _all_gather(
    obj: T, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, T]:
    try:
        return all_gather(obj, worker_names or None, timeout)
    except CallTimeout as error:
        seconds = get_rpc_timeout() if timeout == UNSET_RPC_TIMEOUT else timeout
        message = f"timed out in _all_gather after {seconds:.2f} seconds: {error}"
        raise CallTimeout(message, error.worker) from None


def _barrier(worker_names: Iterable[str]) -> None:
    barrier(list(worker_names) or None)


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    barrier(timeout=timeout)

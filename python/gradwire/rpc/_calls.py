"""The three ways to call a function on a worker."""

import functools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar, overload

import torch

from gradwire._torch.futures import mark_async_execution
from gradwire._worker import WorkerInfo, worker
from gradwire.rpc._future import Future
from gradwire.rpc._rref import DEFAULT_TIMEOUT, RRef, wrap_handle

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

To = str | int | WorkerInfo
_Args = Iterable[Any] | None
_Kwargs = Mapping[str, Any] | None
# A function that answers later. Its caller gets the answer.
_Deferred = Callable[..., Coroutine[Any, Any, T] | torch.futures.Future[T]]


@overload
def rpc_sync(
    to: To, func: _Deferred[T], args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> T: ...
@overload
def rpc_sync(
    to: To, func: Callable[..., T], args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> T: ...
@overload
def rpc_sync(
    to: To, func: str, args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> Any: ...
def rpc_sync(
    to: To,
    func: Callable[..., Any] | str,
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on the worker `to`, at most once, and returns its result.

    `func` may be the name under which that worker, in C++ or Python, has defined a function.
    Raises what the function raises, CallTimeout after `timeout` seconds (0 for never; by default
    the worker's `rpc_timeout`), or WorkerLost.
    """
    return worker().call(to, func, args, kwargs, timeout)


@overload
def rpc_async(
    to: To, func: _Deferred[T], args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> Future[T]: ...
@overload
def rpc_async(
    to: To, func: Callable[..., T], args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> Future[T]: ...
@overload
def rpc_async(
    to: To, func: str, args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> Future[Any]: ...
def rpc_async(
    to: To,
    func: Callable[..., Any] | str,
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Future[Any]:
    """Like `rpc_sync`, but returns a future at once. Later changes to `args` do not arrive."""
    future: Future[Any] = Future()
    future._completion = worker().call_async(to, func, args, kwargs, timeout, future)
    return future


@overload
def remote(
    to: To, func: _Deferred[T], args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> RRef[T]: ...
@overload
def remote(
    to: To, func: Callable[..., T], args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> RRef[T]: ...
@overload
def remote(
    to: To, func: str, args: _Args = ..., kwargs: _Kwargs = ..., timeout: float = ...
) -> RRef[Any]: ...
def remote(
    to: To,
    func: Callable[..., Any] | str,
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays on `to`, and this returns a reference to it."""
    return wrap_handle(worker().remote(to, func, args, kwargs, timeout))


def async_execution(fn: F) -> F:
    """Marks a function that returns a future: the caller gets the future's result, and no thread
    waits for it. Put it below `staticmethod` or `classmethod`.
    """

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    mark_async_execution(marked, fn)
    return marked  # type: ignore[return-value]

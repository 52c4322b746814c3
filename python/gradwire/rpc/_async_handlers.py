"""Functions that answer later: those marked `async_execution`, and `async def`."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import torch

from gradwire import _worker
from gradwire._extension import native
from gradwire._serialization.exceptions import as_runtime_error
from gradwire._torch.futures import NativeFuture


def finish_later(pending: object, invocation: native.Invocation) -> None:
    """Ends `invocation` with the outcome of what its function returned."""
    scope = native.Scope.current()
    if isinstance(pending, Coroutine):
        _loop.start(_InScope(_await(pending, invocation), scope))
    elif isinstance(pending, NativeFuture):

        def finish(done: Any) -> None:
            try:
                invocation.finish(done.value())
            except BaseException as error:
                invocation.fail(as_runtime_error(error))
                if isinstance(error, KeyboardInterrupt):
                    raise  # it is meant for the thread that completed the future

        pending.add_done_callback(functools.partial(scope.run, finish))
    else:
        raise RuntimeError(
            "Functions decorated with @rpc.async_function must return a torch.futures.Future "
            f"object, but this async_execution function returned {type(pending).__name__}"
        )


async def _await(coroutine: Coroutine[Any, Any, Any], invocation: native.Invocation) -> None:
    try:
        invocation.finish(await coroutine)
    except BaseException as error:
        invocation.fail(error)


class _InScope(Coroutine[Any, Any, Any]):
    """A coroutine wrapper that restores its own context and grad mode each time it resumes."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], scope: native.Scope) -> None:
        self._coroutine = coroutine
        self._scope = scope
        self._settings = native.TaskSettings()

    def send(self, value: Any) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._coroutine.throw, *error)

    def close(self) -> None:
        self._resume(self._coroutine.close)

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("only a task can run this coroutine")

    def _resume(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return self._settings.run(self._scope.run, self._step, step, arguments)

    def _step(self, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with torch.set_grad_enabled(self._scope.grad_enabled):
            try:
                return step(*arguments)
            finally:
                self._scope = native.Scope.current()


class _Loop:
    """The one event loop of all `async def` functions, so that they can use the same locks.

    Its thread starts with the first of them.
    """

    _loop: asyncio.AbstractEventLoop | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        _worker.after_shutdown.append(self._stop)

    def start(self, coroutine: _InScope) -> None:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_task_factory(_make_task)
                threading.Thread(
                    target=_run, args=(self._loop,), name="gradwire-asyncio", daemon=True
                ).start()
            self._loop.call_soon_threadsafe(self._spawn, coroutine)

    def _spawn(self, coroutine: _InScope) -> None:
        task = asyncio.get_running_loop().create_task(coroutine)
        self._tasks.add(task)  # the loop holds its tasks only weakly
        task.add_done_callback(self._tasks.discard)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._loop = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def _stop(self) -> None:
        with self._lock:
            if self._loop is not None:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._loop = None


def _make_task(
    loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> asyncio.Task[Any]:
    """A task inherits the scope of the code that creates it."""
    if not isinstance(coroutine, _InScope):
        coroutine = _InScope(coroutine, native.Scope.current())
    return asyncio.Task(coroutine, loop=loop, **options)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    if unfinished := asyncio.all_tasks(loop):
        for task in unfinished:
            task.cancel()
        loop.run_until_complete(asyncio.wait(unfinished))
    loop.close()


_loop = _Loop()

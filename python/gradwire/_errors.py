"""Exceptions on their way between workers."""

import builtins
import copyreg
import functools
import inspect
import os
import pickle
import traceback
import types
from typing import Any

import torch

from gradwire._exceptions import CallTimeout, RemoteTraceback, WorkerLost
from gradwire._extension import native
from gradwire._pickling import dumps_by_value

_TRACEBACK_FOLLOWS = "\n\n"


def describe_error(error: BaseException, function: object) -> tuple[bytes, bytes]:
    """The text with the traceback, and what `rebuild_error` needs to make `error` again."""
    text = _text_of(error) or type(error).__name__
    message = text + _TRACEBACK_FOLLOWS + "".join(traceback.format_exception(error)).rstrip()
    kind = getattr(type(error), "_gradwire_original", type(error))
    widen = kind is not type(error) or _torch_raises_runtime_error(kind, function)
    try:
        recipe = dumps_by_value((os.getpid(), text, kind, widen, _parts_of(error, kind)))
    except Exception:
        recipe = b""
    return message.encode(errors="backslashreplace"), recipe


def rebuild_error(
    kind: native.FailureKind, message: str, worker: str, recipe: bytes
) -> BaseException:
    if kind == native.FailureKind.TIMEOUT:
        return CallTimeout(message, worker)
    if kind == native.FailureKind.LOST:
        return WorkerLost(message, worker)
    try:
        process, text, cls, widen, parts = pickle.loads(recipe)
        original = _assemble(cls, widen and kind != native.FailureKind.BACKWARD, parts)
    except Exception:
        return RuntimeError(message)
    original.__cause__ = RemoteTraceback(message)
    if kind == native.FailureKind.BACKWARD:
        # Ctrl-C reaches the root in the middle of its part.
        if process == os.getpid() and not isinstance(original, Exception):
            return original
        error = RuntimeError(message.partition(text + _TRACEBACK_FOLLOWS)[0] + text)
        error.__cause__ = original
        return error
    # SystemExit and its like must not end the caller.
    return original if isinstance(original, Exception) else RuntimeError(message)


def as_runtime_error(error: BaseException) -> BaseException:
    """A copy that is a RuntimeError too, for where PyTorch raises one whatever the cause."""
    if isinstance(error, RuntimeError) or not isinstance(error, Exception):
        return error
    try:
        copy = _assemble(type(error), True, _parts_of(error, type(error)))
    except Exception:
        return error
    copy.__cause__, copy.__context__ = error.__cause__, error.__context__
    return copy.with_traceback(error.__traceback__)


def missing_function(name: str, error: BaseException) -> None:
    """Raises the error for a function that this worker could not look up."""
    kind = type(error) if isinstance(error, (AttributeError, ImportError)) else RuntimeError
    raise _widened(kind)(
        f"cannot find the function {name}: {error}. The RPC pickler does not serialize functions "
        "that have a name; define it on both workers, in a module that both can import"
    ) from error


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _torch_raises_runtime_error(kind: type[BaseException], function: object) -> bool:
    """PyTorch keeps the type only of Python's exceptions that it can make from one string."""
    if isinstance(function, torch.jit.ScriptFunction):
        return True
    if isinstance(function, types.BuiltinFunctionType):
        if (function.__module__ or "").partition(".")[0] == "torch":
            return True
    if not inspect.isfunction(kind.__init__):
        return issubclass(kind, UnicodeError) and kind is not UnicodeError or _is_group(kind)
    try:
        inspect.signature(kind.__init__).bind(None, "")
    except TypeError:
        return True
    return False


def _is_group(kind: type[BaseException]) -> bool:
    return issubclass(kind, getattr(builtins, "BaseExceptionGroup", ()))


@functools.lru_cache(maxsize=256)
def _widened(kind: type[BaseException]) -> type[BaseException]:
    if issubclass(kind, RuntimeError) or not issubclass(kind, Exception):
        return kind
    namespace = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    bases = (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    return type(kind.__name__, bases, {**namespace, "_gradwire_original": kind})


def _builtin_base(kind: type[BaseException]) -> type[BaseException]:
    return next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins"
        and issubclass(base, BaseException)
        and "_gradwire_original" not in vars(base)
    )


def _survives(value: object) -> bool:
    try:
        pickle.loads(dumps_by_value(value))
    except Exception:
        return False
    return True


def _parts_of(error: BaseException, kind: type[BaseException]) -> tuple[Any, ...]:
    """Takes `error` apart without its own constructor, whose parameters may be anything."""
    base_arguments, *state = _builtin_base(kind).__reduce__(error)[1:]
    attributes = {**vars(error), **(state[0] if state else {})}
    for name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
        if hasattr(error, name):
            attributes[name] = getattr(error, name)
    if isinstance(error, (AttributeError, NameError)):
        attributes["name"] = error.name
    attributes["args"] = error.args
    if not _survives(error.args):
        base_arguments = attributes["args"] = (_text_of(error),)
    return base_arguments, {name: item for name, item in attributes.items() if _survives(item)}


def _assemble(kind: type[BaseException], widen: bool, parts: tuple[Any, ...]) -> BaseException:
    base_arguments, attributes = parts
    base = _builtin_base(kind)
    error = base.__new__(_widened(kind) if widen else kind, *base_arguments)
    base.__init__(error, *base_arguments)
    for name, item in attributes.items():
        object.__setattr__(error, name, item)
    str(error)  # raises if its text needs an attribute that could not come
    return error

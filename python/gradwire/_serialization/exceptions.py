"""Encodes an exception for another worker, and rebuilds it there."""

import builtins
import inspect
import os
import pickle
import re
import traceback
import types

from gradwire._exceptions import CallTimeout, RemoteTraceback, WorkerLost
from gradwire._extension import native
from gradwire._serialization.exception_state import (
    assemble,
    original_type,
    parts_of,
    picklable_parts_of,
    text_of,
    with_runtime_error_base,
)
from gradwire._serialization.fingerprints import MAIN_NAMES
from gradwire._serialization.pickling import dumps_by_value
from gradwire._torch.reducers import SCRIPT_TYPES

_TRACEBACK_FOLLOWS = "\n\n"
# What the traceback module prints for a `str` that raised.
_FAILED_STR = re.compile(r"<\w+ str\(\) failed>|<unprintable \w+ object>")


def describe_error(error: BaseException, function: object) -> tuple[bytes, bytes]:
    """The text with the traceback, and what `rebuild_error` needs to make `error` again."""
    text = text_of(error) or type(error).__name__
    message = text + _TRACEBACK_FOLLOWS + _traceback_of(error)
    kind = original_type(error)
    add_runtime_base = kind is not type(error) or _torch_raises_runtime_error(kind, function)
    try:
        pickled = dumps_by_value(
            (os.getpid(), text, kind, add_runtime_base, picklable_parts_of(error))
        )
    except Exception:
        pickled = b""
    return message.encode(errors="backslashreplace"), pickled


def _traceback_of(error: BaseException) -> str:
    """The traceback module takes Ctrl-C for a `str` that raised, but that would raise again."""
    text = "".join(traceback.format_exception(error))
    failed = len(_FAILED_STR.findall(text))
    if failed and len(_FAILED_STR.findall("".join(traceback.format_exception(error)))) < failed:
        raise KeyboardInterrupt
    return text.rstrip()


def rebuild_error(
    kind: native.FailureKind, message: str, worker: str, pickled: bytes
) -> BaseException:
    if kind == native.FailureKind.TIMEOUT:
        return CallTimeout(message, worker)
    if kind == native.FailureKind.LOST:
        return WorkerLost(message, worker)
    try:
        process, text, cls, add_runtime_base, parts = pickle.loads(pickled)
        original = assemble(cls, add_runtime_base and kind != native.FailureKind.BACKWARD, parts)
        if text != type(original).__name__:
            str(original)  # raises if it needs a part that could not come
    except Exception:
        return RuntimeError(message)
    object.__setattr__(original, "__cause__", RemoteTraceback(message))  # it may be frozen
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
        copy = assemble(type(error), True, parts_of(error))
    except Exception:
        return error
    for name in ("__cause__", "__context__", "__suppress_context__", "__traceback__"):
        object.__setattr__(copy, name, getattr(error, name))
    return copy


def missing_function(name: str, error: BaseException) -> None:
    """Raises the error for a function that this worker could not look up."""
    kind = type(error) if isinstance(error, (AttributeError, ImportError)) else RuntimeError
    if name.partition(":")[0] in MAIN_NAMES:
        raise with_runtime_error_base(kind)(
            f"cannot find the function {name}: {error}. This worker was expected to have it, since "
            "it runs the same script or another version of Python; define it there before init_rpc"
        ) from error
    raise with_runtime_error_base(kind)(
        f"cannot find the function {name}: {error}. The RPC pickler does not serialize functions "
        "that have a name; define it on both workers, in a module that both can import"
    ) from error


def _torch_raises_runtime_error(kind: type[BaseException], function: object) -> bool:
    """PyTorch keeps the type only of Python's exceptions that it can make from one string."""
    if isinstance(function, SCRIPT_TYPES):
        return True
    is_builtin = isinstance(function, types.BuiltinFunctionType)
    if is_builtin and (function.__module__ or "").partition(".")[0] == "torch":
        return True
    if not inspect.isfunction(kind.__init__):
        return (issubclass(kind, UnicodeError) and kind is not UnicodeError) or _is_group(kind)
    try:
        inspect.signature(kind.__init__).bind(None, "")
    except TypeError:
        return True
    return False


def _is_group(kind: type[BaseException]) -> bool:
    return issubclass(kind, getattr(builtins, "BaseExceptionGroup", ()))

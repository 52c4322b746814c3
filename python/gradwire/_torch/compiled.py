"""Sends what `torch.compile` gives as the code and the options, for the receiver to compile."""

import functools
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

_MOST_KEPT = 128

# Compiled functions by what was sent, oldest first. A lock might be held at a fork, so each
# change is one operation, which the GIL makes atomic.
_kept = OrderedDict[object, Callable[..., Any]]()


def is_compiler(obj: object) -> bool:
    """Whether `obj` is what a compiled function or module holds its options in."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return type(obj) is getattr(dynamo, "OptimizeContext", None)


def reduce_compiler(compiler: Any) -> Any:
    """Its own reduction drops `fullgraph`, and takes much of the compiler along."""
    options = {
        "nopython": compiler.fullgraph,
        "dynamic": compiler._dynamic,
        "error_on_graph_break": compiler.error_on_graph_break,
        "guard_filter_fn": getattr(compiler._hooks, "guard_filter_fn", None),
        # Only later releases have these.
        "dynamic_shapes": getattr(compiler, "_dynamic_shapes", None),
        "isolate_recompiles": getattr(compiler, "_isolate_recompiles_id", -1) >= 0 or None,
    }
    backend = compiler.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        if (limit := getattr(backend, "_recompile_limit", None)) is not None:
            options["recompile_limit"] = limit
        backend = backend._torchdynamo_orig_backend
    given = {name: value for name, value in options.items() if value is not None}
    return _load_compiler, (cloudpickle.dumps((backend, given)),)


def reduce_compiled(function: object, digest_of: Callable[[object], bytes | None]) -> Any:
    """As `Pickler.reducer_override`, for what `torch.compile` or `compiler.disable` gave.

    `digest_of` gives equal digests for values that would arrive the same, or None.
    """
    if not isinstance(function, types.FunctionType):
        return NotImplemented
    # Another decorator on top has copied the attributes of the function, but not its globals.
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return NotImplemented
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    original = getattr(function, "_torchdynamo_orig_callable", None)
    if original is None or "self" not in cells:
        return NotImplemented
    parts = cells["self"].cell_contents, original
    return _compile, (*parts, digest_of(parts))


@functools.lru_cache(maxsize=_MOST_KEPT)
def _load_compiler(pickled: bytes) -> Any:
    backend, options = pickle.loads(pickled)
    return torch._dynamo.optimize(backend, **options)


def _compile(compiler: Any, function: Callable[..., Any], digest: bytes | None) -> Any:
    """A function that came by value is new in each call, and would be compiled each time."""
    if digest is None:
        return compiler(function)
    key = digest, getattr(function, "__code__", None)
    if (compiled := _kept.get(key)) is None:
        compiled = _kept.setdefault(key, compiler(function))
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
    return compiled

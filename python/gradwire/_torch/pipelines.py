"""The patches of torch that keep a pipeline's items apart. They last while any pipeline runs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from gradwire._extension import native

# For each module of a split model, that model.
_models = weakref.WeakKeyDictionary[Module, "weakref.ref[Module]"]()
_PLAIN = (bool, int, float, str)
_MISSING = object()

_lock = threading.RLock()  # a pipeline may be finalized wherever garbage is collected
_patches = contextlib.ExitStack()
_pipelines = 0


def note_split(model: Module) -> None:
    _models.update(dict.fromkeys(model.modules(), weakref.ref(model)))


def trains_local_buffers() -> bool:
    """Whether a split model may write tensors on the driver, where no write is seen."""
    return any(
        module.training and buffer is not None and native.owner_of(buffer) is None
        for module in list(_models)
        for buffer in module._buffers.values()
    )


@contextlib.contextmanager
def patched_for_pipeline() -> Iterator[None]:
    global _pipelines
    with _lock:
        if _pipelines == 0:
            _patch(torch.autograd, "_engine_run_backward", _taking_turn)
            _patch(torch.random, "default_generator", _ThreadGenerator)
            _patch(Module, "__setattr__", _announcing_changes)
        _pipelines += 1
    try:
        yield
    finally:
        with _lock:
            _pipelines -= 1
            if _pipelines == 0:
                _patches.close()


def _patch(holder: object, name: str, wrap: Callable[[Any], object]) -> None:
    original = getattr(holder, name)
    setattr(holder, name, wrap(original))
    _patches.callback(setattr, holder, name, original)


def _taking_turn(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            native.before_backward()
        return run_backward(*args, **kwargs)

    return run


class _ThreadGenerator:
    """Gives `manual_seed`, `get_rng_state` and so checkpoints the generator of the running item."""

    def __init__(self, default: torch.Generator) -> None:
        self._default = default

    def __getattr__(self, name: str) -> Any:
        return getattr(native.item_generator() or self._default, name)


def _announcing_changes(set_attribute: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_attribute)
    def run(module: Module, name: str, value: object) -> None:
        if module in _models and not _holds(module, name, value):
            if native.is_in_item():
                native.before_change(f"the attribute '{name}' of a {type(module).__name__}")
            elif (model := _models[module]()) is not None:
                for parameter in model.parameters():
                    if native.owner_of(parameter):
                        native.before_write(parameter)  # which stands for the whole model
                        break
        set_attribute(module, name, value)

    return run


def _holds(module: Module, name: str, value: object) -> bool:
    held = getattr(module, name, _MISSING)
    return held is value or (type(held) is type(value) and type(held) in _PLAIN and held == value)

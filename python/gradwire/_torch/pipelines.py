"""The patches of torch that keep a pipeline's items apart. They last while any pipeline runs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire._extension import native
from gradwire._torch.remote_tensor import RemoteTensor

# For each module of a split model, that model.
_models = weakref.WeakKeyDictionary[Module, "weakref.ref[Module]"]()
_PLAIN = (bool, int, float, str)
_MISSING = object()

_lock = threading.RLock()  # a pipeline may be finalized wherever garbage is collected
_patches = contextlib.ExitStack()
_pipelines = 0
# Whether an item has run a backward pass since the first open pipeline began.
_items_learn = False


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
def patched_for_pipeline() -> Iterator[int]:
    """Gives the number of pipelines that were open before."""
    global _pipelines, _items_learn
    with _lock:
        if _pipelines == 0:
            _items_learn = False
            _patch(torch.autograd, "_engine_run_backward", _taking_turn)
            _patch(torch.random, "default_generator", _ThreadGenerator)
            for name in ("__setattr__", "register_buffer", "register_parameter"):
                _patch(Module, name, _announcing_changes)
            for kind in (Parameter, RemoteTensor):
                _patch(kind, "grad", _in_turn)
            _patches.enter_context(register_optimizer_step_pre_hook(_announce_local_step))
        depth = _pipelines
        _pipelines += 1
    try:
        yield depth
    finally:
        with _lock:
            _pipelines -= 1
            if _pipelines == 0:
                _patches.close()


def _patch(holder: object, name: str, wrap: Callable[[Any], object]) -> None:
    original = getattr(holder, name)
    if name in vars(holder):
        _patches.callback(setattr, holder, name, original)
    else:
        _patches.callback(delattr, holder, name)
    setattr(holder, name, wrap(original))


def _taking_turn(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        global _items_learn
        if kwargs.get("accumulate_grad") and native.is_in_item():
            _items_learn = True
            native.before_backward()
        return run_backward(*args, **kwargs)

    return run


def _in_turn(attribute: Any) -> property:
    def using(method: Callable[..., Any]) -> Callable[..., Any]:
        def use(*arguments: object) -> Any:
            if native.is_in_item():
                native.take_turn()
            return method(*arguments)

        return use

    return property(using(attribute.__get__), using(attribute.__set__), using(attribute.__delete__))


def _announce_local_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """No read of a tensor on the driver is seen. But the loop may train a model of its own."""
    stepped = (each for group in optimizer.param_groups for each in group["params"])
    tensors = (each for each in stepped if isinstance(each, torch.Tensor))
    if not (local := {id(each) for each in tensors if native.owner_of(each) is None}):
        return
    models = {model for each in list(_models.values()) if (model := each()) is not None}
    if _items_learn or any(id(each) in local for model in models for each in model.parameters()):
        native.before_change("a parameter on the driver")


class _ThreadGenerator:
    """Gives `manual_seed`, `get_rng_state` and so checkpoints the generator of the running item."""

    def __init__(self, default: torch.Generator) -> None:
        self._default = default

    def __getattr__(self, name: str) -> Any:
        return getattr(native.item_generator() or self._default, name)


def _announcing_changes(set_attribute: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_attribute)
    def run(module: Module, name: str, *args: object, **kwargs: object) -> None:
        if module in _models and not (args and _holds(module, name, args[0])):
            if native.is_in_item():
                native.before_change(f"the attribute '{name}' of a {type(module).__name__}")
            elif (model := _models[module]()) is not None:
                for parameter in model.parameters():
                    if native.owner_of(parameter):
                        native.before_write(parameter)  # which stands for the whole model
                        break
        set_attribute(module, name, *args, **kwargs)

    return run


def _holds(module: Module, name: str, value: object) -> bool:
    held = getattr(module, name, _MISSING)
    return held is value or (type(held) is type(value) and type(held) in _PLAIN and held == value)

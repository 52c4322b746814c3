"""Stops a loop whose optimizer was made from `parent.parameters()`, which lacks remote weights."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from gradwire import _worker
from gradwire._extension import native
from gradwire._torch.optimizers import hook_all_steps
from gradwire._torch.tensors import is_dtensor
from gradwire.nn._tree import ModuleHandle, listed_parents
from gradwire.rpc._rref import RRef

# The sum of each trainable parameter, or None for one without data.
_Sums = list[complex | None]
# A module's own sums, and a snapshot of each RemoteModule inside it, by name.
_Snapshot = tuple[_Sums, dict[str, "_Snapshot"]]

# For each optimizer: the remote weights after its first step, by the id of their handle, or None
# once it has passed. Another optimizer may step after this one, so the check is at the second step.
_first_step = weakref.WeakKeyDictionary[Optimizer, dict[int, _Snapshot] | None]()


def watch_optimizers() -> None:
    hook_all_steps(_after_step)


def _after_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _worker.current is None:
        return
    before = _first_step.get(optimizer, {})
    if before is None or native.is_stepping():
        return
    handles = _handles_beside(optimizer)
    if optimizer not in _first_step and handles:
        _first_step[optimizer] = {id(each): each._on_owner(_snapshot) for each in handles}
        return
    for handle, name in handles.items():
        if id(handle) in before and handle._on_owner(_is_untrained, before[id(handle)]):
            raise RuntimeError(
                f"this {type(optimizer).__name__} optimizer has a module's local parameters, "
                f"but no optimizer trains its RemoteModule '{name}', since parameters() leaves "
                "remote weights out. Use DistributedOptimizer("
                f"{type(optimizer).__name__}, parameter_rrefs(module), ...), or freeze the remote "
                "module with requires_grad_(False)"
            )
    _first_step[optimizer] = None


def _handles_beside(optimizer: Optimizer) -> dict[ModuleHandle, str]:
    """The handles, with their names, in the modules whose local parameters `optimizer` has."""
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    handles = {}
    for parent in listed_parents():
        local = list(parent.parameters())
        # If all are frozen, only the remote weights were meant to learn.
        expected = [each for each in local if each.requires_grad] or local
        if expected and held.issuperset(map(id, expected)):
            handles.update({handle: name for name, handle in _handles_in(parent).items()})
    return handles


def _handles_in(module: Module) -> dict[str, ModuleHandle]:
    """Leaves out the handles from a job that has ended."""
    return {
        name: each
        for name, each in module.named_modules()
        if isinstance(each, ModuleHandle) and each.module_rref._handle.worker() is _worker.current
    }


def _trainable(module: Module) -> list[torch.nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and not torch.nn.parameter.is_lazy(p)]


def _sums(module: Module) -> _Sums:
    # The sum of a DTensor is a collective, in which the other ranks would take no part.
    parameters: list[Any] = _trainable(module)
    tensors = [p.detach().to_local() if is_dtensor(p) else p.detach() for p in parameters]
    return [None if tensor.is_meta else tensor.sum().item() for tensor in tensors]


def _snapshot(rref: RRef[Module]) -> _Snapshot:
    module = rref.local_value()
    nested = {name: each._on_owner(_snapshot) for name, each in _handles_in(module).items()}
    return _sums(module), nested


def _is_untrained(rref: RRef[Module], before: _Snapshot) -> bool:
    """Whether the module, or one nested in it, is unchanged and has no optimizer on its owner."""
    module = rref.local_value()
    sums, nested = before
    if sums and None not in sums and _sums(module) == sums and not _has_optimizer(module):
        return True
    handles = _handles_in(module).items()
    return any(h._on_owner(_is_untrained, nested[name]) for name, h in handles if name in nested)


def _has_optimizer(module: Module) -> bool:
    """Finds an optimizer that steps more rarely than the caller's."""
    wanted = set(map(id, _trainable(module)))
    # An instance refers to its class. `gc.get_objects` would also return the tuples that other
    # threads are still filling, and make those threads fail.
    referrers = gc.get_referrers(*set(_class_tree(Optimizer)))
    optimizers = [each for each in referrers if issubclass(type(each), Optimizer)]
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    return any(id(each) in wanted for group in groups for each in group["params"])


def _class_tree(base: type[Optimizer]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _class_tree(subclass)

"""Stops a loop whose optimizer was made from `parent.parameters()`, which lacks remote weights."""

import functools
import gc
import weakref
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwire._extension import native
from gradwire._nn.tree import ModuleHandle, listed_parents
from gradwire._rref import RRef

# The sum of each trainable parameter, or None for one without data.
_Sums = list[complex | None]

# For each optimizer: the sums of the remote weights after its first step, or None once it is
# cleared. Another optimizer may step after this one, so the verdict waits for the second step.
_first_step = weakref.WeakKeyDictionary[Optimizer, dict[int, _Sums] | None]()


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not listed_parents():
        return
    before = _first_step.get(optimizer, {})
    if before is None or native.is_stepping():
        return
    handles = _handles_beside(optimizer)
    if optimizer not in _first_step and handles:
        _first_step[optimizer] = {id(each): each._on_owner(_sums) for each in handles.values()}
        return
    for name, handle in handles.items():
        if id(handle) in before and handle._on_owner(_is_untrained, before[id(handle)]):
            raise RuntimeError(
                f"this {type(optimizer).__name__} optimizer trains a module's local parameters, "
                f"but no optimizer trains its RemoteModule '{name}', since parameters() leaves "
                "remote weights out. Use DistributedOptimizer("
                f"{type(optimizer).__name__}, parameter_rrefs(module), ...), or freeze the remote "
                "module with requires_grad_(False)"
            )
    _first_step[optimizer] = None


def _handles_beside(optimizer: Optimizer) -> dict[str, ModuleHandle]:
    """The handles in those modules of which `optimizer` has all the local, trainable parameters."""
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    handles = {}
    for parent in listed_parents():
        local = {id(each) for each in parent.parameters() if each.requires_grad}
        if local and local <= held:
            for name, each in parent.named_modules():
                if isinstance(each, ModuleHandle):
                    handles[name] = each
    return handles


def _trainable(rref: RRef[Module]) -> list[torch.nn.Parameter]:
    parameters = rref.local_value().parameters()
    return [p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p)]


def _sums(rref: RRef[Module]) -> _Sums:
    return [None if p.is_meta else p.detach().sum().item() for p in _trainable(rref)]


def _is_untrained(rref: RRef[Module], before: _Sums) -> bool:
    """Whether the weights are unchanged, and no optimizer here holds any of them."""
    if not before or None in before or _sums(rref) != before:
        return False
    wanted = set(map(id, _trainable(rref)))
    # An optimizer may step more rarely than the caller's, so look for it. This runs once.
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    return not any(id(each) in wanted for group in groups for each in group["params"])

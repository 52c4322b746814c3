"""Moves a module, and the tensors of its calls, between its owner's devices."""

import itertools
import weakref
from typing import Any

import torch
from torch.nn import Module

from gradwire._torch.modules import Convert, convert_own_tensors, convert_tensors
from gradwire._torch.trees import map_tensors
from gradwire.nn._tree import ModuleHandle
from gradwire.rpc._rref import RRef

# Every function here takes the device that the caller's handle knows of. That is out of date if
# another handle has moved the module since.
_moved = weakref.WeakKeyDictionary[Module, str]()


def device_of(module: Module, device: str) -> str:
    return _moved.get(module, device)


def convert(rref: RRef[Module], device: str, function: Convert, recurse: bool) -> str:
    """Returns the module's device afterwards."""
    module = rref.local_value()
    convert_tensors(module, function, recurse)
    _moved[module] = str(function(torch.empty(0, device=_moved.get(module, device))).device)
    return _moved[module]


def restore_device(module: Module, device: str) -> str:
    """Moves a module back to its device after a load has assigned CPU tensors to it."""
    device = _moved.get(module, device)
    if device != "meta":
        place(module, device)
    elif not all(tensor.is_meta for tensor in _tensors_of(module)):
        device = _moved[module] = "cpu"
    return device


def copy_device(rref: RRef[Module], duplicate: RRef[Module]) -> None:
    """A deep copy is on the device of its original."""
    if (module := rref.local_value()) in _moved:
        _moved[duplicate.local_value()] = _moved[module]


def place(module: Module, device: str) -> None:
    """Unlike `to`, this leaves the RemoteModules inside where they are."""
    indexed = torch.empty(0, device=device).device
    if all(tensor.device == indexed for tensor in _tensors_of(module)):
        return
    if not any(isinstance(each, ModuleHandle) for each in module.modules()):
        module.to(device)
        return
    convert_own_tensors(module, lambda tensor: tensor.to(device))
    for child in module.children():
        place(child, device)


def _tensors_of(module: Module) -> "itertools.chain[torch.Tensor]":
    return itertools.chain(module.parameters(), module.buffers())


def sent_to(device: str | torch.device, value: object, staying: tuple[str, ...]) -> Any:
    """A tensor that appears twice stays one, which attention's fast path asks about."""
    moved: dict[int, torch.Tensor] = {}

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor if str(tensor.device) in staying else tensor.to(device)
        return moved[id(tensor)]

    return map_tensors(once, value)

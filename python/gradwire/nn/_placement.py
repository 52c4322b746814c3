"""Runs and moves a module on its owner's device."""

import itertools
import weakref
from typing import Any

import torch
from torch.nn import Module

from gradwire._extension import native
from gradwire._torch.modules import Convert, convert_own_tensors, convert_tensors
from gradwire._torch.trees import map_tensors, tensors_in
from gradwire.nn._modes import Modes, in_modes
from gradwire.nn._tree import ModuleHandle
from gradwire.rpc._rref import RRef

# Every function here takes the device that the caller's handle knows of. That is out of date if
# another handle has moved the module since.
_moved = weakref.WeakKeyDictionary[Module, str]()


def forward(
    rref: RRef[Module],
    device: str,
    mapped: list[str] | None,
    modes: Modes | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`mapped` holds the devices from which the caller's device map takes a result back."""
    if modes is not None:
        with in_modes(modes):
            return forward(rref, device, mapped, None, args, kwargs)
    module = rref._handle.local_value()
    native.hold_parameters()  # also outside a context, no other trainer steps meanwhile
    device = _moved.get(module, device)
    if device == "cpu" or device == "meta":
        return module(*args, **kwargs)
    home = next((tensor.device for tensor in tensors_in((args, kwargs))), torch.device("cpu"))
    args, kwargs = _sent_to(device, (args, kwargs), staying=())
    return _sent_to(home, module(*args, **kwargs), staying=("cpu", "meta", *(mapped or ())))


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


def _sent_to(device: str | torch.device, value: object, staying: tuple[str, ...]) -> Any:
    """A tensor that appears twice stays one, which attention's fast path asks about."""
    moved: dict[int, torch.Tensor] = {}

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor if str(tensor.device) in staying else tensor.to(device)
        return moved[id(tensor)]

    return map_tensors(once, value)

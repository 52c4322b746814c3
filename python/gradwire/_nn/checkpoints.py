"""Saves and loads a module on its owner, under the keys that it has in the caller's tree."""

from collections import OrderedDict
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gradwire._errands import on_cpu
from gradwire._nn import placement
from gradwire._rref import RRef

State = dict[str, Any]

_ERRORS = "Error(s) in loading state_dict for "


def save(rref: RRef[Module], prefix: str) -> tuple[State, State]:
    """The state and its metadata."""
    state = rref.local_value().state_dict(prefix=prefix)
    return travelling(state), dict(getattr(state, "_metadata", {}))


def travelling(state: State) -> State:
    """On the CPU, and with a tied weight as one tensor, so that it arrives as one."""
    moved: dict[object, Any] = {}
    result = {}
    for key, value in state.items():
        identity = _identity_of(value)
        if identity not in moved:
            moved[identity] = value if is_lazy(value) else on_cpu(value)
        result[key] = moved[identity]
    return result


def load(
    rref: RRef[Module], device: str, prefix: str, state: State, metadata: State | None, assign: bool
) -> tuple[list[str], list[str], list[str], str]:
    """The missing keys, the unexpected ones, other errors, and the module's device afterwards."""
    module = top = rref.local_value()
    for name in reversed(prefix.split(".")[:-1]):
        child, top = top, Module()
        top._modules[name] = child
    whole = OrderedDict(state)
    if metadata is not None:
        whole._metadata = metadata  # type: ignore[attr-defined]
    try:
        missing, unexpected = top.load_state_dict(whole, strict=False, assign=assign)
    except RuntimeError as error:
        if not str(error).startswith(_ERRORS):
            raise
        return [], [], [str(error).partition("\n\t")[2]], device
    if assign:
        device = placement.settle(module, device)
    return missing, unexpected, [], device


def _identity_of(value: object) -> object:
    plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    if plain and isinstance(value, torch.Tensor) and not value.is_quantized and value.data_ptr():
        flags = value.is_conj(), value.is_neg()
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), flags
    return id(value)

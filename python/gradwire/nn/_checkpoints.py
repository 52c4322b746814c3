"""Saves and loads a module on its owner, under the keys that it has in the caller's tree."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gradwire._extension import native
from gradwire._torch.modules import Problems, State, load_under_prefix, metadata_of
from gradwire._torch.trees import on_cpu
from gradwire._worker import worker
from gradwire.nn._placement import restore_device
from gradwire.rpc._rref import RRef

# While an owner loads a module: the loads of the RemoteModules inside it. They wait until the owner
# has unlocked its parameters, since they may lead back to it.
postponed_loads = contextvars.ContextVar[list[Callable[[], Problems]] | None]("loads", default=None)


def save(rref: RRef[Module], prefix: str) -> tuple[State, State]:
    """The state and its metadata."""
    module = rref.local_value()
    native.hold_parameters()  # no other trainer steps until the reply has copied them
    state = module.state_dict(prefix=prefix)
    return to_cpu_state(state), metadata_of(state)


def to_cpu_state(state: State) -> State:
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
) -> tuple[Problems, str]:
    """Also returns the module's device afterwards."""
    module = rref.local_value()
    nested: list[Callable[[], Problems]] = []

    def load_here() -> Problems:
        before = postponed_loads.set(nested)
        try:
            return load_under_prefix(module, prefix, state, metadata, assign)
        finally:
            postponed_loads.reset(before)

    problems = worker().step(0, module.parameters(), load_here, native.Access.LOAD)
    for load_there in nested:
        for found, more in zip(problems, load_there(), strict=True):
            found += more
    if assign and not problems[2]:
        device = restore_device(module, device)
    return problems, device


def _identity_of(value: object) -> object:
    plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    if plain and isinstance(value, torch.Tensor) and not value.is_quantized and value.data_ptr():
        flags = value.is_conj(), value.is_neg()
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), flags
    return id(value)

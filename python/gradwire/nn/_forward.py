"""A call of a module on its owner, which brings back what the module changes in its arguments."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from gradwire._extension import native
from gradwire._serialization import pickling
from gradwire._serialization.changes import Snapshot, apply_changes
from gradwire._torch.trees import tensors_in
from gradwire.nn import _placement
from gradwire.nn._modes import Modes, current_modes, in_modes
from gradwire.rpc._future import Future
from gradwire.rpc._rref import DEFAULT_TIMEOUT, RRef

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The output; or else the output and the changes, pickled with indices in place of the arguments.
_Reply = tuple[Any, pickling.Pickled | None]

_CONSTANTS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, RRef}


class ForwardCall:
    """The caller's half of one call. It must be made and started while calls are recorded."""

    def __init__(
        self, rref: RRef[Module], device: str, mapped: list[str] | None, arguments: Arguments
    ) -> None:
        """`mapped` holds the devices from which the caller's device map takes a result back."""
        self._rref = rref
        self._modes = current_modes()
        self._originals: dict[int, Any] = {}
        sent: Arguments | pickling.Pickled = arguments
        if not _list_tensors((*arguments[0], *arguments[1].values()), self._originals):
            sent, self._originals = pickling.dumps_listing(arguments, rref._handle.owner_id())
        caller = rref._handle.worker().own_id()
        self._call = (rref, _serve, (rref, caller, device, mapped, self._modes, sent), None)

    def run(self) -> Any:
        return self._finish(self._rref._handle.worker().call(*self._call, DEFAULT_TIMEOUT))

    def start(self) -> Future[Any]:
        return self._rref._call_async(*self._call, DEFAULT_TIMEOUT)

    def finish(self, future: Future[_Reply]) -> Any:
        with in_modes(self._modes or (True, False)):
            return self._finish(future.value())

    def _finish(self, reply: _Reply) -> Any:
        output, pickled = reply
        if pickled is not None:
            output, changes = pickling.loads(*pickled, self._originals)
            apply_changes(changes, self._originals)
        return output


def _list_tensors(values: Iterable[object], tensors: dict[int, Any]) -> bool:
    """Numbers the tensors. False if `values` holds anything else that could change."""
    for value in values:
        if type(value) is torch.Tensor:
            tensors[len(tensors)] = value
        elif type(value) is tuple:
            if not _list_tensors(value, tensors):
                return False
        elif type(value) not in _CONSTANTS:
            return False
    return True


def _serve(
    rref: RRef[Module],
    caller: int,
    device: str,
    mapped: list[str] | None,
    modes: Modes | None,
    sent: Any,
) -> _Reply:
    module = rref._handle.local_value()
    native.hold_parameters()  # also outside a context, no other trainer steps meanwhile
    # Before the modes are entered, since an inference tensor has no version to show a write.
    call = _ServedCall(sent, _placement.device_of(module, device), mapped)
    if modes is None:
        return call.run(module, caller)
    with in_modes(modes):
        return call.run(module, caller)


class _ServedCall:
    """The owner's half of one call: copies of the arguments, on the module's device."""

    def __init__(self, sent: Any, device: str, mapped: list[str] | None) -> None:
        self._is_pickled = isinstance(sent[0], bytes)
        self._home: torch.device | None = None
        self._staying = ("cpu", "meta", *(mapped or ()))
        arguments, objects = pickling.loads_listing(*sent) if self._is_pickled else (sent, {})
        if device not in ("cpu", "meta"):
            inputs = list(tensors_in(arguments))
            self._home = inputs[0].device if inputs else torch.device("cpu")
            if self._is_pickled:  # loads again, since containers must stay the listed ones
                data, tensors, rrefs = sent
                wanted = set(map(id, inputs))
                moved = [each.to(device) if id(each) in wanted else each for each in tensors]
                arguments, objects = pickling.loads_listing(data, moved, rrefs)
            else:
                arguments = _placement.sent_to(device, arguments, staying=())
        self._args, self._kwargs = arguments
        if not self._is_pickled:
            _list_tensors((*self._args, *self._kwargs.values()), objects)
        self._snapshot = Snapshot(objects)

    def run(self, module: Module, caller: int) -> _Reply:
        output = module(*self._args, **self._kwargs)
        changes = self._snapshot.changes()
        if not changes and not self._is_pickled:
            return self._sent_home(output), None
        data, tensors, rrefs = pickling.dumps((output, changes), caller, self._snapshot.indices())
        return None, (data, self._sent_home(tensors), rrefs)

    def _sent_home(self, value: Any) -> Any:
        return value if self._home is None else _placement.sent_to(self._home, value, self._staying)

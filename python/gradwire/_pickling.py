"""Pickles the values that are not plain data. Tensors and references stay outside the bytes."""

import functools
import io
import pickle
import sys
import threading
import types
from typing import Any

import cloudpickle
import torch

from gradwire._extension import native
from gradwire._rref import RRef
from gradwire._torch_objects import reduce_torch_object

_NEEDS_CLOUDPICKLE = (pickle.PicklingError, AttributeError, TypeError)


class _Loading(threading.local):
    tensors: list[torch.Tensor]
    rrefs: list[RRef[Any]]


_loading = _Loading()


class _Pickler(pickle.Pickler):
    # Without lists to put them in, tensors are pickled by value and references refuse.
    tensors: list[torch.Tensor] | None = None
    rrefs: list[RRef[Any]] | None = None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and self.tensors is not None:
            return _reduce_tensor(obj, self.tensors)
        if isinstance(obj, RRef) and self.rrefs is not None:
            self.rrefs.append(obj)
            return _take_rref, (len(self.rrefs) - 1,)
        return reduce_torch_object(obj)


class _CloudPickler(cloudpickle.Pickler, _Pickler):  # type: ignore[misc]
    """Sends by value only the functions and classes that have no name to be found under."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = _Pickler.reducer_override(self, obj)
        if reduced is not NotImplemented or _has_name(obj):
            return reduced
        return cloudpickle.Pickler.reducer_override(self, obj)


def dumps(value: object) -> tuple[bytes, list[torch.Tensor], list[RRef[Any]]]:
    tensors: list[torch.Tensor] = []
    rrefs: list[RRef[Any]] = []
    return _dump(value, tensors, rrefs), tensors, rrefs


def dumps_by_value(value: object) -> bytes:
    """For `pickle.loads`."""
    return _dump(value, None, None)


def loads(data: bytes, tensors: list[torch.Tensor], rrefs: list[RRef[Any]]) -> Any:
    outer = vars(_loading).copy()  # unpickling may make calls of its own
    _loading.tensors, _loading.rrefs = tensors, rrefs
    try:
        return pickle.loads(data)
    finally:
        vars(_loading).clear()
        vars(_loading).update(outer)


def _dump(
    value: object, tensors: list[torch.Tensor] | None, rrefs: list[RRef[Any]] | None
) -> bytes:
    def attempt(kind: type[_Pickler]) -> bytes:
        file = io.BytesIO()
        pickler = kind(file, pickle.HIGHEST_PROTOCOL)
        pickler.tensors, pickler.rrefs = tensors, rrefs
        pickler.dump(value)
        return file.getvalue()

    try:
        return attempt(_Pickler)
    except _NEEDS_CLOUDPICKLE:
        for taken in (tensors, rrefs):
            if taken:
                taken.clear()
    return attempt(_CloudPickler)


def _has_name(obj: object) -> bool:
    if not isinstance(obj, (type, types.FunctionType)):
        return False
    try:
        found = functools.reduce(getattr, obj.__qualname__.split("."), sys.modules[obj.__module__])
    except (KeyError, AttributeError):
        return False
    return found is obj  # type: ignore[comparison-overlap]


def _reduce_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # Its elements are in other tensors, which its own way of pickling knows.
        if tensor.requires_grad and native.current_context() and torch.is_grad_enabled():
            raise RuntimeError(
                f"cannot record the gradient of a {kind.__name__}, which has __torch_dispatch__; "
                "send the plain tensors inside it, or detach it"
            )
        return NotImplemented
    tensors.append(tensor)
    if kind is torch.Tensor:
        return _take_tensor, (len(tensors) - 1,)
    state = torch._utils._get_obj_state(tensor) or None
    return _take_subclass, (len(tensors) - 1, kind), state, None, None, _set_state


def _take_tensor(index: int) -> torch.Tensor:
    return _loading.tensors[index]


def _take_subclass(index: int, kind: type[torch.Tensor]) -> torch.Tensor:
    tensor = _loading.tensors[index]
    try:
        tensor.__class__ = kind  # keeps the tensor's place in the graph, leaf or not
    except TypeError:  # the subclass has slots
        if tensor.is_leaf:
            return torch.Tensor._make_subclass(kind, tensor, tensor.requires_grad)
        with torch.enable_grad():
            return tensor.as_subclass(kind)
    return tensor


def _set_state(tensor: torch.Tensor, state: object) -> None:
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)


def _take_rref(index: int) -> RRef[Any]:
    return _loading.rrefs[index]

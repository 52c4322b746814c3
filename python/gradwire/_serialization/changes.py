"""Finds what a function has changed in copies of objects, and changes the originals to match."""

import collections
import copyreg
import enum
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradwire._extension import native
from gradwire._serialization.pickling import Reference
from gradwire._torch.tensors import has_hooks

# A function to call with the original and then the other items.
_Edit = tuple[Any, ...]
# Compares an object with what it was, and gives the edits that make up the difference.
_Comparison = Callable[[], _Edit | None]
# An edit, after the index of its object.
Change = tuple[int, _Edit]

_IMMUTABLE = {str, bytes, tuple, frozenset, torch.dtype, torch.device, torch.Size}
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum)
_MISSING = object()


class Snapshot:
    """The shallow states of some objects, each of which has the index of its original."""

    def __init__(self, objects: Mapping[int, object]) -> None:
        self._objects = objects
        self._indices = {id(each): index for index, each in objects.items()}
        self._comparisons = [
            (index, comparison)
            for index in self._indices.values()
            for comparison in _watch(objects[index], self._indices)
        ]

    def changes(self) -> list[Change]:
        return [(index, edit) for index, compare in self._comparisons if (edit := compare())]

    def indices(self) -> dict[int, int]:
        """By id, the objects whose originals can stand for them in a reply."""
        return {
            key: index
            for key, index in self._indices.items()
            if not (isinstance(each := self._objects[index], torch.Tensor) and has_hooks(each))
        }


def apply_changes(changes: list[Change], originals: Mapping[int, object]) -> None:
    for index, (function, *arguments) in changes:
        function(originals[index], *arguments)


def _watch(value: Any, indices: Mapping[int, int]) -> Iterator[_Comparison]:
    if isinstance(value, torch.Tensor):
        yield _watch_tensor(value)
        return
    if type(value) in _IMMUTABLE or isinstance(value, (*_SHARED, Reference)):
        return
    if isinstance(value, (bytearray, getattr(sys.modules.get("numpy"), "ndarray", ()))):
        yield _watch_array(value)
        return
    if isinstance(value, (list, collections.deque)):
        yield _watch_sequence(value)
    elif isinstance(value, dict):
        yield _watch_dict(value)
    elif isinstance(value, set):
        yield _watch_set(value)
    if type(value) in (list, dict, set):
        return
    if hasattr(type(value), "__setstate__") and not isinstance(value, torch.nn.Module):
        yield _watch_state(value, indices)
    else:
        yield _watch_attributes(value)


def _watch_tensor(tensor: torch.Tensor) -> _Comparison:
    before, history = native.stamp_of(tensor), tensor.grad_fn

    def compare() -> _Edit | None:
        version, layout, _ = after = native.stamp_of(tensor)
        if after == before:
            return None
        is_recorded = tensor.grad_fn is not history and tensor.requires_grad
        if layout == before[1]:
            value = tensor.clone() if is_recorded else tensor.detach()
            return _write_tensor, value, is_recorded, version != before[0]
        if is_recorded:
            raise RuntimeError(
                "a RemoteModule changed the shape or strides of an argument that requires grad, "
                "which cannot be repeated on the caller's tensor. Use the out-of-place operator, "
                "such as unsqueeze for unsqueeze_"
            )
        return _replace_data, tensor.detach()

    return compare


def _write_tensor(
    original: torch.Tensor, value: torch.Tensor, is_recorded: bool, is_counted: bool
) -> None:
    with torch.set_grad_enabled(is_recorded and torch.is_grad_enabled()):
        (original if is_counted else original.data).copy_(value)


def _replace_data(original: torch.Tensor, value: torch.Tensor) -> None:
    original.data = value.to(original.device)


def _watch_array(array: Any) -> _Comparison:
    def contents() -> bytes:
        return bytes(array) if isinstance(array, bytearray) else array.tobytes()

    before = contents()
    return lambda: None if contents() == before else (_write_array, array.copy())


def _write_array(original: Any, value: Any) -> None:
    if isinstance(original, bytearray):
        original[:] = value
    elif not isinstance(original, pickle.PickleBuffer):  # the memory of an array, which is written
        original[...] = value


def _watch_sequence(sequence: Any) -> _Comparison:
    before = list(sequence)

    def compare() -> _Edit | None:
        after = list(sequence)
        if len(after) < len(before) or not all(map(operator.is_, before, after)):
            return _extend, after, True
        return (_extend, after[len(before) :], False) if len(after) > len(before) else None

    return compare


def _extend(original: Any, items: list[object], clear: bool) -> None:
    if clear:
        original.clear()
    original.extend(items)


def _watch_dict(mapping: dict[Any, Any]) -> _Comparison:
    before = dict(mapping.items())

    def compare() -> _Edit | None:
        after = dict(mapping.items())
        kept = [key for key in before if key in after]
        if not all(map(operator.is_, kept, after)):  # the order has changed
            return _update, list(before), after
        removed, changed = _difference(before, after)
        return (_update, removed, changed) if removed or changed else None

    return compare


def _difference(before: dict[Any, Any], after: dict[Any, Any]) -> tuple[list[Any], dict[Any, Any]]:
    """The keys that have gone, and the items that are new."""
    changed = {key: item for key, item in after.items() if before.get(key, _MISSING) is not item}
    return [key for key in before if key not in after], changed


def _update(original: dict[Any, Any], removed: list[Any], changed: dict[Any, Any]) -> None:
    for key in removed:
        original.pop(key, None)
    for key, item in changed.items():
        original[key] = item


def _watch_set(items: set[Any]) -> _Comparison:
    before = set(items)
    return lambda: None if items == before else (_update_set, before - items, items - before)


def _update_set(original: set[Any], removed: set[Any], added: set[Any]) -> None:
    original -= removed
    original |= added


def _attributes_of(value: object) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", ()))
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        if (item := getattr(value, name, _MISSING)) is not _MISSING:
            attributes[name] = item
    return attributes


def _watch_attributes(value: Any) -> _Comparison:
    before = _attributes_of(value)

    def compare() -> _Edit | None:
        removed, changed = _difference(before, _attributes_of(value))
        state = value.__getstate__() if changed and hasattr(value, "__getstate__") else None
        if isinstance(state, dict):  # it may leave out what cannot travel
            changed = {name: state[name] for name in changed if name in state}
        return (_set_attributes, removed, changed) if removed or changed else None

    return compare


def _set_attributes(original: object, removed: list[str], changed: dict[str, Any]) -> None:
    """Does not go through `__setattr__`, whose effects are among the changes already."""
    slots = copyreg._slotnames(type(original))  # type: ignore[attr-defined]
    for name in removed:
        if name not in slots:
            vars(original).pop(name, None)
        elif hasattr(original, name):
            object.__delattr__(original, name)
    for name, item in changed.items():
        if name in slots:
            object.__setattr__(original, name, item)
        else:
            vars(original)[name] = item


def _watch_state(value: object, indices: Mapping[int, int]) -> _Comparison:
    """For an object whose state may be in no attribute, such as a random number generator."""
    kept: list[object] = []  # so that the ids in a fingerprint stay theirs

    def name_of(part: object) -> object:
        if id(part) in indices and type(part) not in (str, bytes, tuple):
            return indices[id(part)]
        if isinstance(part, torch.Tensor):
            return str(native.stamp_of(part)[1:])
        if isinstance(part, (*_SHARED, Reference)):
            kept.append(part)
            return hex(id(part))
        return None

    def read() -> tuple[object, bytes]:
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
        state = dict(state) if type(state) is dict else state  # it may be the object's own
        pickler = _Fingerprinter(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = name_of  # type: ignore[method-assign]
        pickler.dump(state)
        return state, file.getvalue()

    try:
        _, before = read()
    except (pickle.PicklingError, TypeError, RuntimeError):  # it came by a reducer from elsewhere
        return _watch_attributes(value)

    def compare() -> _Edit | None:
        state, after = read()
        return None if after == before else (_set_state, state)

    return compare


class _Fingerprinter(pickle.Pickler):
    """A pickler whose instances take a `persistent_id` of their own."""


def _set_state(original: Any, state: object) -> None:
    original.__setstate__(state)

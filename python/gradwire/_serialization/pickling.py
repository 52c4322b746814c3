"""Pickles the values that are not plain data. Tensors and references stay outside the bytes."""

import copyreg
import functools
import hashlib
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import torch

from gradwire._extension import native
from gradwire._serialization.code_copies import (
    is_copy,
    next_version,
    reduce_cached_function,
    reduce_cached_property,
    with_identity,
)
from gradwire._serialization.fingerprints import MAIN_NAMES, is_main_definition
from gradwire._serialization.main_definitions import fingerprints_of, is_defined_on, own_definition
from gradwire._torch.compiled import reduce_compiled
from gradwire._torch.reducers import reduce_torch_object
from gradwire._torch.tensors import is_async_collective, is_dtensor, set_state, state_of, with_class

_NEEDS_CLOUDPICKLE = (pickle.PicklingError, AttributeError, TypeError)
_CACHED_FUNCTION = type(functools.cache(len))
_DEFINITIONS = (type, types.FunctionType, _CACHED_FUNCTION)
_STOCK_REDUCERS = (
    torch.Tensor.__reduce_ex__,
    torch.nn.Parameter.__reduce_ex__,
    torch.nn.UninitializedParameter.__reduce_ex__,
)


class Reference:
    """The base class of RRef. An instance travels beside the pickled bytes, as a tensor does."""


# A value's bytes, and the tensors and references that travel beside them.
Pickled = tuple[bytes, list[torch.Tensor], list[Reference]]


class _Loading(threading.local):
    """The tensors and references of the message that this thread is unpickling."""

    tensors: list[torch.Tensor]
    rrefs: list[Reference]


_loading = _Loading()


class _Pickler(pickle.Pickler):
    """A pickler that sends functions and classes by name, and fails where a name is not enough."""

    # Without lists to put them in, tensors are pickled by value and references refuse.
    tensors: list[torch.Tensor] | None = None
    rrefs: list[Reference] | None = None
    # The id of the member that will unpickle, or None if any may.
    reader: int | None = None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _DEFINITIONS):
            return self.reduce_definition(obj)
        if isinstance(obj, torch.Tensor) and self.tensors is not None:
            return _reduce_tensor(obj, self.tensors)
        if isinstance(obj, Reference) and self.rrefs is not None:
            self.rrefs.append(obj)
            return _take_rref, (len(self.rrefs) - 1,)
        return reduce_torch_object(obj)

    def reduce_definition(self, definition: Any) -> Any:
        if definition.__module__ in MAIN_NAMES and self.reader_lacks(definition):
            raise pickle.PicklingError(f"{definition.__qualname__} must be sent by value")
        return NotImplemented

    def reader_lacks(self, definition: object) -> bool:
        return is_main_definition(definition) and not is_defined_on(definition, self.reader)


class _CloudPickler(cloudpickle.Pickler, _Pickler):  # type: ignore[misc]
    """A pickler that sends by value the definitions that the reader cannot find by name."""

    reducer_override = _Pickler.reducer_override
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {functools.cached_property: reduce_cached_property}
    )

    # Zero in a pickle that is made only for its digest.
    version = 0
    # Whether a definition with a name in `__main__` has gone by value.
    sent_main = False
    # Why such definitions could not go by value, if that has been tried.
    by_value_error: Exception | None = None

    def reduce_definition(self, definition: Any) -> Any:
        in_main = self.reader_lacks(definition)
        if not in_main and _has_name(definition):
            return NotImplemented
        if in_main and self.by_value_error is not None:
            return _reduce_to_name(definition.__qualname__, self.by_value_error)
        self.sent_main |= in_main
        if isinstance(definition, type):
            # Pickling a first instance would add this cache to the class, and change its digest.
            copyreg._slotnames(definition)  # type: ignore[attr-defined]
        if isinstance(definition, _CACHED_FUNCTION):
            reduced = reduce_cached_function(definition)
        elif (reduced := reduce_compiled(definition, self.digest_of)) is NotImplemented:
            reduced = self.reduce_by_value(definition)
        if reduced is NotImplemented:
            return reduced
        is_class = isinstance(definition, type) and len(reduced) > 2  # not a built-in one
        if is_class or in_main or is_copy(definition):
            digest = self.digest_of(definition) if is_class and not is_copy(definition) else None
            return with_identity(definition, reduced, self.version, digest, in_main)
        return reduced

    def reduce_by_value(self, definition: Any) -> Any:
        if definition.__module__ != "__mp_main__" or not is_main_definition(definition):
            return cloudpickle.Pickler.reducer_override(self, definition)
        # cloudpickle takes the script of a spawned process for a module that anyone can import.
        if isinstance(definition, type):
            return cloudpickle.cloudpickle._dynamic_class_reduce(definition)
        return self._dynamic_function_reduce(definition)

    def digest_of(self, value: object) -> bytes | None:
        """None if it holds tensors or references, which are not in the bytes."""
        if self.version == 0:
            return None
        file = io.BytesIO()
        trial = _CloudPickler(file, pickle.HIGHEST_PROTOCOL)
        trial.tensors, trial.rrefs = [], []
        trial.reader, trial.by_value_error = self.reader, self.by_value_error
        try:
            trial.dump(value)
        except Exception:  # the real pickler raises it again, and knows the way out
            return None
        return None if trial.tensors or trial.rrefs else hashlib.blake2b(file.getvalue()).digest()


class _Unpickler(pickle.Unpickler):
    """An unpickler whose instances take a `persistent_load` of their own."""


def dumps(
    value: object, reader: int | None = None, indices: Mapping[int, int] | None = None
) -> Pickled:
    """`reader` is the id of the member that will load it, if that is known.

    An object whose id is in `indices` goes as its index, for the `originals` of `loads`.
    """
    tensors: list[torch.Tensor] = []
    rrefs: list[Reference] = []
    return _dump(value, tensors, rrefs, reader, indices)[0], tensors, rrefs


def dumps_listing(value: object, reader: int) -> tuple[Pickled, dict[int, Any]]:
    """Also gives the objects inside `value`, with the indices that `loads_listing` gives them."""
    tensors: list[torch.Tensor] = []
    rrefs: list[Reference] = []
    data, pickler = _dump(value, tensors, rrefs, reader)
    return (data, tensors, rrefs), dict(pickler.memo.copy().values())


def dumps_by_value(value: object) -> bytes:
    """For `pickle.loads`."""
    return _dump(value, None, None, None)[0]


def loads(
    data: bytes,
    tensors: list[torch.Tensor],
    rrefs: list[Reference],
    originals: Mapping[int, object] | None = None,
) -> Any:
    if originals is None:
        return _load_with(tensors, rrefs, pickle.loads, data)
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.persistent_load = originals.__getitem__  # type: ignore[method-assign]
    return _load_with(tensors, rrefs, unpickler.load)


def loads_listing(
    data: bytes, tensors: list[torch.Tensor], rrefs: list[Reference]
) -> tuple[Any, dict[int, Any]]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    return _load_with(tensors, rrefs, unpickler.load), unpickler.memo.copy()


def _load_with(
    tensors: list[torch.Tensor], rrefs: list[Reference], load: Callable[..., Any], *args: object
) -> Any:
    outer = vars(_loading).copy()  # unpickling may make calls of its own
    _loading.tensors, _loading.rrefs = tensors, rrefs
    try:
        return load(*args)
    finally:
        vars(_loading).clear()
        vars(_loading).update(outer)


def _dump(
    value: object,
    tensors: list[torch.Tensor] | None,
    rrefs: list[Reference] | None,
    reader: int | None,
    indices: Mapping[int, int] | None = None,
) -> tuple[bytes, _Pickler]:
    file = io.BytesIO()

    def attempt(pickler: _Pickler) -> tuple[bytes, _Pickler]:
        pickler.tensors, pickler.rrefs, pickler.reader = tensors, rrefs, reader
        if indices is not None:
            pickler.persistent_id = lambda obj: indices.get(id(obj))  # type: ignore[method-assign]
        pickler.dump(value)
        return file.getvalue(), pickler

    def start_over(by_value_error: Exception | None) -> _CloudPickler:
        for taken in (tensors, rrefs):
            if taken:
                taken.clear()
        file.seek(0)
        file.truncate()
        pickler = _CloudPickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.version, pickler.by_value_error = next_version(), by_value_error
        return pickler

    try:
        return attempt(_Pickler(file, pickle.HIGHEST_PROTOCOL))
    except _NEEDS_CLOUDPICKLE:
        by_value = start_over(None)
    try:
        return attempt(by_value)
    except Exception as error:
        if not by_value.sent_main:
            raise
        return attempt(start_over(error))


def _has_name(definition: Any) -> bool:
    try:
        path = definition.__qualname__.split(".")
        return functools.reduce(getattr, path, sys.modules[definition.__module__]) is definition
    except (KeyError, AttributeError):
        return False


def _reduce_to_name(name: str, cause: Exception) -> Any:
    """The reader may have defined it since it joined, and then needs no value."""
    message = (
        f"{cause}. The receiver does not have {name} as this worker's __main__ defines it, so "
        "it is sent by value with the globals that it uses. If one of those is the cause, make it "
        f"inside the function, or define {name} in a module that both workers can import"
    )
    if not (fingerprints := fingerprints_of(name)):
        raise pickle.PicklingError(message) from cause
    return _find_or_fail, (name, fingerprints, message)


def _find_or_fail(name: str, fingerprints: tuple[bytes, ...], message: str) -> Any:
    if (own := own_definition(name, fingerprints)) is None:
        raise pickle.PicklingError(message)
    return own


def _reduce_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
    kind = type(tensor)
    if kind is torch.Tensor:
        tensors.append(tensor)
        return _take_tensor, (len(tensors) - 1,)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return _reduce_wrapper(tensor, tensors)
    if (own := _own_reduction(tensor)) is not None:
        if not _is_recorded(tensor):
            return own
        # Its own way may cut the graph, so it travels a second time, as itself.
        tensors.append(tensor)
        return _take_recorded, (len(tensors) - 1, _Reduced(own), kind.__name__)
    tensors.append(tensor)
    return _take_subclass, (len(tensors) - 1, kind), state_of(tensor), None, None, set_state


def _reduce_wrapper(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
    """For a subclass with `__torch_dispatch__`, whose elements are in other tensors."""
    if is_async_collective(tensor):
        # Its copy waits for the collective, and is a plain tensor in the same graph.
        with torch.enable_grad():
            return _reduce_tensor(tensor.clone(), tensors)
    if is_dtensor(tensor):
        raise RuntimeError(
            "cannot send a DTensor, which holds only this rank's part and this process's groups; "
            "send its to_local() or its full_tensor()"
        )
    if _is_recorded(tensor):
        raise RuntimeError(
            f"cannot record the gradient of a {type(tensor).__name__}, which has "
            "__torch_dispatch__; send the plain tensors inside it, or detach it"
        )
    return _own_reduction(tensor) or NotImplemented


def _is_recorded(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and bool(native.current_context()) and torch.is_grad_enabled()


def _own_reduction(tensor: torch.Tensor) -> Any:
    """None unless the subclass has its own way to be pickled."""
    kind = type(tensor)
    if (registered := copyreg.dispatch_table.get(kind)) is not None:
        return registered(tensor)
    if kind.__reduce_ex__ not in _STOCK_REDUCERS:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return None if kind.__reduce__ is torch.Tensor.__reduce__ else tensor.__reduce__()


class _Reduced:
    """An object that is unpickled as what a given reduction makes."""

    def __init__(self, reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


def _take_recorded(index: int, rebuilt: object, sent_as: str) -> torch.Tensor:
    """`rebuilt`, with the place in the graph of the tensor that travelled beside it."""
    recorded = _loading.tensors[index]
    # A `grad_fn` of `rebuilt` proves nothing: torch's own reduction gives an alias of a new leaf.
    if not isinstance(rebuilt, torch.Tensor) or _form_of(rebuilt) != _form_of(recorded):
        raise RuntimeError(
            f"cannot record the gradient of a {sent_as}, whose own way of pickling changes its "
            "shape, dtype or device; send it as_subclass(torch.Tensor), or detach it"
        )
    recorded.data = rebuilt
    result = _take_subclass(index, type(rebuilt))
    if state := state_of(rebuilt):
        set_state(result, state)
    return result


def _form_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _take_tensor(index: int) -> torch.Tensor:
    return _loading.tensors[index]


def _take_subclass(index: int, kind: type[torch.Tensor]) -> torch.Tensor:
    return with_class(_loading.tensors[index], kind)


def _take_rref(index: int) -> Reference:
    return _loading.rrefs[index]

"""Keeps the identity of classes, and of functions from `__main__`, that travel by value.

cloudpickle writes each arriving copy of a class over the class that the process has, even over the
original. Here an original that comes back is left as it is, and a copy is overwritten only after
its original has changed, so that the copy keeps what its methods store in the class or in globals.
"""

import dataclasses
import functools
import itertools
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gradwire._serialization.main_definitions import fingerprints_of, own_definition

_SetState = Callable[[Any, Any], object] | None

_NO_STATE_YET = -1


class _Identity(NamedTuple):
    """The header that is sent with the value of a definition."""

    token: bytes  # the same for an original and all its copies
    version: int  # when the original was pickled, by the count of its process
    digest: bytes | None  # of the original's pickle, if it is a class without tensors
    name: str
    fingerprints: tuple[bytes, ...]


@dataclasses.dataclass
class _Registry:
    """A table of the definitions that this process has sent or received. `lock` guards it."""

    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    originals: weakref.WeakKeyDictionary[Any, bytes] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    copies: weakref.WeakKeyDictionary[Any, _Identity] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    # For each copy of a class: the attributes that it last received.
    attributes: weakref.WeakKeyDictionary[type, set[str]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    # Originals, and copies of classes. Each message has its own copy of a function.
    by_token: weakref.WeakValueDictionary[bytes, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )


_registry = _Registry()
_versions = itertools.count(1)


def next_version() -> int:
    return next(_versions)


def is_copy(definition: object) -> bool:
    return definition in _registry.copies


def with_identity(
    definition: Any, reduction: tuple[Any, ...], version: int, digest: bytes | None, in_main: bool
) -> Any:
    """Wraps the reduction that sends `definition` by value."""
    make, args = reduction[:2]
    state, _, _, set_state = reduction[2:] or (None,) * 4
    if isinstance(definition, type):
        args = (*args[:-2], None, args[-1])  # without cloudpickle's own id for the class
    name = definition.__qualname__
    fingerprints = fingerprints_of(name) if in_main else ()
    with _registry.lock:
        if (identity := _registry.copies.get(definition)) is None:
            token = _registry.originals.setdefault(definition, uuid.uuid4().bytes)
            _registry.by_token[token] = definition
            identity = _Identity(token, version, digest, name, fingerprints)
    plain = tuple(identity)
    return _find_or_make, (plain, make, args), (plain, set_state, state), None, None, _update


def reduce_cached_function(function: Any) -> Any:
    """For what `functools.lru_cache` gives, which pickle knows only by name."""
    return _cached, (function.__wrapped__, function.cache_parameters())


def reduce_cached_property(attribute: "functools.cached_property[Any]") -> Any:
    """Before Python 3.12 it holds a lock."""
    return type(attribute), (attribute.func,), {"attrname": attribute.attrname}


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _find_or_make(fields: tuple[Any, ...], make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    identity = _Identity(*fields)
    if (own := own_definition(identity.name, identity.fingerprints)) is not None:
        return own
    with _registry.lock:
        if (known := _registry.by_token.get(identity.token)) is not None:
            return known
    made = make(*args)  # which may run the user's code
    with _registry.lock:
        if isinstance(made, type):
            made = _registry.by_token.setdefault(identity.token, made)
        _registry.copies.setdefault(made, identity._replace(version=_NO_STATE_YET, digest=None))
    return made


def _update(definition: object, contents: tuple[tuple[Any, ...], _SetState, Any]) -> None:
    fields, set_state, state = contents
    identity = _Identity(*fields)
    with _registry.lock:
        held = _registry.copies.get(definition)
        if held is not None and held.version < identity.version:
            has_changed = identity.digest is None or identity.digest != held.digest
            if set_state is not None and has_changed:
                set_state(definition, state)
                if isinstance(definition, type):
                    _delete_stale_attributes(definition, set(state[0]))
            _registry.copies[definition] = identity


def _delete_stale_attributes(kind: type, received: set[str]) -> None:
    for name in (_registry.attributes.get(kind, set()) - received) & vars(kind).keys():
        delattr(kind, name)
    _registry.attributes[kind] = received


def _forget_in_child() -> None:
    """What a child inherits is its own from now on, and may come to differ from its parent's."""
    global _registry
    _registry = _Registry()


os.register_at_fork(after_in_child=_forget_in_child)

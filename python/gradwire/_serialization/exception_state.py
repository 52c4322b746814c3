"""Takes an exception apart, and makes it again, without its own constructor.

Pickle calls that with `args`, which fails or garbles the text for most classes that have one.
"""

import builtins
import functools
import pickle
import types
from collections.abc import Hashable, Iterator
from typing import Any, cast

from gradwire import _worker
from gradwire._serialization.pickling import dumps_by_value

# The arguments of the built-in base class, and the attributes.
Parts = tuple[tuple[Any, ...], dict[str, Any]]


def original_type(error: BaseException) -> type[BaseException]:
    """Undoes `with_runtime_error_base`."""
    kind: type[BaseException] = vars(type(error)).get("_gradwire_original", type(error))
    return kind


def with_runtime_error_base(kind: type[BaseException]) -> type[BaseException]:
    """A subclass that looks the same, and is a RuntimeError too."""
    if issubclass(kind, RuntimeError) or not issubclass(kind, Exception):
        return kind
    return _cached_subclass(cast(Hashable, kind))


@functools.lru_cache(maxsize=256)
def _cached_subclass(kind: Any) -> type[BaseException]:
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__reduce__": lambda error: _PicklableError(error, ()).__reduce__(),
        "_gradwire_original": kind,
    }
    bases = (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    return type(kind.__name__, bases, namespace)


def parts_of(error: BaseException) -> Parts:
    """The parts themselves, for a copy in this process."""
    kind = original_type(error)
    reduced: Any = _builtin_base(kind).__reduce__(error)
    _, arguments, *state = reduced
    attributes = {**vars(error), **(state[0] if state else {})}
    for name in _slot_names(kind):
        if hasattr(error, name):
            attributes[name] = getattr(error, name)
    if isinstance(error, (AttributeError, NameError)):
        attributes["name"] = error.name
    attributes["args"] = error.args
    return tuple(arguments), attributes


def _slot_names(kind: type) -> list[str]:
    """As copyreg finds them, but copyreg's bare `except` swallows Ctrl-C."""
    members = [
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    ]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def picklable_parts_of(error: BaseException, outer: tuple[BaseException, ...] = ()) -> Parts:
    """Parts that are sure to survive pickling. `outer` are the exceptions that hold this one."""
    inside = (*outer, error)
    arguments, attributes = parts_of(error)
    args = attributes.pop("args")
    # A part that appears twice, as most do, is converted once.
    parts = {id(part): part for part in (*arguments, *args, *attributes.values())}
    picklable = {key: _picklable(part, inside) for key, part in parts.items()}
    attributes = {name: picklable[id(part)] for name, part in attributes.items()}
    attributes["args"] = tuple(picklable[id(part)] for part in args)
    return tuple(picklable[id(part)] for part in arguments), attributes


def assemble(kind: type[BaseException], add_runtime_base: bool, parts: Parts) -> BaseException:
    arguments, attributes = parts
    base = _builtin_base(kind)
    error = base.__new__(with_runtime_error_base(kind) if add_runtime_base else kind, *arguments)
    base.__init__(error, *arguments)
    for name, item in attributes.items():
        object.__setattr__(error, name, item)
    return error


def text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return ""


class _PicklableError:
    """A wrapper that is unpickled as a copy of an exception."""

    def __init__(self, error: BaseException, outer: tuple[BaseException, ...]) -> None:
        kind = original_type(error)
        self._arguments = kind, kind is not type(error), picklable_parts_of(error, outer)

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, self._arguments


class _Placeholder(str):
    """A string that replaces a part that cannot be pickled, with that part's repr."""

    _repr: str

    @staticmethod
    def of(value: object) -> "_Placeholder":
        text = _Placeholder(text_of(value))
        try:
            text._repr = repr(value)
        except Exception:
            text._repr = object.__repr__(value)
        return text

    def __repr__(self) -> str:
        return self._repr


def _picklable(part: Any, inside: tuple[BaseException, ...]) -> Any:
    if any(part is each for each in inside):
        return _Placeholder.of(part)
    if isinstance(part, BaseException):
        return _PicklableError(part, inside)
    if type(part) in (list, tuple) and any(isinstance(each, BaseException) for each in part):
        return type(part)(_picklable(each, inside) for each in part)
    return part if _round_trips(part) else _Placeholder.of(part)


def _builtin_base(kind: type[BaseException]) -> type[BaseException]:
    bases: Iterator[type[BaseException]] = (
        base
        for base in kind.__mro__
        if issubclass(base, BaseException) and getattr(builtins, base.__name__, None) is base
    )
    return next(bases)


def _round_trips(value: object) -> bool:
    try:
        pickle.loads(dumps_by_value(value))
    except Exception:
        return False
    return True


_worker.at_exit.append(_cached_subclass.cache_clear)

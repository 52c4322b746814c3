"""Digests of functions and classes in `__main__`, which are equal in processes that agree."""

import dis
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

# A child of `multiprocessing` that was not forked runs the script under the second name.
MAIN_NAMES = ("__main__", "__mp_main__")
DIGEST_BYTES = 8

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)


class _CodeSummary(NamedTuple):
    """The digest of a code object with its nested code, and the globals that they use."""

    digest: bytes
    read: frozenset[str]
    assigned: frozenset[str]


def digest(*parts: object) -> bytes:
    text = repr(parts).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=DIGEST_BYTES).digest()


def script_name() -> str | None:
    """The name of the file that this process runs. None in a notebook or at a prompt."""
    path = vars(sys.modules["__main__"]).get("__file__")
    if isinstance(path, str) and path != "<stdin>":
        return os.path.basename(path)
    return "<string>" if sys.argv[:1] == ["-c"] else None


def is_main_definition(obj: Any) -> bool:
    """Whether `obj` is a function, a class or a decorated one that `__main__` has by its name."""
    try:
        return (
            callable(obj) and obj.__module__ in MAIN_NAMES and find_in_main(obj.__qualname__) is obj
        )
    except Exception:  # any object may be a global, with any `__getattr__`
        return False


def find_in_main(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def is_from_script(definition: object) -> bool:
    """If not, it comes from a cell, a prompt or `exec`, and may be defined anew at any time."""
    if (script := script_name()) is None:
        return False
    functions = _functions_in(definition)
    # Dataclasses generate their special methods from strings.
    return any(os.path.basename(f.__code__.co_filename) == script for f in functions) or all(
        f.__name__.startswith("__") for f in functions
    )


def script_fingerprint(definition: Any) -> bytes:
    """Covers the script's name and the definition's own code, and nothing that a run can change."""
    name = definition.__qualname__
    own = [f for f in _functions_in(definition) if f.__qualname__.partition(".")[0] == name]
    members = list(definition.__members__) if isinstance(definition, enum.EnumMeta) else []
    return digest(script_name(), name, sorted({_summary(f.__code__).digest for f in own}), members)


def content_fingerprint(definition: object, variables: frozenset[str]) -> bytes:
    """Covers the code and the constants of the definition, and of all in `__main__` that it uses.

    The globals in `variables` are not constants, whatever they hold.
    """
    used = globals_used_by(definition, variables)
    return digest([(name, _content(value)) for name, value in sorted(used.items())])


def globals_used_by(definition: Any, variables: frozenset[str]) -> dict[str, object]:
    """The definition, and what it reads directly or through other definitions, but `variables`."""
    used: dict[str, object] = {definition.__qualname__: definition}
    pending = [definition]
    while pending:
        for name, value in _direct_globals(pending.pop()):
            if name not in used and name not in variables:
                used[name] = value
                if _has_main_code(value):
                    pending.append(value)
                elif is_main_definition(kind := type(value)) and kind.__qualname__ not in used:
                    used[kind.__qualname__] = kind
                    pending.append(kind)
    return used


def globals_assigned_by(definition: object) -> Iterator[str]:
    for function in _functions_in(definition):
        yield from _summary(function.__code__).assigned


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in _CONSTANTS


def _has_main_code(value: object) -> bool:
    return type(value) is types.FunctionType or is_main_definition(value)


def _direct_globals(definition: object) -> Iterator[tuple[str, object]]:
    if isinstance(definition, type):
        yield from ((b.__qualname__, b) for b in definition.__bases__ if is_main_definition(b))
    for function in _functions_in(definition):
        namespace = function.__globals__
        for name in _summary(function.__code__).read & namespace.keys():
            if not name.startswith("__"):  # such as `__name__` and `__file__`
                yield name, namespace[name]


def _content(value: object) -> object:
    if not _has_main_code(value):
        return _constant_or_none(value)
    functions = [
        (
            f.__qualname__,
            _summary(f.__code__).digest,
            [_constant_or_none(each) for each in f.__defaults__ or ()],
            [_constant_or_none(each) for each in (f.__kwdefaults__ or {}).values()],
        )
        for f in _functions_in(value)
    ]
    if not isinstance(value, type):
        return functions
    attributes = {name: item for name, item in vars(value).items() if not name.startswith("__")}
    if issubclass(value, enum.Enum):
        attributes = {name: member.value for name, member in value.__members__.items()}
    constants = [(name, _constant_or_none(v)) for name, v in attributes.items() if is_constant(v)]
    fields = vars(value).get("_fields")
    return functions, constants, [base.__name__ for base in value.__bases__], fields


def _constant_or_none(value: Any) -> object:
    if type(value) is int:
        return hex(value)  # `repr` refuses the largest
    if type(value) is tuple:
        return tuple(map(_constant_or_none, value))
    return value if type(value) in _CONSTANTS else None


def _functions_in(definition: object) -> list[types.FunctionType]:
    """Those with code from `__main__`: itself, its methods, and what its decorators hold."""
    found: list[types.FunctionType] = []
    seen: dict[int, object] = {}
    pending = [definition]
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        kind = type(each)
        if isinstance(each, types.FunctionType):
            if each.__globals__.get("__name__") in MAIN_NAMES:
                found.append(each)
            pending += _enclosed_functions(each)
        elif issubclass(kind, type):
            if each is definition or _is_nested_in(each, definition):
                pending += vars(each).values()
            continue
        elif kind is property:
            pending += [getattr(each, part) for part in ("fget", "fset", "fdel")]
        elif kind in (staticmethod, classmethod):
            pending.append(each.__func__)  # type: ignore[attr-defined]
        if callable(each) and "__wrapped__" in getattr(each, "__dict__", ()):
            pending.append(vars(each)["__wrapped__"])
    return found


def _is_nested_in(inner: Any, outer: Any) -> bool:
    return bool(inner.__qualname__.startswith(f"{outer.__qualname__}."))


def _enclosed_functions(function: types.FunctionType) -> Iterator[types.FunctionType]:
    for cell in function.__closure__ or ():
        try:
            contents = cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
        if type(contents) is types.FunctionType:
            yield contents


@functools.lru_cache(maxsize=4096)
def _summary(code: types.CodeType) -> _CodeSummary:
    """The digest leaves out the file and the line numbers, so an edit elsewhere keeps it."""
    read, assigned = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            read.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            assigned.add(instruction.argval)
    constants: list[object] = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _summary(constant)
            read |= inner.read
            assigned |= inner.assigned
            constants.append(inner.digest)
        else:  # the order of a set differs between processes
            is_set = isinstance(constant, frozenset)
            constants.append(sorted(map(repr, constant)) if is_set else constant)
    names = code.co_names, code.co_varnames, code.co_freevars
    return _CodeSummary(
        digest(code.co_code, constants, names), frozenset(read), frozenset(assigned)
    )

"""Decides whether another worker has a function or class of this one's `__main__`.

Each worker publishes the fingerprints of its definitions when it joins. A definition whose
fingerprint the receiver has published goes by name alone. Any other goes by value, together with
its fingerprints, and a receiver that has it after all still takes its own.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from gradwire import _worker
from gradwire._serialization.fingerprints import (
    DIGEST_BYTES,
    content_fingerprint,
    digest,
    find_in_main,
    globals_assigned_by,
    globals_used_by,
    is_constant,
    is_from_script,
    is_main_definition,
    script_fingerprint,
    script_name,
)
from gradwire._serialization.script_source import later_definitions

_BYTECODE = digest(sys.implementation.cache_tag)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A definition at the top level, with its fingerprints as of joining or of its first use."""

    definition: object
    from_script: bool
    fingerprints: tuple[bytes, ...]


class _MainIndex:
    """An index of `__main__` for one job. The GIL guards its dicts, which only cache."""

    def __init__(self, definitions: list[Any]) -> None:
        # The globals that functions assign. They are each worker's own state.
        self.variables = frozenset(name for d in definitions for name in globals_assigned_by(d))
        self.entries = {each.__qualname__: self.entry_for(each) for each in definitions}
        # What the definitions from cells used at joining, to see whether a cell has run again.
        self.bindings = {
            name: _reference_to(value)
            for entry in self.entries.values()
            if not entry.from_script
            for name, value in globals_used_by(entry.definition, self.variables).items()
        }
        # By id and reader. Holding the definition keeps its id from being reused.
        self.confirmed: dict[tuple[int, int | None], object] = {}

    def entry_for(self, definition: object) -> _Entry:
        content = content_fingerprint(definition, self.variables)
        if is_from_script(definition):
            return _Entry(definition, True, (script_fingerprint(definition), content))
        return _Entry(definition, False, (content,))

    def lookup(self, name: str) -> _Entry | None:
        """None for what `__main__` lacks, and for what a cell has defined since joining."""
        outermost = name.partition(".")[0]
        definition = vars(sys.modules["__main__"]).get(outermost)
        entry = self.entries.get(outermost)
        if entry is not None and entry.definition is definition:
            return entry
        if not is_main_definition(definition) or not is_from_script(definition):
            return None
        entry = self.entries[outermost] = self.entry_for(definition)
        return entry

    def is_unchanged(self, definition: object) -> bool:
        return all(
            is_constant(value) or (name in self.bindings and self.bindings[name]() is value)
            for name, value in globals_used_by(definition, self.variables).items()
        )


_index = _MainIndex([])


def _clear_index() -> None:
    global _index
    _index = _MainIndex([])


_worker.at_exit.append(_clear_index)


def summarize_program() -> bytes:
    """Begins a job. Gives the digests to publish, most useful first, since there is a limit."""
    global _index
    namespace = dict(vars(sys.modules["__main__"]))
    _index = _MainIndex(
        [v for name, v in namespace.items() if is_main_definition(v) and v.__qualname__ == name]
    )
    fingerprints = [entry.fingerprints for entry in _index.entries.values()]
    return b"".join(
        [
            _BYTECODE,
            *(each[0] for each in fingerprints),
            *(_forward_declaration(name) for name in later_definitions()),
            *(other for each in fingerprints for other in each[1:]),
        ]
    )


def is_defined_on(definition: Any, reader: int | None) -> bool:
    """Whether the name is enough for the member with that id, or with None for every member."""
    key = id(definition), reader
    if key in _index.confirmed or (here := _worker.current) is None:
        return True
    name = definition.__qualname__.partition(".")[0]
    entry = _index.lookup(name)
    from_script = entry is not None and entry.from_script
    wanted = {*fingerprints_of(name), *([_forward_declaration(name)] if from_script else [])}
    for program in map(_digests_in, here.programs(reader)):
        # Another version of Python could not run the bytecode.
        if _BYTECODE in program and wanted.isdisjoint(program):
            return False
    if from_script and (reader is not None or not here.is_dynamic()):
        _index.confirmed[key] = definition
    return True


def fingerprints_of(name: str) -> tuple[bytes, ...]:
    """A definition with one of these may replace this worker's. Empty if none may."""
    if (entry := _index.lookup(name)) is None:
        return ()
    if entry.from_script:
        return entry.fingerprints
    if not _index.is_unchanged(entry.definition):
        return ()
    return (content_fingerprint(entry.definition, _index.variables),)


def own_definition(name: str, fingerprints: tuple[bytes, ...]) -> Any:
    """What this worker has under that name if it has one of the fingerprints, or else None."""
    entry = _index.lookup(name) if fingerprints else None
    if entry is None or set(entry.fingerprints).isdisjoint(fingerprints):
        return None
    try:
        return find_in_main(name)
    except AttributeError:
        return None


def _forward_declaration(name: str) -> bytes:
    """Says that the script is sure to define `name`, further down than `init_rpc`."""
    return digest("to come", script_name(), name)


@functools.lru_cache(maxsize=256)
def _digests_in(program: bytes) -> frozenset[bytes]:
    return frozenset(program[at : at + DIGEST_BYTES] for at in range(0, len(program), DIGEST_BYTES))


def _reference_to(value: object) -> Callable[[], object]:
    """Weak where it can be, so that a model that a cell replaces is freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value

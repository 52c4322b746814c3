"""Hooks into Python's import system. They know nothing of what is imported."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Path = Sequence[str] | None
_Run = Callable[[], None]


class _Loader:
    """A loader that calls `around(module, run)`, where `run` executes the module's usual code."""

    def __init__(self, spec: ModuleSpec, around: Callable[[ModuleType, _Run], None]) -> None:
        self._spec = spec
        self._usual: Any = spec.loader
        self._around = around

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._usual.create_module(spec) if self._usual else None

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._usual
        self._around(module, lambda: self._usual.exec_module(module) if self._usual else None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)


def _intercept(spec: ModuleSpec, around: Callable[[ModuleType, _Run], None]) -> ModuleSpec:
    spec.loader = _Loader(spec, around)  # type: ignore[assignment]
    return spec


def _find_after(finder: Any, name: str, path: _Path) -> ModuleSpec | None:
    """What the finders behind `finder` would find."""
    for other in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        if hasattr(other, "find_spec") and (spec := other.find_spec(name, path)) is not None:
            return spec
    return None


class _TorchWatcher:
    """A finder that runs an action once torch has been imported."""

    def __init__(self, action: _Run) -> None:
        self._action = action
        self._depth = 0

    def find_spec(self, name: str, path: _Path, target: object = None) -> ModuleSpec | None:
        # When a module of gradwire's imports torch, the action must also wait for that module.
        if name != "torch" and not name.startswith("gradwire."):
            return None
        spec = _find_after(self, name, path)
        return _intercept(spec, self._load) if spec and spec.loader else spec

    def _load(self, module: ModuleType, run: _Run) -> None:
        self._depth += 1
        try:
            run()
        finally:
            self._depth -= 1
        if self._depth == 0 and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()


def after_torch(action: _Run) -> None:
    """Runs `action` at the end of the first import of torch."""
    sys.meta_path.insert(0, _TorchWatcher(action))


class Redirector:
    """A finder that answers some names with other modules, and adds to some packages.

    A package in `additions` that does not exist is made up.
    """

    def __init__(
        self, aliases: Mapping[str, ModuleType], additions: Mapping[str, Mapping[str, object]]
    ) -> None:
        self._aliases = aliases
        self._additions = additions

    def find_spec(self, name: str, path: _Path, target: object = None) -> ModuleSpec | None:
        if name in self._aliases:
            return _intercept(ModuleSpec(name, None), self._substitute)
        if name in self._additions:
            spec = _find_after(self, name, path) or ModuleSpec(name, None, is_package=True)
            return _intercept(spec, self._extend)
        return None

    def _substitute(self, module: ModuleType, run: _Run) -> None:
        sys.modules[module.__name__] = self._aliases[module.__name__]

    def _extend(self, module: ModuleType, run: _Run) -> None:
        run()
        vars(module).update(self._additions[module.__name__])

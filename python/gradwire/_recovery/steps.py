"""Records a training step, so that it can be called again with the same inputs."""

import contextlib
import copy
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.nn import Module

from gradwire._extension import native


class Step:
    """A step's function and arguments, and the variables, modes and generators that it saw."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[object],
        kwargs: dict[str, object],
        holders: Sequence[object],
    ) -> None:
        given = (*args, *kwargs.values())
        generators = [each for each in given if isinstance(each, torch.Generator)]
        shared = [*holders, *generators, *(it for it in given if hasattr(it, "load_state_dict"))]
        for model in [each for each in shared if isinstance(each, Module)]:
            shared += (*model.modules(), *model.parameters(), *model.buffers())
        self._function = function
        self._shared = {id(each): each for each in shared}
        self._arguments: Any = self._copy((args, kwargs))
        self._variables = _Variables(function)
        self._generators = [(each, each.get_state()) for each in generators]
        self._settings = native.TaskSettings()
        self._random_state = _get_random_state()

    def repeat(self) -> Any:
        args, kwargs = self._copy(self._arguments)
        self._variables.restore()
        for generator, state in self._generators:
            generator.set_state(state)
        _set_random_state(self._random_state)
        return self._settings.run(lambda: self._function(*args, **kwargs))

    def replay(self) -> None:
        """Repeats an earlier step, and leaves the program's variables as they are now."""
        with contextlib.ExitStack() as stack:
            stack.callback(_Variables(self._function).restore)
            for generator, _ in self._generators:
                stack.callback(generator.set_state, generator.get_state())
            self.repeat()

    def _copy(self, arguments: Any) -> Any:
        """A step may change its batch, and a loader may use its buffers again."""
        try:
            return copy.deepcopy(arguments, dict(self._shared))
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"run() must copy a step's arguments in order to repeat it, and cannot: {error}. "
                "Give it lists and plain tensors in place of iterators and results that require "
                "grad"
            ) from error


class _Variables:
    """What the outer names in a function stand for, such as `batch` in `lambda: step(batch)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = getattr(function, "__func__", function)
        self._globals: dict[str, object] = {}
        self._values: dict[str, object] = {}
        self._cells: list[tuple[types.CellType, object]] = []
        if not isinstance(function, types.FunctionType):
            return
        self._globals = function.__globals__
        names = (name for name in _names_in(function.__code__) if name in self._globals)
        self._values = {name: self._globals[name] for name in names}
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it has no value yet
                self._cells.append((cell, cell.cell_contents))

    def restore(self) -> None:
        self._globals.update(self._values)
        for cell, value in self._cells:
            cell.cell_contents = value


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _get_random_state() -> Any:
    return torch.get_rng_state(), random.getstate(), numpy.random.get_state()


def _set_random_state(state: Any) -> None:
    torch.set_rng_state(state[0])
    random.setstate(state[1])
    numpy.random.set_state(state[2])


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    state = _get_random_state()
    try:
        yield
    finally:
        _set_random_state(state)

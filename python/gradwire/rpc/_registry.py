"""Functions that workers of any language call by name."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from gradwire import _worker
from gradwire._extension import native

F = TypeVar("F", bound=Callable[..., Any])

_functions: dict[str, Callable[..., Any]] = {}
_worker.at_exit.append(_functions.clear)


@overload
def define(name: str) -> Callable[[F], F]: ...
@overload
def define(name: str, function: F) -> F: ...
def define(name: str, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Lets C++ and Python workers call `function` as `name`. Without `function`, is a decorator.

    Like `def`, it holds for this process, in every job that it joins, and replaces an earlier
    definition. Calls can come as soon as `init_rpc` has begun, so define functions before it.
    """
    if not isinstance(name, str):
        raise TypeError(f"define() takes the function's name first, not {name!r}")
    native.check_function_name(name)

    def enter(function: F) -> F:
        if not callable(function):
            raise TypeError(f"the function '{name}' should be callable, but got {function!r}")
        _functions[name] = function
        return function

    return enter if function is None else enter(function)


def defined_function(name: str) -> Callable[..., Any]:
    if (function := _functions.get(name)) is None:
        known = ", ".join(sorted(_functions)) or "none"
        raise RuntimeError(f"there is no function '{name}'; this worker defines {known}")
    return function

"""Module trees that reach over several workers."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradwire._contexts import outside_context
from gradwire._errands import run_errands
from gradwire._extension import native
from gradwire._rref import DEFAULT_TIMEOUT, RRef
from gradwire._worker import worker

# A parameter's name and a reference to it, under a key that is the same for a tied one.
Found = dict[tuple[str, int], tuple[str, RRef[Parameter]]]

# The versions in the state dict that this thread is loading, by the prefix of each module.
loading_metadata = contextvars.ContextVar[Mapping[str, Any] | None]("metadata", default=None)

# The modules that hold a handle, and whose parameters or modules have been listed.
_listed_parents = weakref.WeakValueDictionary[int, Module]()

_zero_local_grads = Module.zero_grad


class ModuleHandle(Module):
    """Where a tree goes on at another worker."""

    module_rref: RRef[Module]

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        if memo and not torch.compiler.is_compiling():
            self._note_parent(memo, prefix)
        return super().named_modules(memo, prefix, remove_duplicate)  # type: ignore[no-any-return]

    def _note_parent(self, visited: set[Module], prefix: str) -> None:
        """Finds the module whose listing has reached this handle, among those that it visited."""
        if any(each in visited and _child_at(each, prefix) is self for each in listed_parents()):
            return
        for each in visited:
            if _child_at(each, prefix) is self:
                _listed_parents[id(each)] = each

    def _on_owner(
        self, function: Callable[..., Any], *args: object, timeout: float = DEFAULT_TIMEOUT
    ) -> Any:
        rref = self.module_rref
        with outside_context():
            return worker().call(rref, function, (rref, *args), None, timeout)


def listed_parents() -> list[Module]:
    # `valuerefs` copies at once. An iteration would raise if another thread added a module.
    return [each for ref in _listed_parents.valuerefs() if (each := ref()) is not None]


def _child_at(module: Module | None, path: str) -> Module | None:
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def find_parameters(module: Module, prefix: str = "", recurse: bool = True) -> Found:
    here = worker().identity()[0]
    found: Found = {}
    for path, each in module.named_modules(prefix=prefix) if recurse else [(prefix, module)]:
        for name, parameter in each.named_parameters(path, recurse=False):
            found.setdefault((here, id(parameter)), (name, RRef(parameter)))
        if isinstance(each, ModuleHandle):
            for key, entry in each._on_owner(_find_parameters, path, recurse).items():
                found.setdefault(key, entry)
    return found


@functools.cache
def teach_parents() -> None:
    """Wraps the methods of `Module` that tell a child nothing. They do as before on a local tree.

    `zero_grad` and `requires_grad_` only go through `parameters()`, which DDP needs to be local.
    `load_state_dict` gives each child its own version, but not those of the child's children.
    """
    zero_grad, requires_grad_ = Module.zero_grad, Module.requires_grad_
    load_state_dict = Module.load_state_dict

    @functools.wraps(zero_grad)
    def zero_all(self: Module, set_to_none: bool = True) -> None:
        zero_grad(self, set_to_none)
        _tell_handles(self, _zero_grad, set_to_none)

    @functools.wraps(requires_grad_)
    def require_all(self: Module, requires_grad: bool = True) -> Module:
        requires_grad_(self, requires_grad)
        _tell_handles(self, _requires_grad, requires_grad)
        return self

    @functools.wraps(load_state_dict)
    def load_all(self: Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        before = loading_metadata.set(getattr(state_dict, "_metadata", None))
        try:
            return load_state_dict(self, state_dict, *args, **kwargs)
        finally:
            loading_metadata.reset(before)

    for wrapper in (zero_all, require_all, load_all):
        setattr(Module, wrapper.__name__, wrapper)


def _tell_handles(module: Module, function: Callable[..., None], flag: bool) -> None:
    if rrefs := [each.module_rref for each in module.modules() if isinstance(each, ModuleHandle)]:
        with outside_context():
            run_errands([(rref, function, (rref, flag)) for rref in rrefs])


def _find_parameters(rref: RRef[Module], prefix: str, recurse: bool) -> Found:
    return find_parameters(rref.local_value(), prefix, recurse)


def _zero_grad(rref: RRef[Module], set_to_none: bool) -> None:
    module = rref.local_value()
    clear = functools.partial(_zero_local_grads, module, set_to_none)
    worker().step(0, module.parameters(), clear, native.Access.CLEAR)
    _tell_handles(module, _zero_grad, set_to_none)


def _requires_grad(rref: RRef[Module], requires_grad: bool) -> None:
    Module.requires_grad_(rref.local_value(), requires_grad)

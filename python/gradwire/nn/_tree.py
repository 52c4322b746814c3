"""Module trees that reach over several workers."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradwire._extension import native
from gradwire._torch.modules import (
    ProxyModule,
    patch_module_methods,
    submodule_at,
    zero_local_grads,
)
from gradwire._worker import worker
from gradwire.rpc._call_all import call_all
from gradwire.rpc._contexts import outside_context
from gradwire.rpc._rref import DEFAULT_TIMEOUT, RRef

# A parameter's name and a reference to it, under a key that is the same for a tied one.
ParameterTable = dict[tuple[str, int], tuple[str, RRef[Parameter]]]

_parents = weakref.WeakValueDictionary[int, Module]()


def listed_parents() -> list[Module]:
    """The modules that hold a handle, and whose parameters or modules have been listed."""
    # `valuerefs` copies in one step. Iterating would fail when another thread adds a parent.
    return [parent for ref in _parents.valuerefs() if (parent := ref()) is not None]


class ModuleHandle(ProxyModule):
    """A proxy for a submodule on another worker."""

    module_rref: RRef[Module]

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        if memo and not torch.compiler.is_compiling():
            self._record_parent(memo, prefix)
        modules: Iterator[tuple[str, Module]]
        modules = super().named_modules(memo, prefix, remove_duplicate)
        return modules

    def _record_parent(self, visited: set[Module], prefix: str) -> None:
        """Finds the module whose listing has reached this handle, among those that it visited."""
        for candidates in ([each for each in listed_parents() if each in visited], visited):
            if found := {id(e): e for e in candidates if submodule_at(e, prefix) is self}:
                _parents.update(found)
                return

    def _on_owner(
        self, function: Callable[..., Any], *args: object, timeout: float = DEFAULT_TIMEOUT
    ) -> Any:
        rref = self.module_rref
        with outside_context():
            return worker().call(rref, function, (rref, *args), None, timeout)


def find_parameters(module: Module, prefix: str = "", recurse: bool = True) -> ParameterTable:
    here = worker().identity()[0]
    found: ParameterTable = {}
    for path, each in module.named_modules(prefix=prefix) if recurse else [(prefix, module)]:
        for name, parameter in each.named_parameters(path, recurse=False):
            found.setdefault((here, id(parameter)), (name, RRef(parameter)))
        if isinstance(each, ModuleHandle):
            for key, entry in each._on_owner(_find_parameters, path, recurse).items():
                found.setdefault(key, entry)
    return found


def extend_module_methods() -> None:
    """Makes `zero_grad`, `requires_grad_` and `load_state_dict` of any parent reach its handles."""
    patch_module_methods(_zero_remote_grads, _set_remote_requires_grad)


def _zero_remote_grads(module: Module, set_to_none: bool) -> None:
    _call_owners(module, _zero_grad, set_to_none)


def _set_remote_requires_grad(module: Module, requires_grad: bool) -> None:
    _call_owners(module, _requires_grad, requires_grad)


def _call_owners(module: Module, function: Callable[..., None], flag: bool) -> None:
    if rrefs := [each.module_rref for each in module.modules() if isinstance(each, ModuleHandle)]:
        with outside_context():
            call_all([(rref, function, (rref, flag)) for rref in rrefs])


def _find_parameters(rref: RRef[Module], prefix: str, recurse: bool) -> ParameterTable:
    return find_parameters(rref.local_value(), prefix, recurse)


def _zero_grad(rref: RRef[Module], set_to_none: bool) -> None:
    module = rref.local_value()
    clear = functools.partial(zero_local_grads, module, set_to_none)
    worker().step(0, module.parameters(), clear, native.Access.CLEAR)
    _zero_remote_grads(module, set_to_none)


def _requires_grad(rref: RRef[Module], requires_grad: bool) -> None:
    Module.requires_grad_(rref.local_value(), requires_grad)

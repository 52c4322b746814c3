"""The private methods and fields of `nn.Module`, and the patches of three public methods."""

import contextvars
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module

M = TypeVar("M", bound="ProxyModule")

Convert = Callable[[torch.Tensor], torch.Tensor]
State = dict[str, Any]
# The missing keys, the unexpected keys, and other errors.
Problems = tuple[list[str], list[str], list[str]]

# Before any patch.
zero_local_grads = Module.zero_grad

# The versions in the state dict that this thread is loading, by the prefix of each module.
_loading_metadata = contextvars.ContextVar[Mapping[str, Any] | None]("metadata", default=None)

_LOAD_ERROR = "Error(s) in loading state_dict for "


class ProxyModule(Module):
    """A module whose subclass forwards conversions and state dicts to a remote module."""

    def _convert_remote(self, function: Convert, recurse: bool) -> None:
        """Runs for `to`, `half` and the like."""
        raise NotImplementedError

    def _save_remote(self, prefix: str) -> tuple[State, State]:
        """Returns the state and its metadata."""
        raise NotImplementedError

    def _load_remote(
        self, prefix: str, state: State, metadata: State | None, assign: bool
    ) -> Problems:
        """`state` has the keys under `prefix` that the proxy itself does not have."""
        raise NotImplementedError

    def _apply(self: M, fn: Convert, recurse: bool = True) -> M:
        self._convert_remote(fn, recurse)
        Module._apply(self, fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state, metadata = self._save_remote(prefix)
        destination.update(state)
        if hasattr(destination, "_metadata"):
            destination._metadata.update(metadata)

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: State,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # This runs the proxy's hooks, and loads what a subclass keeps here. The rest is remote.
        rest: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, True, missing_keys, rest, error_msgs
        )
        state = {key: state_dict[key] for key in rest if key in state_dict}
        metadata = None
        if (versions := _loading_metadata.get()) is not None:
            metadata = {k: v for k, v in versions.items() if f"{k}.".startswith(prefix)}
        assign = local_metadata.get("assign_to_params_buffers", False)
        missing, unexpected, errors = self._load_remote(prefix, state, metadata, assign)
        error_msgs += errors
        if strict:
            missing_keys += missing
            unexpected_keys += [key for key in rest if key not in state] + unexpected


def convert_tensors(module: Module, function: Convert, recurse: bool) -> None:
    """What `to`, `half` and the like come down to."""
    if recurse:
        module._apply(function)  # an override may lack the argument
    else:
        module._apply(function, recurse=False)


def convert_own_tensors(module: Module, function: Convert) -> None:
    """Leaves out the children, and the remote module of a proxy."""
    Module._apply(module, function, recurse=False)


def submodule_at(module: Module | None, path: str) -> Module | None:
    """Unlike `get_submodule`, runs no property or `__getattr__` of the user's."""
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def metadata_of(state: Mapping[str, Any]) -> State:
    """The versions of the modules that saved a state dict."""
    return dict(getattr(state, "_metadata", {}))


def load_under_prefix(
    module: Module, prefix: str, state: State, metadata: State | None, assign: bool
) -> Problems:
    """Loads `state`, whose keys start with `prefix`, as a parent of `module` would."""
    for name in reversed(prefix.split(".")[:-1]):
        child, module = module, Module()
        module._modules[name] = child  # `add_module` refuses some names
    whole = OrderedDict(state)
    if metadata is not None:
        whole._metadata = metadata  # type: ignore[attr-defined]
    try:
        missing, unexpected = module.load_state_dict(whole, strict=False, assign=assign)
    except RuntimeError as error:
        if not str(error).startswith(_LOAD_ERROR):
            raise
        return [], [], [str(error).partition("\n\t")[2]]
    return missing, unexpected, []


@functools.cache
def patch_module_methods(
    after_zero_grad: Callable[[Module, bool], None],
    after_requires_grad: Callable[[Module, bool], None],
) -> None:
    """Patches the methods of `Module` that do not call into child modules.

    `zero_grad` and `requires_grad_` only go through `parameters()`, which DDP needs to be local.
    `load_state_dict` gives each child its own version, but not those of the child's children.
    """
    zero_grad, requires_grad_ = Module.zero_grad, Module.requires_grad_
    load_state_dict = Module.load_state_dict

    @functools.wraps(zero_grad)
    def zero_all(self: Module, set_to_none: bool = True) -> None:
        zero_grad(self, set_to_none)
        after_zero_grad(self, set_to_none)

    @functools.wraps(requires_grad_)
    def require_all(self: Module, requires_grad: bool = True) -> Module:
        requires_grad_(self, requires_grad)
        after_requires_grad(self, requires_grad)
        return self

    @functools.wraps(load_state_dict)
    def load_all(self: Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        before = _loading_metadata.set(getattr(state_dict, "_metadata", None))
        try:
            return load_state_dict(self, state_dict, *args, **kwargs)
        finally:
            _loading_metadata.reset(before)

    for wrapper in (zero_all, require_all, load_all):
        setattr(Module, wrapper.__name__, wrapper)

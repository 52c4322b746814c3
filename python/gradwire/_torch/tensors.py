"""The class and the Python attributes of a tensor subclass."""

import sys

import torch


def state_of(tensor: torch.Tensor) -> object:
    """The attributes that pickle would save, or None."""
    return torch._utils._get_obj_state(tensor) or None


def set_state(tensor: torch.Tensor, state: object) -> None:
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether `register_hook` or `retain_grad` has asked for its gradient."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def with_class(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """`tensor` as an instance of `kind`, with its place in the graph, leaf or not."""
    try:
        tensor.__class__ = kind
    except TypeError:  # the subclass has slots
        if tensor.is_leaf:
            return torch.Tensor._make_subclass(kind, tensor, tensor.requires_grad)
        with torch.enable_grad():
            return tensor.as_subclass(kind)
    return tensor


def is_async_collective(tensor: torch.Tensor) -> bool:
    """Whether `tensor` wraps the pending result of a collective, as in tensor parallelism."""
    return _is_instance(
        tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
    )


def is_dtensor(tensor: torch.Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def _is_instance(tensor: torch.Tensor, module: str, name: str) -> bool:
    """Does not import the module, which is slow."""
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))

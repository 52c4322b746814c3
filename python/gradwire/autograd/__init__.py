"""Autograd across workers, with the names of `torch.distributed.autograd`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch

from gradwire._extension import native
from gradwire._worker import worker
from gradwire.rpc._contexts import checked_id

__all__ = ["attach", "backward", "context", "get_gradients"]


class context(native.NewContext):
    """Records the calls made inside it, and those that they make, so that gradients cross them.

    `with context() as context_id:` gives an id that is the same on every worker. Leaving releases
    the graph and the gradients everywhere. A thread can be in one context at a time.

    Inside it, plain `loss.backward()` and `torch.autograd.grad` cross workers too.
    """

    def __init__(self) -> None:
        super().__init__(worker)


def attach(context_id: int) -> AbstractContextManager[int]:
    """Brings a context to this thread, so that its calls are recorded too. Does not release it."""
    return native.ContextSwitch(worker(), checked_id(context_id))


def backward(
    context_id: int,
    roots: torch.Tensor | Iterable[torch.Tensor],
    retain_graph: bool = False,
    *,
    grad_tensors: torch.Tensor | Iterable[torch.Tensor | None] | None = None,
    create_graph: bool = False,
) -> None:
    """Adds the gradients of `roots` to the context, on every worker, and leaves `.grad` alone.

    Roots are scalars unless `grad_tensors` gives their gradients. `create_graph` implies
    `retain_graph`. An error on any worker stops the pass everywhere, and is the cause of the
    RuntimeError raised here.
    """
    worker().backward(
        checked_id(context_id),
        _listed("roots", roots),
        [] if grad_tensors is None else _listed("grad_tensors", grad_tensors),
        bool(retain_graph),
        bool(create_graph),
    )


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradients of this worker's leaves in the context. A leaf that got none is absent."""
    return worker().gradients(checked_id(context_id))


def _listed(name: str, tensors: object) -> list[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    if not isinstance(tensors, Iterable):
        raise TypeError(f"incompatible function arguments: {name} must be tensors, not {tensors!r}")
    return list(tensors)

"""The tensors in nested containers, by way of torch's private pytree module."""

from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import torch
from torch.utils._pytree import tree_iter, tree_map_only

T = TypeVar("T")


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return (each for each in tree_iter(value) if isinstance(each, torch.Tensor))


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: T) -> T:
    return cast(T, tree_map_only(torch.Tensor, function, value))


def on_cpu(value: T, copy: bool = False) -> T:
    """`value` with each tensor detached and on the CPU, where sending needs no device map."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=copy)

    return map_tensors(moved, value)

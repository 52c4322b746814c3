"""The states of the objects that a checkpoint or a snapshot holds."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gradwire._torch.trees import map_tensors


def check_objects(function: str, model: object, others: Iterable[object]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module first, not a {type(model).__name__}")
    for each in others:
        has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not has_state and not isinstance(each, torch.Generator):
            raise TypeError(
                f"{function} takes generators, and objects with state_dict() and "
                f"load_state_dict(), but not a {type(each).__name__}"
            )


def get_state(holder: Any) -> Any:
    return holder.get_state() if isinstance(holder, torch.Generator) else holder.state_dict()


def set_state(holder: Any, state: Any) -> None:
    if isinstance(holder, torch.Generator):
        holder.set_state(state)
    else:
        holder.load_state_dict(state)


def take_apart(state: object) -> tuple[Any, list[torch.Tensor]]:
    """The outline of `state`, a copy with a placeholder for each tensor, and the tensors."""
    tensors: list[torch.Tensor] = []
    placeholder = torch.empty(0, device="meta")

    def take(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return placeholder

    return copy.deepcopy(map_tensors(take, state)), tensors


def put_together(outline: object, tensors: Sequence[Any]) -> Any:
    rest = iter(tensors)
    return map_tensors(lambda _: next(rest), copy.deepcopy(outline))


def parameters_of(holder: object, outline: Any, count: int) -> list[torch.Tensor | None]:
    """For each of the `count` tensors in an optimizer's state, the parameter that it belongs to."""
    found: list[torch.Tensor | None] = [None] * count
    if isinstance(holder, torch.optim.Optimizer):
        numbered = put_together(outline, [torch.tensor(place) for place in range(count)])
        numbers = (it for group in numbered["param_groups"] for it in group["params"])
        parameters = (it for group in holder.param_groups for it in group["params"])
        for number, parameter in zip(numbers, parameters, strict=True):
            for place in take_apart(numbered["state"].get(number))[1]:
                found[int(place)] = parameter
    return found


def parameter_names(holder: object, model: torch.nn.Module) -> list[str]:
    """An optimizer's parameters, by their names in the model, or else by their shapes."""
    if not isinstance(holder, torch.optim.Optimizer):
        return []
    names = {id(each): name for name, each in model.named_parameters()}
    stepped = (each for group in holder.param_groups for each in group["params"])
    return [names.get(id(each), str(tuple(each.shape))) for each in stepped]

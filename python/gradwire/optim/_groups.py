"""Parameter groups, as the user gives them."""

from collections.abc import Iterable
from typing import Any

import torch

from gradwire.rpc._rref import RRef

Group = dict[str, Any]

_MEMBERS = ("params", "param_names")


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def checked(group: Group) -> Group:
    """A copy with a list of parameters, whose names, if they came with any, are listed apart."""
    if not isinstance(group, dict):
        raise TypeError(f"a parameter group must be a dict, not a {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"a parameter group needs the key 'params', but has only {list(group)}")
    members = listed(group["params"])
    names = [member[0] for member in members if isinstance(member, tuple)]
    parameters = [member[1] if isinstance(member, tuple) else member for member in members]
    for parameter in parameters:
        if not isinstance(parameter, (RRef, torch.Tensor)):
            raise TypeError(
                f"expected a parameter or an RRef to one, not a {type(parameter).__name__}"
            )
    if names and len(names) != len(parameters):
        raise ValueError("either all parameters of a group have names, or none")
    return group | {"params": parameters} | ({"param_names": names} if names else {})


def listed(parameters: Iterable[Any] | RRef[Any]) -> list[Any]:
    if isinstance(parameters, (RRef, torch.Tensor)):
        return [parameters]
    if isinstance(parameters, (set, frozenset)):
        raise TypeError("parameters must come in a list: a set has another order in each run")
    return list(parameters)


def select(group: Group, places: list[int]) -> Group:
    """The group with only some of its parameters."""
    return group | {key: [group[key][i] for i in places] for key in _MEMBERS if key in group}


def complete(group: Group, options: Group) -> None:
    for key, value in options_of(options).items():
        group.setdefault(key, value)

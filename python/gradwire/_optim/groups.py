"""Parameter groups, as the user gives them and as schedulers change them."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from gradwire._errands import on_cpu
from gradwire._rref import RRef

Group = dict[str, Any]
# The index of a group, an option, and its new value.
Change = tuple[int, str, Any]

_MEMBERS = ("params", "param_names")
_UNKNOWN = object()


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


class SentOptions:
    """What the owners were last told of each group.

    Only what has changed since travels with a step. That keeps the message small, and spares what
    an optimizer itself keeps in its groups.
    """

    def __init__(self, groups: list[Group]) -> None:
        self._groups: list[Group] = []
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        self._groups.append({key: _frozen(value) for key, value in options_of(group).items()})

    def changes(self, groups: list[Group]) -> list[Change]:
        if len(groups) != len(self._groups):
            raise RuntimeError("the number of param_groups has changed: use add_param_group")
        return [
            (index, key, _snapshot(value))
            for index, sent in enumerate(self._groups)
            for key, value in groups[index].items()
            if (old := sent.get(key, _UNKNOWN)) is not value
            and key not in _MEMBERS
            and old != _frozen(value)
        ]

    def doubt(self, changes: list[Change]) -> None:
        """A step that fails may leave each owner with the old value or the new one."""
        for index, key, _ in changes:
            self._groups[index].pop(key, None)

    def confirm(self, changes: list[Change]) -> None:
        for index, key, value in changes:
            self._groups[index][key] = _frozen(value)


def _snapshot(value: object) -> object:
    return value if type(value) is float else on_cpu(value, copy=True)


def _frozen(value: Any) -> object:
    """Comparable, and safe from changes in place, which schedulers make to a tensor."""
    if isinstance(value, (list, tuple)):
        items = tuple(map(_frozen, value))
        return value if type(value) is tuple and all(map(operator.is_, items, value)) else items
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value

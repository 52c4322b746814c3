"""Parameters on a C++ worker, which has libtorch's optimizers instead of the user's class."""

from typing import Any

import torch

from gradwire._errands import Errand, on_cpu
from gradwire._optim.groups import Change, Group, options_of
from gradwire._optim.owners import Owner
from gradwire._optim.share import Recipe, StateDict
from gradwire._rref import RRef

_PREFIX = "gradwire.optimizer."
_ALGORITHMS = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")


class CppOwner(Owner):
    """Words the errands for the functions that every worker defines, in plain values."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        super().__init__()
        self._name = name
        # Python's class checks the options and has the defaults, which are not all libtorch's.
        sample = recipe.factory([torch.zeros(1, device="cpu")], *recipe.args, **recipe.kwargs)
        self._algorithm = type(sample).__name__
        if not any(type(sample) is getattr(torch.optim, each) for each in _ALGORITHMS):
            raise TypeError(
                f"'{name}' is a C++ worker, which cannot run {type(sample).__qualname__}. "
                f"It has torch.optim's {', '.join(_ALGORITHMS)}"
            )
        self._defaults = sample.defaults
        self._decoupled = bool(sample.defaults.get("decoupled_weight_decay"))
        if self._decoupled:
            self._algorithm = "AdamW"

    def errand(self, operation: str, *args: object) -> Errand:
        return self.share, _PREFIX + operation, (self.share, *args)

    def identify(self, rrefs: list[RRef[Any]]) -> Errand:
        return rrefs[0], _PREFIX + "identify", (rrefs,)

    def create(self, recipe: Recipe, groups: list[Group]) -> Errand:
        arguments = (self._algorithm, [self._plain_group(group) for group in groups])
        return groups[0]["params"][0], _PREFIX + "create", arguments

    def created(self, result: Any) -> tuple[Group, list[Group]]:
        self.share = result
        return self._defaults, []

    def add_group(self, group: Group) -> Errand:
        return self.errand("add_group", self._plain_group(group))

    def add_state(self, whole: StateDict, result: Any) -> None:
        whole["state"].update({self.parameters[place]: state for place, state in result.items()})

    def load(self, whole: StateDict) -> Errand:
        part = self._part_of(whole)
        state = {place: dict(each) for place, each in part["state"].items() if type(place) is int}
        changes = [
            (index, key, value)
            for index, group in enumerate(part["param_groups"])
            for key, value in self._plain(self._defaults | group).items()
        ]
        return self.errand("load", on_cpu(state), changes)

    def loaded(self, result: Any) -> list[Group]:
        return [self._defaults for _ in self.groups]

    def _own(self, changes: list[Change]) -> list[Change]:
        return [
            (index, key, plain)
            for index, key, value in super()._own(changes)
            for plain in self._plain({key: value}).values()
        ]

    def _plain_group(self, group: Group) -> Group:
        return self._plain(self._defaults | group) | {"params": group["params"]}

    def _plain(self, group: Group) -> Group:
        """The options that decide the result, and not only how Python's class computes it."""
        fixed = {"maximize": False, "differentiable": False}
        for key, only in (fixed | {"decoupled_weight_decay": self._decoupled}).items():
            if bool(group.get(key, only)) != only:
                raise ValueError(
                    f"'{self._name}' is a C++ worker, whose {self._algorithm} cannot run with "
                    f"{key}={group[key]}"
                )
        options = options_of(group)
        return {key: _number(options[key]) for key in self._defaults if key in options}


def _number(value: Any) -> object:
    if isinstance(value, (tuple, list)):
        return list(map(_number, value))
    return value.item() if hasattr(value, "item") else value

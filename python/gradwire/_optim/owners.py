"""The trainer's view of each worker that owns some of an optimizer's parameters."""

from typing import Any

from gradwire._errands import Errand, on_cpu
from gradwire._optim import share
from gradwire._optim.groups import Change, Group, options_of
from gradwire._optim.share import Recipe, StateDict
from gradwire._rref import RRef


class Owner:
    """Words the errands for one Python worker, in that worker's numbering."""

    share: RRef[Any]

    def __init__(self) -> None:
        # For each of its groups and parameters, the index in the whole optimizer.
        self.groups: list[int] = []
        self.parameters: list[int] = []
        self.identities: set[int] = set()

    def errand(self, operation: str, *args: object) -> Errand:
        return self.share, (self.share, operation), args

    def identify(self, rrefs: list[RRef[Any]]) -> Errand:
        return rrefs[0], share.identify, (rrefs,)

    def create(self, recipe: Recipe, groups: list[Group]) -> Errand:
        return groups[0]["params"][0], share.create, (recipe, groups)

    def created(self, result: Any) -> tuple[Group, list[Group]]:
        """Takes the result of `create`, and returns the defaults and, if they may be others, each
        group's options.
        """
        self.share, defaults, options = result
        return defaults, options

    def add_group(self, group: Group) -> Errand:
        return self.errand("add_group", group)

    def step(self, changes: list[Change]) -> Errand:
        return self.errand("step", changes and self._own(changes))

    def add_state(self, whole: StateDict, result: Any) -> None:
        """Takes this owner's state. Of what belongs to no parameter, the last owner's counts."""
        for key, value in result["state"].items():
            whole["state"][self.parameters[key] if isinstance(key, int) else key] = value
        for index, group in zip(self.groups, result["param_groups"], strict=True):
            whole["param_groups"][index].update(options_of(group))
        whole.update({k: v for k, v in result.items() if k not in ("state", "param_groups")})

    def load(self, whole: StateDict) -> Errand:
        return self.errand("load", on_cpu(self._part_of(whole), copy=self.share.is_owner()))

    def loaded(self, result: Any) -> list[Group]:
        """Takes the result of `load`, and returns each group's options."""
        return list(result)

    def _own(self, changes: list[Change]) -> list[Change]:
        return [(self.groups.index(i), key, new) for i, key, new in changes if i in self.groups]

    def _part_of(self, whole: StateDict) -> StateDict:
        """The state dict of a plain optimizer over this owner's parameters."""
        keys = [key for group in whole["param_groups"] for key in group["params"]]
        places = {keys[index]: place for place, index in enumerate(self.parameters)}
        others = set(keys) - places.keys()
        state = {places.get(k, k): value for k, value in whole["state"].items() if k not in others}
        groups = [
            options_of(group) | {"params": [places[k] for k in group["params"] if k in places]}
            for group in (whole["param_groups"][index] for index in self.groups)
        ]
        return whole | {"state": state, "param_groups": groups}

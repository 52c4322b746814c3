"""What runs on the owner of some parameters."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from gradwire._errands import on_cpu
from gradwire._extension import native
from gradwire._optim.groups import Change, Group, options_of
from gradwire._rref import RRef
from gradwire._worker import worker

T = TypeVar("T")

StateDict = dict[str, Any]


class Recipe(NamedTuple):
    factory: Callable[..., torch.optim.Optimizer]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def identify(rrefs: list[RRef[Any]]) -> list[int]:
    """Equal numbers for references to one tensor."""
    values = [rref.local_value() for rref in rrefs]
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"can only optimize Tensors, but got a {type(value).__name__}")
        if not (value.is_leaf or value.retains_grad):
            raise ValueError(
                "can't optimize a non-leaf Tensor. A parameter that is sent inside an autograd "
                "context arrives as one, so send it outside"
            )
    return list(map(id, values))


def create(recipe: Recipe, groups: list[Group]) -> tuple[RRef["Share"], Group, list[Group]]:
    """A share, with the defaults of its optimizer and the options of each group."""
    share = Share(recipe, [_resolved(group) for group in groups])
    return RRef(share), *on_cpu((share.defaults(), share.options()))


class Share:
    """The user's optimizer over one owner's parameters.

    The gradients meant are those of the call's context, or `.grad` if it has none. All that touches
    them or the state holds the lock that keeps the steps of several trainers apart.
    """

    def __init__(self, recipe: Recipe, groups: list[Group]) -> None:
        self._parameters = [each for group in groups for each in group["params"]]
        self._layout = _layout_of(groups)
        # Not every optimizer takes groups.
        bare = len(groups) == 1 and len(groups[0]) == 1
        self._optimizer = recipe.factory(
            list(self._parameters) if bare else groups, *recipe.args, **recipe.kwargs
        )
        _refuse_if_it_needs_a_closure(self._optimizer)
        self._regrouped = _layout_of(getattr(self._optimizer, "param_groups", [])) != self._layout

    def defaults(self) -> Group:
        return dict(getattr(self._optimizer, "defaults", {}))

    def options(self) -> list[Group]:
        if self._regrouped:
            return [{} for _ in self._layout]
        return [options_of(group) for group in self._groups()]

    def add_group(self, group: Group) -> None:
        resolved = _resolved(group)

        def add() -> None:
            self._groups()
            self._optimizer.add_param_group(resolved)
            self._parameters = self._parameters + resolved["params"]

        self._locked(add)

    def step(self, changes: list[Change]) -> None:
        def change_and_step() -> None:
            for index, key, value in changes:
                group = self._groups()[index]
                group[key] = _beside(group.get(key), value)
            self._optimizer.step()

        routine = change_and_step if changes else self._optimizer.step
        worker().step(native.current_context(), self._parameters, routine, native.Access.STEP)

    def zero_grad(self, set_to_none: bool) -> None:
        """Clears `.grad`, and the gradients in the call's context too."""
        # A class of the user's may be older than the argument.
        arguments = () if set_to_none else (False,)
        for context in {0, native.current_context()}:
            worker().step(context, self._parameters, lambda: self._optimizer.zero_grad(*arguments), native.Access.CLEAR)

    def norms(self, norm_type: float) -> torch.Tensor:
        return worker().step(native.current_context(), self._parameters, lambda: native.gradient_norms(self._parameters, norm_type), native.Access.NORM)

    def scale(self, factor: float) -> None:
        self._locked(lambda: native.scale_gradients(self._parameters, factor))

    def state(self) -> StateDict:
        def copy() -> StateDict:
            self._groups()
            return on_cpu(self._optimizer.state_dict(), copy=True)

        return self._locked(copy)

    def load(self, state: StateDict) -> list[Group]:
        """Returns the options, which the optimizer completes if the state is an old one."""

        def load() -> list[Group]:
            before = self._groups()
            self._optimizer.load_state_dict(state)
            for old, new in zip(before, self._groups(), strict=True):
                new.update({key: _beside(old.get(key), new[key]) for key in options_of(new)})
            return on_cpu(self.options(), copy=True)

        return self._locked(load)

    def _locked(self, routine: Callable[[], T]) -> T:
        return worker().step(native.current_context(), self._parameters, routine)

    def _groups(self) -> list[Group]:
        if self._regrouped:
            raise RuntimeError(
                f"{type(self._optimizer).__name__} has made other parameter groups than it was "
                "given, so their options cannot be changed or saved. Give DistributedOptimizer "
                "the groups instead"
            )
        return self._optimizer.param_groups


def _refuse_if_it_needs_a_closure(optimizer: torch.optim.Optimizer) -> None:
    try:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
    except ValueError:  # an extension's method has no signature
        return
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"DistributedOptimizer cannot run {type(optimizer).__name__}, whose step must call the "
            "closure itself: each owner steps apart, while the loss depends on all of them"
        )


def _resolved(group: Group) -> Group:
    return group | {"params": [rref.local_value() for rref in group["params"]]}


def _layout_of(groups: list[Group]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


def _beside(old: object, new: object) -> object:
    """An option that is a tensor stays on its device."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return new.to(old.device)
    return new

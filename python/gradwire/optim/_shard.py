"""The owner's side of a DistributedOptimizer, which the native shard service calls."""

import collections
import inspect
import sys
from typing import Any

import torch

from gradwire._torch.trees import on_cpu
from gradwire.optim import _separability
from gradwire.optim._groups import Group, options_of
from gradwire.optim._spec import OptimizerSpec
from gradwire.rpc._rref import RRef

StateDict = dict[str, Any]
# The state by parameter index, the options of each group, and the rest of a state dict or None.
StateParts = tuple[dict[int, Any], list[Group], StateDict | None]


def split_state(state: StateDict) -> StateParts:
    """Numbers the parameters through the groups, whatever keys the state dict has for them."""
    keys = [key for group in state["param_groups"] for key in group["params"]]
    by_key = state["state"]
    parameters = {index: by_key[key] for index, key in enumerate(keys) if key in by_key}
    rest = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    known = set(keys)
    if shared := {k: v for k, v in by_key.items() if k not in known and not isinstance(k, int)}:
        rest["state"] = shared
    return parameters, list(map(options_of, state["param_groups"])), rest or None


def join_state(parts: StateParts, sizes: list[int]) -> StateDict:
    """The inverse of `split_state`, for groups of the given sizes."""
    parameters, options, rest = parts
    rest = dict(rest or {})
    groups, count = [], 0
    for group, size in zip(options, sizes, strict=True):
        groups.append(group | {"params": list(range(count, count := count + size))})
    return {"state": parameters | rest.pop("state", {}), "param_groups": groups} | rest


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


def check_separable(
    spec: OptimizerSpec, groups: list[Group], splits_group: bool, starts_late: bool
) -> None:
    _separability.check_separable(spec, list(map(_resolved, groups)), splits_group, starts_late)


class OptimizerShard:
    """The user's optimizer over one owner's parameters.

    The service calls the methods under the lock that keeps the steps of several trainers apart,
    with the gradients in `.grad`. It reads `parameters` without that lock.
    """

    def __init__(self, spec: OptimizerSpec, groups: list[Group]) -> None:
        groups = list(map(_resolved, groups))
        self.parameters = [each for group in groups for each in group["params"]]
        self._layout = _layout_of(groups)
        self.optimizer = spec.build(groups)
        _refuse_if_it_needs_a_closure(self.optimizer)
        self._regrouped = _layout_of(getattr(self.optimizer, "param_groups", [])) != self._layout

    def defaults(self) -> Group:
        return on_cpu(dict(getattr(self.optimizer, "defaults", {})))

    def options(self) -> list[Group]:
        if self._regrouped:
            return [{} for _ in self._layout]
        return on_cpu([options_of(group) for group in self._groups()], copy=True)

    def add_group(self, group: Group) -> None:
        resolved = _resolved(group)
        self._groups()
        self.optimizer.add_param_group(resolved)
        self.parameters = self.parameters + resolved["params"]

    def set_options(self, changes: list[tuple[int, str, Any]]) -> None:
        groups = self._groups()
        for index, key, value in changes:
            groups[index][key] = _to_device_of(groups[index].get(key), value)

    def zero_grad(self, set_to_none: bool) -> None:
        # A class of the user's may be older than the argument.
        self.optimizer.zero_grad(*(() if set_to_none else (False,)))

    def pieces(self) -> list[tuple[int, str, int]]:
        """For each DTensor: its index, a key that all ranks have for it, and this rank.

        The ranks of a mesh must list its tensors in one order, as their collectives need anyway.
        """
        if (dtensor := _dtensor_class()) is None:
            return []
        counts: collections.Counter[str] = collections.Counter()
        found = []
        for index, parameter in enumerate(self.parameters):
            if isinstance(parameter, dtensor):
                ranks = str(parameter.device_mesh.mesh.tolist())
                counts[ranks] += 1
                found.append((index, f"{ranks} {counts[ranks]}", parameter.device_mesh.get_rank()))
        return found

    def plain_norm(self, norm: Any) -> Any:
        dtensor = _dtensor_class()
        return norm.full_tensor() if dtensor and isinstance(norm, dtensor) else norm

    def state(self) -> StateParts:
        self._groups()
        return split_state(on_cpu(self.optimizer.state_dict(), copy=True))

    def prepare_load(self, parts: StateParts) -> StateDict:
        """A copy for `load`, since an optimizer keeps the tensors that it is given."""
        sizes = [len(group["params"]) for group in self._groups()]
        if len(sizes) != len(parts[1]):
            raise ValueError(f"this owner has {len(sizes)} parameter groups, not {len(parts[1])}")
        return on_cpu(join_state(parts, sizes), copy=True)

    def load(self, state: StateDict) -> list[Group]:
        """Returns the options, which the optimizer completes if the state is an old one."""
        before = self._groups()
        self.optimizer.load_state_dict(state)
        for old, new in zip(before, self._groups(), strict=True):
            new.update({key: _to_device_of(old.get(key), new[key]) for key in options_of(new)})
        return self.options()

    def _groups(self) -> list[Group]:
        if self._regrouped:
            raise RuntimeError(
                f"{type(self.optimizer).__name__} has made other parameter groups than it was "
                "given, so their options cannot be changed or saved. Give DistributedOptimizer "
                "the groups instead"
            )
        return self.optimizer.param_groups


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


def _dtensor_class() -> Any:
    """None in a process that has no DTensors, which is spared the slow import."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _resolved(group: Group) -> Group:
    return group | {"params": [rref.local_value() for rref in group["params"]]}


def _layout_of(groups: list[Group]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


def _to_device_of(old: object, new: object) -> object:
    """An option that is a tensor stays on its device."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return new.to(old.device)
    return new

"""Tells by experiment whether an optimizer couples its parameters.

Each owner runs an instance of its own, which is right only if the instances together step as one
instance over all parameters does. That is tried here on small sample parameters.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gradwire.optim._groups import Group, options_of
from gradwire.optim._spec import OptimizerSpec

_STEPS = 24
# In these steps one half of the parameters has no gradient. They come last, since not every
# optimizer allows that.
_FIRST_IDLE_STEP = 20
_LATE_START = 4
_MOST_GROUPS = 3
_LONGEST_SIDE = 8
# Of the distance that a parameter has moved.
_TOLERANCE = 1e-3
# Of the distance between two equal runs, for an optimizer that draws random numbers.
_NOISE_FACTOR = 30


class _Experiment(NamedTuple):
    spec: OptimizerSpec
    groups: list[Group]
    splits_group: bool
    starts_late: bool
    sparse: bool


def check_separable(
    spec: OptimizerSpec, groups: list[Group], splits_group: bool, starts_late: bool
) -> None:
    """`groups` has this owner's parameters, of which only the shapes and devices are used.

    `splits_group` says that a group spans owners, and `starts_late` that one gets its first
    parameters from `add_param_group`. An optimizer that cannot step the samples passes.
    """
    if isinstance(spec.factory, type) and spec.factory.__module__.startswith("torch.optim."):
        return
    for late in (False, True) if starts_late else (False,):
        for sparse in (False, True):
            experiment = _Experiment(spec, groups[:_MOST_GROUPS], splits_group, late, sparse)
            runs = [_trajectory(experiment, apart) for apart in (False, False, True)]
            steps = min(map(len, runs))
            if steps < 2 + _LATE_START * late:
                continue
            if _differ(*(torch.stack(run[:steps]) for run in runs)):
                raise TypeError(_refusal(spec, late))
            break


def _refusal(spec: OptimizerSpec, late: bool) -> str:
    name = getattr(spec.factory, "__qualname__", repr(spec.factory))
    if late:
        return (
            f"cannot add a group on a new owner to {name}: it keeps state for all its parameters "
            "together, which that owner would lack. Give all groups to the constructor"
        )
    return (
        f"{name} couples its parameters: in a trial, two instances over one half each stepped "
        "otherwise than one over all. DistributedOptimizer runs an instance on each owner, so keep "
        "these parameters on one worker, or give each owner's a DistributedOptimizer of their own"
    )


def _differ(whole: torch.Tensor, again: torch.Tensor, apart: torch.Tensor) -> bool:
    """Each has the dimensions step, half and element."""

    def largest(values: torch.Tensor) -> torch.Tensor:
        return values.nan_to_num(0, 0, 0).abs().amax(dim=(0, 2))

    rounding = 4 * torch.finfo(whole.dtype).eps * largest(whole)
    allowed = (
        rounding + _TOLERANCE * largest(whole - whole[0]) + _NOISE_FACTOR * largest(whole - again)
    )
    return bool((largest(whole - apart) > allowed).any())


def _trajectory(experiment: _Experiment, apart: bool) -> list[torch.Tensor]:
    """The samples at the start and after each step, as far as the optimizer gets."""
    points: list[torch.Tensor] = []
    with contextlib.suppress(Exception):  # a fault that matters shows with the real parameters
        points.extend(_train(experiment, apart))
    return points


def _train(experiment: _Experiment, apart: bool) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    halves = [
        [_sample_parameter(group["params"][0], size, generator) for group in experiment.groups]
        for size in (0.01, 0.1)
    ]
    directions = [_like(each, 1, generator) for each in halves[0]]
    first, second = (_groups_of(experiment, [half]) for half in halves)
    if experiment.starts_late:
        optimizers = [_build(experiment.spec, first)]
    elif apart:
        optimizers = [_build(experiment.spec, first), _build(experiment.spec, second)]
    else:
        groups = _groups_of(experiment, halves) if experiment.splits_group else first + second
        optimizers = [_build(experiment.spec, groups)]

    for step in range(_STEPS + 1):
        yield torch.stack([torch.cat([p.detach().cpu().flatten() for p in h]) for h in halves])
        if experiment.starts_late and step == _LATE_START:
            if apart:
                optimizers.append(_build(experiment.spec, second))
            for group in [] if apart else second:
                optimizers[0].add_param_group(group)
        # One half's gradients are small and steady, and the other's large and erratic, so that
        # whatever is computed over both differs much from its value for either.
        for steady, erratic, direction in zip(*halves, directions, strict=True):
            steady.grad = 0.1 * direction + _like(steady, 0.02, generator)
            erratic.grad = _like(erratic, 10 ** (step % 3) * 3, generator)
            if experiment.sparse:
                steady.grad, erratic.grad = steady.grad.to_sparse(1), erratic.grad.to_sparse(1)
            if step >= _FIRST_IDLE_STEP and step % 2 == 0:
                steady.grad = None
        for optimizer in optimizers:
            optimizer.step()


def _like(tensor: torch.Tensor, size: float, generator: torch.Generator) -> torch.Tensor:
    return (torch.randn(tensor.shape, generator=generator, device="cpu") * size).to(tensor)


def _sample_parameter(
    parameter: torch.Tensor, size: float, generator: torch.Generator
) -> torch.Tensor:
    shape = [max(2, min(side, _LONGEST_SIDE)) for side in parameter.shape]
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    device = "cpu" if parameter.is_meta else parameter.device
    return torch.nn.Parameter(
        _like(torch.empty(shape, dtype=dtype, device=device), size, generator)
    )


def _groups_of(experiment: _Experiment, halves: list[list[torch.Tensor]]) -> list[Group]:
    groups = []
    for group, *parameters in zip(experiment.groups, *halves, strict=True):
        groups.append({key: _copy(value) for key, value in options_of(group).items()})
        groups[-1]["params"] = parameters
        if "param_names" in group:
            groups[-1]["param_names"] = group["param_names"][:1] * len(parameters)
    return groups


def _build(spec: OptimizerSpec, groups: list[Group]) -> torch.optim.Optimizer:
    given = {id(each) for group in groups for each in group["params"]}
    args = tuple(map(_copy, spec.args))
    kwargs = {key: _copy(value) for key, value in spec.kwargs.items()}
    optimizer = OptimizerSpec(spec.factory, args, kwargs).build(groups)
    taken = itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)
    if not given.issuperset(map(id, taken)):
        raise ValueError("the optimizer has other parameters too, which a trial must not move")
    for group in optimizer.param_groups:
        if "lr" in group and group["lr"] == 0:  # as before a warm-up
            group["lr"] = group["lr"] + 1e-3
    return optimizer


def _copy(value: Any) -> Any:
    """So that the trial does not advance a counter or a generator of the real optimizer's."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value

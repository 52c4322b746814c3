"""Reads a checkpoint into a model and its companions, wherever their tensors are."""

import collections
import contextlib
import copy
import hashlib
import io
import os
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from gradwire import _worker
from gradwire._checkpoint.manifest import Manifest
from gradwire._checkpoint.states import (
    check_objects,
    get_state,
    parameter_names,
    parameters_of,
    put_together,
    set_state,
)
from gradwire._extension import native
from gradwire._split.shard_files import dtype_in, read_files
from gradwire._split.weights import Weight, check_shape, file_in, list_names
from gradwire._torch.remote_tensor import empty_on
from gradwire._torch.trees import map_tensors


def load(folder: str | os.PathLike[str], model: Module, *others: object) -> None:
    """Restores what `save` was given, in the same order. The last of `others` may be left out.

    The model may be split in any way, or not at all. If a file is missing, truncated or does not
    match, this raises and changes nothing. It runs no code from the files.
    """
    check_objects("load", model, others)
    folder = Path(folder).absolute()
    manifest = Manifest.read(folder)
    weights = manifest.locate(folder)
    holders = (model, *others)
    classes = [type(each).__name__ for each in holders]
    if len(classes) > len(manifest.classes) or classes[1:] != manifest.classes[1 : len(classes)]:
        raise ValueError(
            f"the checkpoint in {folder} holds {', '.join(manifest.classes)}, but load() was given "
            f"{', '.join(classes)}"
        )

    fresh, in_place = _Reads(), _Reads()
    states = []
    outlines = _read_outlines(folder, manifest)
    for holder, outline, names in zip(holders, outlines, manifest.tensors, strict=False):
        sources = [weights[name] for name in names]
        if isinstance(holder, Module):
            states.append(_plan_module(holder, outline, sources, fresh, in_place, folder))
        else:
            states.append(_plan_other(holder, outline, sources, fresh, folder))
    for holder, saved in zip(holders, manifest.parameters, strict=False):
        for ours, theirs in zip(parameter_names(holder, model), saved, strict=True):
            if ours != theirs:
                raise ValueError(
                    f"the optimizer has the parameter '{ours}' where the checkpoint in {folder} "
                    f"has '{theirs}'. Give it the same parameters, in the same order"
                )
    fresh.run()
    with contextlib.ExitStack() as undo:
        for holder, state in zip(holders, states, strict=True):
            if not isinstance(holder, Module):
                undo.callback(set_state, holder, _state_to_return_to(holder))
                set_state(holder, state)
        in_place.run()
        undo.pop_all()
    for holder, state in zip(holders, states, strict=True):
        if isinstance(holder, Module):
            holder.load_state_dict(state)  # for hooks and extra state
    if _worker.current is not None:
        _worker.current.synchronize_tensors()


class _Reads:
    """Tensors to fill from files. Several may have one source."""

    def __init__(self) -> None:
        self._targets = collections.defaultdict[Weight, dict[object, torch.Tensor]](dict)

    def add(self, source: Weight, target: torch.Tensor) -> torch.Tensor:
        self._targets[source][_place_of(target)] = target
        return target

    def add_new(self, source: Weight, owner: str | None = None) -> torch.Tensor:
        return self.add(source, empty_on(owner, source.shape, dtype_in(source.path, source.name)))

    def run(self) -> None:
        while self._targets:
            files = collections.defaultdict[Path, dict[str, torch.Tensor]](dict)
            for source, targets in list(self._targets.items()):
                files[source.path][source.name] = targets.popitem()[1]
                if not targets:
                    del self._targets[source]
            read_files(files, "Loading")


def _place_of(tensor: torch.Tensor) -> object:
    return native.describe_storage(tensor)[0], tensor.storage_offset(), tensor.stride()


def _read_outlines(folder: Path, manifest: Manifest) -> Any:
    path = file_in(folder, manifest.outlines)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest.outlines_hash:
        raise ValueError(f"the file {path} is truncated, or belongs to another checkpoint")
    return torch.load(io.BytesIO(content), weights_only=True)


def _plan_module(
    module: Module, outline: Any, sources: list[Weight], fresh: _Reads, own: _Reads, folder: Path
) -> Any:
    """Parameters and buffers are read in place, since a worker may have no room for them twice."""
    saved, state = put_together(outline, sources), module.state_dict()
    for words, names in (
        ("lacks", state.keys() - saved),
        ("has no place for", saved.keys() - state),
    ):
        if names:
            subject = f"the checkpoint in {folder}" if words == "lacks" else "the model"
            raise ValueError(f"{subject} {words} {list_names(sorted(names))}")
    tensors = (*module.parameters(), *module.buffers())
    if any(each.is_meta for each in tensors):
        raise ValueError(
            "load() needs a model that has memory. For one on the meta device, first call "
            f"gradwire.split(model, workers, checkpoint={str(folder)!r})"
        )
    places = set(map(_place_of, tensors))
    read_from: dict[object, Weight] = {}
    rest = iter(sources)
    for name, part in outline.items():
        target = state[name]
        if not (isinstance(target, torch.Tensor) and _place_of(target) in places):
            state[name] = map_tensors(lambda _: fresh.add_new(next(rest)), part)
            continue
        check_shape(name, target.shape, source := next(rest))
        if read_from.setdefault(_place_of(target), source) != source:
            raise ValueError(
                f"the model ties '{name}' to another tensor, and {source.path} does not"
            )
        own.add(source, target)
    return state


def _plan_other(
    holder: object, outline: Any, sources: list[Weight], fresh: _Reads, folder: Path
) -> Any:
    """An optimizer's state goes to the owners of its parameters."""
    if isinstance(holder, torch.optim.Optimizer):
        ours, theirs = (
            [len(it["params"]) for it in groups]
            for groups in (holder.param_groups, outline["param_groups"])
        )
        if ours != theirs:
            raise ValueError(
                f"the optimizer has groups of {ours} parameters, but of {theirs} in {folder}"
            )
    tensors = []
    for source, parameter in zip(
        sources, parameters_of(holder, outline, len(sources)), strict=True
    ):
        owner = native.owner_of(parameter) if parameter is not None and source.shape else None
        tensors.append(fresh.add_new(source, owner))
    return put_together(outline, tensors)


def _state_to_return_to(holder: object) -> Any:
    """An optimizer replaces its tensors when it loads, and any other object may write into them."""
    state = get_state(holder)
    return state if isinstance(holder, torch.optim.Optimizer) else copy.deepcopy(state)

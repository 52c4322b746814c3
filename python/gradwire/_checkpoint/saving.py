"""Writes a checkpoint, so that its folder holds a whole one at every moment."""

import contextlib
import copy
import hashlib
import io
import json
import os
import pickle
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from gradwire import _worker
from gradwire._checkpoint.manifest import Manifest
from gradwire._checkpoint.states import check_objects, get_state, parameter_names, take_apart
from gradwire._extension import native
from gradwire._split.shard_files import Tensors, make_durable, write_files
from gradwire._split.weights import INDEX, SINGLE_FILE

# No file is larger, unless one tensor is.
_SHARD_BYTES = 128 << 20
_STAGING = ".gradwire-unfinished-"
# The files of an earlier checkpoint, by `save` or by `save_pretrained`.
_REPLACED = re.compile(
    rf"(model|state)-[0-9a-f]{{12}}(-\d+\.safetensors|\.pt)|model-\d+-of-\d+\.safetensors"
    rf"|{re.escape(SINGLE_FILE)}"
)


def save(folder: str | os.PathLike[str], model: Module, *others: object) -> None:
    """Writes the states of `model` and of the optimizers, schedulers and generators in `others`.

    Each worker writes its own tensors if it can reach the folder, and else sends them here. The
    checkpoint that was in the folder stays whole until this one is. Other files are left alone.
    """
    check_objects("save", model, others)
    if _worker.current is not None:
        _worker.current.synchronize_tensors()  # so that no state is saved after a skipped step
    folder = Path(folder).absolute()
    checkpoint = secrets.token_hex(6)
    outlines, names, weights, rest = _collect(model, others)
    staging = folder / f"{_STAGING}{checkpoint}"
    files = {
        kind: dict(_shards(tensors, staging / f"{kind}-{checkpoint}"))
        for kind, tensors in (("model", weights), ("state", rest))
    }
    manifest = Manifest(
        id=checkpoint,
        classes=[type(each).__name__ for each in (model, *others)],
        outlines=f"state-{checkpoint}.pt",
        outlines_hash=hashlib.sha256(outlines).hexdigest(),
        tensors=names,
        parameters=[parameter_names(each, model) for each in (model, *others)],
        state_map={name: path.name for path, shard in files["state"].items() for name in shard},
        weight_map={name: path.name for path, shard in files["model"].items() for name in shard},
    )
    index = manifest.to_index(total_size=sum(each.nbytes for each in weights.values()))

    for unfinished in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(unfinished, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        write_files(files["model"] | files["state"], checkpoint, "Saving")
        (staging / manifest.outlines).write_bytes(outlines)
        (staging / INDEX).write_text(json.dumps(index, indent=1))
        _write_configuration(model, staging)
        shards = {weight.path.name for weight in manifest.locate(staging).values()}
        _commit(staging, folder, shards)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _collect(
    model: Module, others: tuple[object, ...]
) -> tuple[bytes, list[list[str]], Tensors, Tensors]:
    """The outlines, the names of their tensors, and the tensors of the model and of the others."""
    outlines = []
    names: list[list[str]] = []
    weights: dict[str, torch.Tensor] = {}
    rest: dict[str, torch.Tensor] = {}
    first_names: dict[object, str] = {}
    for number, holder in enumerate((model, *others)):
        state = get_state(holder)
        keys = {id(value): key for key, value in reversed(state.items())} if number == 0 else {}
        outline, tensors = take_apart(state)
        outlines.append(_checked(holder, outline))
        names.append([])
        for place, tensor in enumerate(tensors):
            name = keys.get(id(tensor), f"{number}/{place}")
            if tensor.is_meta or tensor.layout != torch.strided:
                raise ValueError(
                    f"cannot save '{name}' of the {type(holder).__name__}: it is sparse, or on the "
                    "meta device"
                )
            view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
            name = first_names.setdefault((native.describe_storage(tensor)[0], *view), name)
            names[-1].append(name)
            if name not in weights:
                (weights if id(tensor) in keys else rest)[name] = tensor
    return _serialize(outlines), names, weights, rest


def _serialize(value: object) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _checked(holder: object, outline: object) -> object:
    try:
        torch.load(io.BytesIO(_serialize(outline)), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"cannot save the {type(holder).__name__}: loading its state would run code. It may "
            "hold only tensors, numbers, strings and the standard containers"
        ) from error
    return outline


def _shards(tensors: Tensors, stem: Path) -> Iterator[tuple[Path, Tensors]]:
    shards: list[dict[str, torch.Tensor]] = []
    open_shards: dict[str | None, tuple[dict[str, torch.Tensor], int]] = {}
    for name, tensor in tensors.items():
        owner = native.owner_of(tensor)
        shard, size = open_shards.get(owner, ({}, 0))
        if size + tensor.nbytes > _SHARD_BYTES:
            shard, size = {}, 0
        if not shard:
            shards.append(shard)
        shard[name] = tensor
        open_shards[owner] = shard, size + tensor.nbytes
    return ((Path(f"{stem}-{place:05}.safetensors"), each) for place, each in enumerate(shards, 1))


def _write_configuration(model: Any, folder: Path) -> None:
    """What `from_pretrained` needs besides the weights."""
    if not hasattr(type(model), "config_class"):
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _commit(staging: Path, folder: Path, shards: set[str]) -> None:
    """The shards have new names, so the checkpoint changes only when the index is replaced."""
    new = shards | {path.name for path in staging.iterdir()}  # a network folder's list may lag
    for name in new:
        with contextlib.suppress(PermissionError):  # safetensors makes a file for its user alone
            shutil.copymode(staging / INDEX, staging / name)
        make_durable(staging / name)
    for name in sorted(new - {INDEX}, key=lambda each: each.endswith(".json")):
        os.replace(staging / name, folder / name)
    make_durable(folder)
    os.replace(staging / INDEX, folder / INDEX)
    make_durable(folder)
    for path in sorted(folder.iterdir(), key=lambda each: each.name != SINGLE_FILE):
        if path.name not in new and _REPLACED.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                path.unlink()

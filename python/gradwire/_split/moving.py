"""Moves a model's tensors to workers."""

import collections
import os
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch.nn import Module, Parameter

from gradwire._extension import native
from gradwire._split import partition, profiling, resources
from gradwire._split.inventory import Storage, obstacle_to_moving, storages_of
from gradwire._split.materializing import Materializer
from gradwire._split.shard_files import progress_bar
from gradwire._split.weights import find_folder
from gradwire._torch.pipelines import note_split
from gradwire._torch.remote_tensor import make_remote
from gradwire._worker import WorkerInfo, worker

M = TypeVar("M", bound=Module)
Worker = str | int | WorkerInfo

# The allocator keeps what is freed between other blocks, unless it is told to give that back.
_RELEASE_BYTES = 64 << 20


def split(
    model: M,
    workers: Iterable[Worker] | Mapping[str, Worker | None],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    sample: object = None,
) -> M:
    """Moves the parameters and buffers of `model` to `workers`, in place, and returns it.

    Given a list, it keeps repeated blocks whole and in order, and balances memory. With a `sample`
    input it balances time: a tuple stands for the arguments, and a mapping for keyword arguments.
    Given a mapping from the names of modules to workers, it follows that, and leaves the rest.

    `checkpoint` is a folder or a hub name with Hugging Face safetensors. Each worker then reads its
    own tensors from it, and the model may be on the meta device.
    """
    if not isinstance(model, Module):
        raise TypeError(f"split takes a torch.nn.Module, not a {type(model).__name__}")
    storages = storages_of(model)
    if isinstance(workers, Mapping):
        if sample is not None:
            raise TypeError("split takes a sample with a list of workers, and not with a mapping")
        workers = {key: None if to is None else _name_of(to) for key, to in workers.items()}
        chosen = partition.follow(model, storages, workers)
        capacities = _capacities(dict.fromkeys(chosen.values()), storages.values())
    else:
        workers = _distinct_names(workers)
        capacities = _capacities(workers, storages.values())
        chosen = partition.balance(model, storages, capacities)
    for storage in chosen:
        _refuse_if_immovable(storage, allows_meta=checkpoint is not None)

    if checkpoint is not None:
        _refuse_if_too_large(chosen, capacities)
        Materializer(model, storages, find_folder(checkpoint)).run(chosen)
        owners = {storage.name: to for storage, to in chosen.items()}
        storages = storages_of(model)
        chosen = {storages[name]: to for name, to in owners.items()}
    if sample is not None:
        seconds = profiling.measure(model, storages.values(), sample)
        chosen = partition.balance(model, storages, capacities, seconds)

    moves = {storage: to for storage, to in chosen.items() if storage.owner != to}
    freed = 0
    with progress_bar("Splitting", sum(storage.size for storage in moves)) as progress:
        for storage, to in moves.items():
            _move(storage, to)
            progress.update(storage.size)
            if (freed := freed + storage.size) > _RELEASE_BYTES:
                native.release_freed_memory()
                freed = 0
    native.release_freed_memory()
    note_split(model)
    return model


def owner(tensor: torch.Tensor) -> str | None:
    """The name of the worker that holds `tensor`, or None for a local tensor."""
    return native.owner_of(tensor)


def _name_of(member: Worker) -> str:
    return worker().find(member)[0]


def _distinct_names(workers: Iterable[Worker]) -> list[str]:
    if isinstance(workers, (str, int, WorkerInfo)):
        raise TypeError(f"split takes a list of workers, such as [{workers!r}], or a mapping")
    names = list(map(_name_of, workers))
    if not names:
        raise ValueError("split needs at least one worker")
    if len(set(names)) < len(names):
        raise ValueError(f"split was given a worker twice: {names}")
    return names


def _capacities(names: Iterable[str], storages: Iterable[Storage]) -> dict[str, int]:
    """What each worker has free, or holds of this model."""
    capacities = resources.free_bytes_of(names)
    for storage in set(storages):
        if (holder := storage.owner) in capacities:
            capacities[holder] += storage.size
    return capacities


def _refuse_if_too_large(chosen: Mapping[Storage, str], capacities: Mapping[str, int]) -> None:
    sizes = collections.Counter[str]()
    for storage, to in chosen.items():
        sizes[to] += storage.size
    for name, size in sizes.items():
        if size > capacities[name]:
            raise MemoryError(
                f"worker '{name}' would get {size / 1e9:.2f} GB of the model, and has "
                f"{capacities[name] / 1e9:.2f} GB free. Add workers, or build it in a smaller dtype"
            )


def _refuse_if_immovable(storage: Storage, allows_meta: bool) -> None:
    for name, tensor in storage.tensors.items():
        if allows_meta and tensor.is_meta and type(tensor) in (torch.Tensor, Parameter):
            continue
        if obstacle := obstacle_to_moving(tensor):
            raise ValueError(
                f"cannot move '{name}': it {obstacle}. To keep it on the driver, give split a "
                f"mapping with {{'{name}': None}}"
            )


def _move(storage: Storage, to: str) -> None:
    """The tensors change only once the owner has their values, so a failure loses nothing."""
    tensors = {id(each): each for each in (*storage.tensors.values(), *storage.aliases)}.values()
    remote = worker().copy_storage_to(storage.tensor, to, storage.module, True)
    for tensor in tensors:
        make_remote(tensor, remote, isinstance(tensor, Parameter))
    for tensor in tensors:
        gradient = tensor.grad if tensor.is_leaf else None
        if gradient is None or obstacle_to_moving(gradient):
            continue
        if native.describe_storage(gradient)[2] == 1:  # else it is a view of another's memory
            make_remote(gradient, worker().copy_storage_to(gradient, to, None, True), False)

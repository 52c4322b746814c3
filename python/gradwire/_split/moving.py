"""Moves a model's tensors to workers."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
import tqdm.auto
from torch.nn import Module, Parameter

from gradwire._extension import native
from gradwire._split import partition
from gradwire._split.inventory import Storage, obstacle_to_moving, storages_of
from gradwire._torch.remote_tensor import make_remote
from gradwire._worker import WorkerInfo, worker

M = TypeVar("M", bound=Module)
Worker = str | int | WorkerInfo


def split(model: M, workers: Iterable[Worker] | Mapping[str, Worker | None]) -> M:
    """Moves the parameters and buffers of `model` to `workers`, in place, and returns it.

    Given a list, it keeps repeated blocks whole and in order, and balances memory. Given a mapping
    from the names of modules to workers, it follows that, and leaves the rest where it is.
    """
    if not isinstance(model, Module):
        raise TypeError(f"split takes a torch.nn.Module, not a {type(model).__name__}")
    storages = storages_of(model)
    if isinstance(workers, Mapping):
        mapping = {key: None if to is None else _name_of(to) for key, to in workers.items()}
        chosen = partition.follow(model, storages, mapping)
    else:
        chosen = partition.balance(model, storages, _distinct_names(workers))
    for storage in chosen:
        _refuse_if_immovable(storage)
    for name in set(chosen.values()):
        _refuse_other_torch(name)

    moves = {storage: to for storage, to in chosen.items() if storage.owner != to}
    total = sum(storage.size for storage in moves)
    with tqdm.auto.tqdm(
        desc="Splitting", total=total, unit="B", unit_scale=True, leave=False, disable=None
    ) as progress:
        for storage, to in moves.items():
            _move(storage, to)
            progress.update(storage.size)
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


def _refuse_if_immovable(storage: Storage) -> None:
    for name, tensor in storage.tensors.items():
        if obstacle := obstacle_to_moving(tensor):
            raise ValueError(
                f"cannot move '{name}': it {obstacle}. To keep it on the driver, give split a "
                f"mapping with {{'{name}': None}}"
            )


def _refuse_other_torch(name: str) -> None:
    """Operators travel by name, and their arguments change between releases."""
    theirs = worker().call(name, _torch_version, (), None, None)
    if theirs.split(".")[:2] != _torch_version().split(".")[:2]:
        raise RuntimeError(
            f"worker '{name}' has torch {theirs}, and this one has {_torch_version()}. A model "
            "can be split only over workers with the same minor version"
        )


def _torch_version() -> str:
    return str(torch.__version__)


def _move(storage: Storage, to: str) -> None:
    """The tensors change only once the owner has their values, so a failure loses nothing."""
    tensors = {id(each): each for each in (*storage.tensors.values(), *storage.aliases)}.values()
    module = storage.name.rpartition(".")[0] or storage.name if storage.is_parameter else None
    remote = worker().copy_storage_to(storage.tensors[storage.name], to, module)
    for tensor in tensors:
        make_remote(tensor, remote, isinstance(tensor, Parameter))
    for tensor in tensors:
        gradient = tensor.grad if tensor.is_leaf else None
        if gradient is not None and obstacle_to_moving(gradient) is None:
            if native.describe_storage(gradient)[2] == 1:  # else it is a view of another's memory
                make_remote(gradient, worker().copy_storage_to(gradient, to, None), False)

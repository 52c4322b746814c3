"""A copy of the training state on the workers, which outlives any one of them."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradwire._checkpoint.states import (
    get_state,
    parameters_of,
    put_together,
    set_state,
    take_apart,
)
from gradwire._exceptions import WorkerLost
from gradwire._extension import native
from gradwire._split import partition, resources
from gradwire._split.inventory import plain_attributes, storages_of
from gradwire._torch.remote_tensor import make_remote, view_of
from gradwire._worker import worker


@dataclasses.dataclass(eq=False)
class _SavedStorage:
    home: str
    # Tensors of its bytes, on different workers. The first is at home.
    copies: list[torch.Tensor]
    # The storage of the parameter that it must stay with.
    leader: "_SavedStorage | None"

    @property
    def size(self) -> int:
        return len(self.copies[0])


@dataclasses.dataclass(frozen=True)
class _SavedView:
    storage: _SavedStorage
    # The dtype, shape, strides and offset.
    layout: tuple[torch.dtype, Sequence[int], Sequence[int], int]


# A local tensor is saved as a clone.
_Saved = _SavedView | torch.Tensor


class Snapshot:
    """The state of modules and other objects. Each remote storage is kept on two workers.

    It is made in two phases, so that the snapshot before it can be dropped in between. After the
    first, each storage has a copy on another worker, and the state must not change until `detach`
    has given it one at home.
    """

    def __init__(self, holders: Sequence[object], workers: Sequence[str]) -> None:
        self._storages: dict[int, _SavedStorage] = {}
        self._models = [each for each in holders if isinstance(each, Module)]
        modules = dict.fromkeys(each for model in self._models for each in model.modules())
        self._attributes = {
            each: (dict(vars(each)), dict(each.named_buffers(recurse=False))) for each in modules
        }
        tensors = {id(each): each for module in modules for each in _tensors_of(module)}.values()
        self._tensors = [(each, self._save(each)) for each in tensors]
        self._gradients = [
            (each, None if each.grad is None else self._save(each.grad, each))
            for each in tensors
            if isinstance(each, Parameter)
        ]
        self._others = []
        for holder in holders:
            if not isinstance(holder, Module):
                outline, values = take_apart(get_state(holder))
                saved = map(self._save, values, parameters_of(holder, outline, len(values)))
                self._others.append((holder, outline, list(saved)))

        neighbours = dict(zip(workers, [*workers[1:], workers[0]], strict=True))
        for storage in _in_rotation(self._storages.values()):
            to = neighbours[storage.home]
            storage.copies.append(worker().copy_storage_to(storage.copies[0], to, None, False))
        worker().synchronize_tensors()

    def detach(self) -> None:
        storages = list(_in_rotation(self._storages.values()))
        clones = [worker().copy_storage_to(it.copies[0], it.home, None, False) for it in storages]
        worker().synchronize_tensors()
        for storage, clone in zip(storages, clones, strict=True):
            storage.copies[0] = clone

    def restore(self, workers: Sequence[str]) -> None:
        """Spreads the state over `workers`. The objects, and the models' tensors, stay the same."""
        sources = {}
        for storage in self._storages.values():
            sources[storage] = [it for it in storage.copies if native.owner_of(it) in workers]
            if not sources[storage]:
                names = " and ".join(f"'{native.owner_of(each)}'" for each in storage.copies)
                raise WorkerLost(
                    f"cannot recover: the snapshot is lost too, since both {names} are, and they "
                    "held the two copies of a part of it. Start again from a checkpoint",
                    storage.home,
                )
        free = resources.free_bytes_of(workers)
        self._check_room(free, sum(len(each) for copies in sources.values() for each in copies))
        for module, (attributes, buffers) in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
        for parameter, _ in self._gradients:
            parameter.grad = None

        homes = self._choose_homes(free)
        restored: dict[_SavedStorage, torch.Tensor] = {}

        def rebuild(saved: _Saved) -> torch.Tensor:
            if isinstance(saved, torch.Tensor):
                return saved.clone()
            if (storage := saved.storage) not in restored:
                to, module = homes[storage]
                source = min(sources[storage], key=lambda each: native.owner_of(each) != to)
                restored[storage] = worker().copy_storage_to(source, to, module, False)
            return view_of(restored[storage], *saved.layout)

        for tensor, saved in self._tensors:
            if isinstance(saved, torch.Tensor):
                tensor.detach().copy_(saved)
            else:
                tensor.data = rebuild(saved)
                make_remote(tensor, restored[saved.storage], isinstance(tensor, Parameter))
        for parameter, gradient in self._gradients:
            parameter.grad = None if gradient is None else rebuild(gradient)
        for holder, outline, values in self._others:
            set_state(holder, put_together(outline, list(map(rebuild, values))))
        worker().synchronize_tensors()

    def _save(self, tensor: torch.Tensor, parameter: torch.Tensor | None = None) -> _Saved:
        if (home := native.owner_of(tensor)) is None:
            return tensor.detach().clone()
        if (key := native.describe_storage(tensor)[0]) not in self._storages:
            leader = None
            if parameter is not None:
                leader = self._storages.get(native.describe_storage(parameter)[0])
            self._storages[key] = _SavedStorage(home, [native.storage_of(tensor)], leader)
        layout = (tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return _SavedView(self._storages[key], layout)

    def _check_room(self, free: dict[str, int], in_copies: int) -> None:
        """With its snapshot the state is there three times. One worker alone takes none."""
        size = sum(each.size for each in self._storages.values())
        room = sum(free.values()) + sum(
            it.size for it in self._storages.values() if it.home in free
        )
        if len(free) > 1:
            size, room = 3 * size, room + in_copies
        if size > room:
            raise WorkerLost(
                f"cannot recover: the surviving workers {', '.join(free)} have room for "
                f"{room / 1e9:.2f} GB, and the training state needs {size / 1e9:.2f} GB there. "
                "Start more workers, and run the step again"
            )

    def _choose_homes(self, free: dict[str, int]) -> dict[_SavedStorage, tuple[str, str | None]]:
        """The worker of each storage, and for a parameter its module's name."""
        saved = {id(each): it.storage for each, it in self._tensors if isinstance(it, _SavedView)}
        capacities = collections.Counter(free)
        for storage in self._storages.values():
            for name in (storage.home, *map(native.owner_of, storage.copies)):
                if name in free:
                    capacities[name] += storage.size
        homes = {}
        for model in self._models:
            storages = storages_of(model)
            remote = {each for each in storages.values() if id(each.tensor) in saved}
            for each, to in partition.balance(model, storages, capacities, only=remote).items():
                homes[saved[id(each.tensor)]] = to, each.module
        for storage in self._storages.values():
            stays = storage.home if storage.home in free else next(iter(free))
            to = homes[storage.leader][0] if storage.leader in homes else stays
            homes.setdefault(storage, (to, None))
        return homes


def owners_in(holders: Sequence[object]) -> list[str]:
    """The workers that have a part of the state, in the order of the modules."""
    tensors: list[Any] = []
    for holder in holders:
        if isinstance(holder, Module):
            tensors += (each for module in holder.modules() for each in _tensors_of(module))
            tensors += (each.grad for each in holder.parameters() if each.grad is not None)
        else:
            tensors += take_apart(get_state(holder))[1]
    return list(dict.fromkeys(filter(None, map(native.owner_of, tensors))))


def _tensors_of(module: Module) -> Iterator[torch.Tensor]:
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)
    yield from (each for each in plain_attributes(module) if each.is_leaf)


def _in_rotation(storages: Iterable[_SavedStorage]) -> Iterator[_SavedStorage]:
    """Takes one from each worker in turn, so that all of them work at once."""
    by_home = collections.defaultdict[str, list[_SavedStorage]](list)
    for storage in storages:
        by_home[storage.home].append(storage)
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_home.values())))

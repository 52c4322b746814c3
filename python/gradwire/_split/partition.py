"""Chooses a worker for each storage of a model."""

import bisect
import collections
import difflib
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping

from torch.nn import Module, ModuleDict, ModuleList, Sequential

from gradwire._split.inventory import Storage, join_names, own_tensors

_CONTAINERS = (ModuleList, ModuleDict, Sequential)
# Workers whose free memory differs by less than this count as equal, so that a split repeats.
_ALIKE = 0.8
# A parameter in training comes with its gradient and two moments.
_TRAINING_FACTOR = 4
# Storages that go to one worker.
_Part = list[Storage]


def balance(
    model: Module,
    storages: dict[str, Storage],
    capacities: Mapping[str, int],
    seconds: Mapping[Storage, float] | None = None,
    only: Container[Storage] | None = None,
) -> dict[Storage, str]:
    """Cuts the model's parts, in order, so that the fullest worker is as empty as it can be.

    `capacities` has each worker's free bytes. Given `seconds`, it makes the slowest worker as fast
    as it can be instead, as far as each keeps room for training.
    """
    fair_share = _size_of(set(storages.values())) / len(capacities)
    found = _parts_of(model, "", storages, fair_share)
    parts = _without_ties([it for it in part if only is None or it in only] for part in found)
    sizes = list(map(_size_of, parts))
    largest = max(1, *capacities.values())
    shares = [1 if it >= _ALIKE * largest else max(it, 1) / largest for it in capacities.values()]
    counts = _cut(sizes, shares, sizes, [sum(sizes)] * len(shares))
    if seconds is not None:
        ends = [0, *itertools.accumulate(counts)]
        limits = [
            max(capacity // _TRAINING_FACTOR, sum(sizes[start:end]))
            for capacity, (start, end) in zip(
                capacities.values(), itertools.pairwise(ends), strict=True
            )
        ]
        microseconds = [1 + round(1e6 * sum(seconds.get(it, 0) for it in part)) for part in parts]
        counts = _cut(microseconds, [1] * len(shares), sizes, limits)
    owners = (name for name, count in zip(capacities, counts, strict=True) for _ in range(count))
    return {each: name for part, name in zip(parts, owners, strict=True) for each in part}


def follow(
    model: Module, storages: dict[str, Storage], mapping: Mapping[str, str | None]
) -> dict[Storage, str]:
    """The longest name that covers a tensor counts. A tensor that none covers stays where it is."""
    known = [*(name for name, _ in model.named_modules(remove_duplicate=False)), *storages]
    for name in mapping.keys() - set(known):
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f"; did you mean '{close[0]}'?" if close else ""
        raise ValueError(f"the model has no module, parameter or buffer named {name!r}{hint}")
    chosen: dict[Storage, tuple[str, str | None]] = {}
    for name, storage in storages.items():
        path = name.split(".")
        prefixes = (".".join(path[:length]) for length in range(len(path), -1, -1))
        if (key := next((each for each in prefixes if each in mapping), None)) is None:
            continue
        first, worker = chosen.setdefault(storage, (name, mapping[key]))
        if worker != mapping[key]:
            raise ValueError(
                f"'{first}' and '{name}' are tied, so they cannot go to {worker!r} and "
                f"{mapping[key]!r}. Give their modules the same worker"
            )
    return {storage: worker for storage, (_, worker) in chosen.items() if worker is not None}


def _size_of(storages: Iterable[Storage]) -> int:
    return sum(each.size for each in storages)


def _parts_of(
    module: Module, prefix: str, storages: dict[str, Storage], fair_share: float
) -> Iterator[_Part]:
    """Each repeated block is a part, and so are the tensors of each module outside of those."""
    yield [storages[name] for name, _ in own_tensors(module, prefix)]
    blocks = _repeated_blocks(module)
    for name, child in module.named_children():
        path = join_names(prefix, name)
        if child in blocks:
            modules = child.named_modules(prefix=path)
            whole = [storages[key] for at, each in modules for key, _ in own_tensors(each, at)]
            # A stage of a convolutional network is itself made of blocks, and may be most of it.
            if _size_of(set(whole)) <= fair_share or not _holds_blocks(child):
                yield whole
                continue
        yield from _parts_of(child, path, storages, fair_share)


def _repeated_blocks(parent: Module) -> list[Module]:
    """The children that are not leaves, and have a sibling of their class."""
    children = [child for child in parent.children() if next(child.children(), None) is not None]
    counts = collections.Counter(map(type, children))
    repeated = [child for child in children if counts[type(child)] > 1]
    if isinstance(parent, _CONTAINERS):
        return repeated
    # An encoder and a decoder may be of one class.
    return [each for each in repeated if not (isinstance(each, _CONTAINERS) or _holds_blocks(each))]


def _holds_blocks(module: Module) -> bool:
    return any(_repeated_blocks(each) for each in module.modules() if isinstance(each, _CONTAINERS))


def _without_ties(parts: Iterable[_Part]) -> list[_Part]:
    """Leaves each storage in the first part that has it.

    A part that is mostly tied to an earlier one joins that. One with only buffers joins the part
    before it, so that no worker gets buffers alone.
    """
    result: list[_Part] = []
    homes: dict[Storage, _Part] = {}
    for part in parts:
        distinct = list(dict.fromkeys(part))
        new = [each for each in distinct if each not in homes]
        if not new:
            continue
        tied = [each for each in distinct if each in homes and each.is_parameter]
        if tied and _size_of(tied) >= _size_of(new):
            home = homes[max(tied, key=lambda each: each.size)]
        elif result and not (_has_parameter(new) and _has_parameter(result[-1])):
            home = result[-1]
        else:
            result.append(home := [])
        home.extend(new)
        homes |= dict.fromkeys(new, home)
    return result


def _has_parameter(part: _Part) -> bool:
    return any(each.is_parameter for each in part)


def _cut(costs: list[int], shares: list[float], sizes: list[int], limits: list[int]) -> list[int]:
    """How many parts each stage takes, so that the highest cost for its share is lowest."""
    counts: list[int] = []
    for stage in range(len(shares)):
        first = sum(counts)
        counts.append(_first_count(costs[first:], shares[stage:], sizes[first:], limits[stage:]))
    return counts


def _first_count(costs: list[int], shares: list[float], sizes: list[int], limits: list[int]) -> int:
    """The first stage leaves one part for each other stage, if it can."""
    cost_ends = [0, *itertools.accumulate(costs)]
    size_ends = [0, *itertools.accumulate(sizes)]

    def ends_within(bound: int) -> list[int]:
        ends = [0]
        for share, limit in zip(shares, limits, strict=True):
            by_cost = bisect.bisect_right(cost_ends, cost_ends[ends[-1]] + bound * share)
            by_size = bisect.bisect_right(size_ends, size_ends[ends[-1]] + limit)
            ends.append(min(by_cost, by_size) - 1)
        return ends

    if not costs or len(shares) == 1:
        return len(costs)
    bounds = range(int(cost_ends[-1] / min(shares)) + 2)
    bound = bisect.bisect_left(bounds, True, key=lambda it: ends_within(it)[-1] == len(costs))
    return max(1, min(ends_within(bound)[1], len(costs) - len(shares) + 1))

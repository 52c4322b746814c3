"""The table of what lies where."""

import collections
import dataclasses
from collections.abc import Iterator

import tqdm
from torch.nn import Module

from gradwire._split.inventory import Storage, join_names, own_tensors, storages_of


@dataclasses.dataclass(frozen=True, repr=False)
class Placement:
    """Where a model's parameters and buffers are. None stands for the driver. Prints as a table."""

    __module__ = "gradwire"

    modules: dict[str, str | None]
    """The largest modules that lie on one worker, and the other tensors. `split` takes it."""
    module_bytes: dict[str, int]
    """A tied tensor counts for the first module that has it."""

    @property
    def worker_bytes(self) -> dict[str | None, int]:
        totals: collections.Counter[str | None] = collections.Counter()
        for name, worker in self.modules.items():
            totals[worker] += self.module_bytes[name]
        return dict(totals)

    def __repr__(self) -> str:
        entries = [
            (name or "(all)", at, self.module_bytes[name]) for name, at in self.modules.items()
        ]
        entries += [("total", at, size) for at, size in self.worker_bytes.items()]
        rows = [("Module", "Worker", "Size")]
        for name, at, size in entries:
            rows.append((name, at or "(driver)", tqdm.tqdm.format_sizeof(size, "B")))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(f"{a:{widths[0]}}  {b:{widths[1]}}  {c:>{widths[2]}}" for a, b, c in rows)


def placement(model: Module) -> Placement:
    """Which worker holds which part of `model`."""
    modules, sizes, counted = {}, {}, set[Storage]()
    for name, storages in _rows_of(model, "", storages_of(model)):
        modules[name] = storages[0].owner
        sizes[name] = sum(each.size for each in set(storages) - counted)
        counted.update(storages)
    return Placement(modules, sizes)


def _rows_of(
    module: Module, prefix: str, storages: dict[str, Storage]
) -> Iterator[tuple[str, list[Storage]]]:
    modules = module.named_modules(prefix=prefix)
    inside = [storages[name] for at, each in modules for name, _ in own_tensors(each, at)]
    if len({each.owner for each in inside}) == 1:
        yield prefix, inside
        return
    yield from ((name, [storages[name]]) for name, _ in own_tensors(module, prefix))
    for name, child in module.named_children():
        yield from _rows_of(child, join_names(prefix, name), storages)

"""Reads and writes safetensors files, on the tensors' owner if the file is within its reach."""

import collections
import concurrent.futures
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

import safetensors
import safetensors.torch
import torch
import tqdm.auto

from gradwire._extension import native
from gradwire._worker import worker
from gradwire.rpc._calls import rpc_async

# Tensors by their names in a file.
Tensors = Mapping[str, torch.Tensor]

# No process maps or holds more of a file at once, unless one row of a tensor is larger.
_PIECE_BYTES = 4 << 20
# The key in a file's metadata for the id of the checkpoint that it belongs to.
CHECKPOINT_ID = "gradwire_checkpoint"


def describe_file(path: Path) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
    """The shapes of the tensors in a file, and its metadata."""
    try:
        with _open(path) as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            return shapes, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"the file {path} is truncated or damaged: {error}") from None


def dtype_in(path: Path, name: str) -> torch.dtype:
    with _open(path) as file:
        part = file.get_slice(name)
        dtype: torch.dtype = (part[:0] if part.get_shape() else file.get_tensor(name)).dtype
    return dtype


def read_files(files: Mapping[Path, Tensors], title: str) -> None:
    """Copies into the tensors. An owner that has the same file at the same path reads it itself."""

    def read(owner: str | None, path: Path, tensors: Tensors) -> None:
        names, into = list(tensors), [each.detach() for each in tensors.values()]
        if owner and _has_same(owner, str(path), names):
            torch.ops.gradwire.read_shard(into, names, str(path))
        else:
            _read(into, names, str(path))

    _on_each_owner(files, read, title)


def write_files(files: Mapping[Path, Tensors], checkpoint: str, title: str) -> None:
    """Each file's tensors have one owner. Its folder must be new, so that no other has its name."""
    one_at_a_time = concurrent.futures.ThreadPoolExecutor(1)  # the driver holds only one shard

    def write_here(*arguments: Any) -> None:
        _write(*arguments)
        native.release_freed_memory()

    def write(owner: str | None, path: Path, tensors: Tensors) -> None:
        arguments = ([each.detach() for each in tensors.values()], list(tensors), str(path))
        if owner and worker().call(owner, _can_write_in, (str(path.parent),), None, 0):
            torch.ops.gradwire.write_shard(*arguments, checkpoint)
        # An owner may see the folder through an overlay, which keeps its writes from the driver.
        if not path.exists():
            one_at_a_time.submit(write_here, *arguments, checkpoint).result()

    with one_at_a_time:
        _on_each_owner(files, write, title)


def make_durable(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _on_each_owner(
    files: Mapping[Path, Tensors], action: Callable[[str | None, Path, Tensors], None], title: str
) -> None:
    """The owners work at the same time, each on one file after another."""
    shares = collections.defaultdict[str | None, dict[Path, dict[str, torch.Tensor]]](dict)
    for path, tensors in files.items():
        for name, tensor in tensors.items():
            shares[native.owner_of(tensor)].setdefault(path, {})[name] = tensor
    total = sum(each.nbytes for tensors in files.values() for each in tensors.values())

    def work(owner: str | None) -> None:
        while shares[owner]:
            path, tensors = shares[owner].popitem()
            action(owner, path, tensors)
            progress.update(sum(each.nbytes for each in tensors.values()))

    with progress_bar(title, total) as progress, concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            for done in concurrent.futures.as_completed([pool.submit(work, it) for it in shares]):
                done.result()
        finally:
            for share in shares.values():
                share.clear()


def progress_bar(title: str, size: int) -> "tqdm.tqdm[Any]":
    return tqdm.auto.tqdm(
        desc=title, total=size, unit="B", unit_scale=True, leave=False, disable=None
    )


def _open(path: Path | str) -> Any:
    return safetensors.safe_open(os.fspath(path), "pt")


def _row_ranges(tensor: torch.Tensor) -> Iterator[slice | EllipsisType]:
    if tensor.dim() == 0:
        return iter([...])
    count = max(1, _PIECE_BYTES // max(1, math.prod(tensor.shape[1:]) * tensor.element_size()))
    return (slice(start, min(start + count, len(tensor))) for start in range(0, len(tensor), count))


def _read_rows(path: str, name: str, rows: slice | EllipsisType) -> torch.Tensor:
    """Has a mapping of its own, so that dropping it gives up the pages that were read."""
    with _open(path) as file:
        values: torch.Tensor = file.get_tensor(name) if rows is ... else file.get_slice(name)[rows]
    return values


def _read(into: Sequence[torch.Tensor], names: Sequence[str], path: str) -> None:
    for name, tensor in zip(names, into, strict=True):
        for rows in _row_ranges(tensor):
            values = _read_rows(path, name, rows)
            tensor[rows].copy_(values)
            if native.owner_of(tensor) and values.nbytes > _PIECE_BYTES // 8:
                tensor[rows][(0,) * tensor.dim()].item()  # or pieces would pile up on the owner


def _write(tensors: Sequence[torch.Tensor], names: Sequence[str], path: str, id_: str) -> None:
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        is_whole = not native.owner_of(tensor) and tensor.is_cpu and tensor.is_contiguous()
        if is_whole and native.describe_storage(tensor)[1] == tensor.nbytes:
            return tensor
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for rows in _row_ranges(tensor):
            copy[rows].copy_(tensor[rows])
        return copy

    contents = dict(zip(names, map(plain, tensors), strict=True))
    try:
        safetensors.torch.save_file(contents, path, {"format": "pt", CHECKPOINT_ID: id_})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    make_durable(Path(path))


def _can_write_in(folder: str) -> bool:
    return os.access(folder, os.W_OK)


def _has_same(owner: str, path: str, names: Sequence[str]) -> bool:
    """Another version of a model has the same file names, and may differ in a single row."""
    identity = worker().call(owner, _identity, (path,), None, 0)
    if identity is None:
        return False
    if identity == _identity(path):
        return True
    theirs = rpc_async(owner, _digest, (path, names), None, 0)
    ours = _digest(path, names)
    return ours is not None and ours == theirs.wait()


def _identity(path: str) -> tuple[object, ...] | None:
    """The same for processes that see one file, also over the network. None if it is unreadable."""
    try:
        with _open(path):
            status = os.stat(path)
    except (OSError, safetensors.SafetensorError):
        return None
    identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if status.st_ctime_ns % 10**9:
        return identity
    # Whole seconds say too little: a disk image may give all its files one time.
    return *identity, status.st_dev, Path("/proc/sys/kernel/random/boot_id").read_text()


def _digest(path: str, names: Sequence[str]) -> bytes | None:
    digest = hashlib.sha256()
    try:
        for name in names:
            with _open(path) as file:
                tensor = file.get_tensor(name)  # maps it, and reads nothing
            digest.update(f"{tensor.dtype}{tensor.shape}".encode())
            for rows in _row_ranges(tensor):
                content = _read_rows(path, name, rows).reshape(-1).view(torch.uint8)
                digest.update(content.numpy().data)
    except (OSError, safetensors.SafetensorError):
        return None
    return digest.digest()


# As operators, these run on the owner of their tensors, in order with its other instructions. An
# owner imports this module when it is first asked about a file.
_operators = torch.library.Library("gradwire", "DEF")
_operators.define("read_shard(Tensor(a!)[] into, str[] names, str path) -> ()")
_operators.define("write_shard(Tensor[] tensors, str[] names, str path, str id) -> ()")
_operators.impl("read_shard", _read, "CompositeExplicitAutograd")
_operators.impl("write_shard", _write, "CompositeExplicitAutograd")

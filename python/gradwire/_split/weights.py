"""The weights in a folder that has Hugging Face's layout."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from gradwire._split.shard_files import describe_file

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclasses.dataclass(frozen=True)
class Weight:
    """One tensor in a file."""

    path: Path
    name: str
    shape: tuple[int, ...]


def find_folder(checkpoint: str | os.PathLike[str]) -> Path:
    """Downloads a model of the hub, unless it is in the cache."""
    if os.path.isdir(checkpoint) or not isinstance(checkpoint, str):
        return Path(checkpoint).absolute()
    try:
        import huggingface_hub

        patterns = ["model*.safetensors", INDEX]
        return Path(huggingface_hub.snapshot_download(checkpoint, allow_patterns=patterns))
    except (ImportError, OSError, ValueError) as error:
        raise FileNotFoundError(
            f"the checkpoint {checkpoint!r} is no folder, and cannot be had from the Hugging Face "
            f"hub: {error}"
        ) from error


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
        if not all(isinstance(each, str) for each in index["weight_map"].values()):
            raise ValueError("a file's name is no text")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the file {path} is truncated or damaged: {error!r}") from None
    return index


def file_in(folder: Path, name: str) -> Path:
    """For a name from an index, which must not lead out of the folder."""
    if os.path.basename(name) != name or name in ("", ".", ".."):
        raise ValueError(f"the file {folder / INDEX} names a file outside its folder: {name!r}")
    if not (folder / name).is_file():
        raise FileNotFoundError(f"the file {folder / name} of the checkpoint is missing")
    return folder / name


def weights_in(folder: Path) -> dict[str, Weight]:
    """Checks that all files are whole. As in `from_pretrained`, a single file comes first."""
    if (single := folder / SINGLE_FILE).is_file():
        return {name: Weight(single, name, it) for name, it in describe_file(single)[0].items()}
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Other formats must be converted, as "
            "save_pretrained() does"
        )
    return locate(folder, read_index(folder)["weight_map"])


def locate(folder: Path, files: dict[str, str]) -> dict[str, Weight]:
    """`files` has the name of each tensor's file."""
    shapes = {each: describe_file(file_in(folder, each))[0] for each in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in shapes[file]:
            raise ValueError(f"the file {folder / file} lacks the tensor '{name}'")
    return {name: Weight(folder / file, name, shapes[file][name]) for name, file in files.items()}


def check_shape(name: str, shape: tuple[int, ...], weight: Weight) -> None:
    if tuple(shape) != weight.shape:
        raise ValueError(
            f"'{name}' has the shape {tuple(shape)}, but {weight.shape} in the file {weight.path}"
        )


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more

"""What gradwire adds to the index of a checkpoint. See docs/reference/checkpoint-format.md."""

import dataclasses
from pathlib import Path
from typing import Any

from gradwire._split.shard_files import CHECKPOINT_ID, describe_file
from gradwire._split.weights import INDEX, Weight, file_in, locate, read_index

VERSION = 1
_KEY = "gradwire"


@dataclasses.dataclass(frozen=True)
class Manifest:
    id: str
    # The class name of the model, and of each other object.
    classes: list[str]
    # The file with the outlines of their states, and its SHA-256.
    outlines: str
    outlines_hash: str
    # For each object, the names of the tensors in its outline. Tied tensors have one name.
    tensors: list[list[str]]
    # For each object, the parameters that it steps. See `parameter_names`.
    parameters: list[list[str]]
    # The file of each tensor that is not the model's.
    state_map: dict[str, str]
    weight_map: dict[str, str]

    def to_index(self, total_size: int) -> dict[str, Any]:
        own = {"version": VERSION, **vars(self)}
        return {
            "weight_map": own.pop("weight_map"),
            "metadata": {"total_size": total_size},
            _KEY: own,
        }

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / INDEX
        index = read_index(folder) if path.is_file() else {}
        if not isinstance(own := index.get(_KEY), dict):
            raise FileNotFoundError(
                f"{folder} has no {INDEX} from gradwire.save(). For the weights of other "
                "checkpoints, use gradwire.split(model, workers, checkpoint=...)"
            )
        if (version := own.pop("version", None)) != VERSION:
            raise ValueError(
                f"the file {path} has the format version {version!r}, and this gradwire reads "
                f"{VERSION}. Install the release that wrote it, or a later one"
            )
        try:
            return cls(**own, weight_map=index["weight_map"])
        except TypeError as error:
            raise ValueError(f"the file {path} is damaged: {error}") from None

    def locate(self, folder: Path) -> dict[str, Weight]:
        """Checks that every file is whole, and is of this checkpoint."""
        files = self.weight_map | self.state_map
        for name in sorted(set(files.values())):
            if describe_file(file_in(folder, name))[1].get(CHECKPOINT_ID) != self.id:
                raise ValueError(f"the file {folder / name} belongs to another checkpoint")
        return locate(folder, files)

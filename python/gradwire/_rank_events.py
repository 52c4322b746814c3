"""What a rank tells `gradwire run --nproc`, each by making a file in the launcher's folder."""

import contextlib
import functools
import os
from pathlib import Path

FOLDER_VARIABLE = "GRADWIRE_RANK_EVENTS"
JOINED = "joined"
SAW_LOSS = "saw-loss"

_folder, _rank = os.environ.get(FOLDER_VARIABLE), os.environ.get("RANK")


@functools.cache
def report(event: str) -> None:
    if _folder is not None:
        with contextlib.suppress(OSError):  # the launcher has ended
            Path(_folder, f"{event}-{_rank}").touch()

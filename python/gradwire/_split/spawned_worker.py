"""The program of a worker that `spawn` has started."""

import os
import sys
import threading

from gradwire._split.resources import choose_device, dedicate_memory
from gradwire.rpc._membership import join, shutdown
from gradwire.rpc._options import Options


def serve(
    name: str, rank: int, size: int, url: str, key: str, ready: int, device: str | None
) -> None:
    """Serves until the driver leaves. `ready` is a pipe on which the driver waits for a byte."""
    dedicate_memory()
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    choose_device(device, local_rank=rank - 1)
    with open(ready, "wb") as pipe:
        pipe.write(b"!")
    join(name, rank, size, Options(init_method=url), key)
    shutdown()


def _exit_with_driver() -> None:
    """The driver holds the other end of the standard input, and writes nothing more to it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)

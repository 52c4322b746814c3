"""`gradwire worker`."""

import sys

from gradwire._split import clusters, resources
from gradwire.rpc._options import Options


def work(address: str, device: str | None, options: dict[str, object]) -> int:
    """Returns the exit status."""
    try:
        resources.dedicate_memory()
        resources.choose_device(device)
        if clusters.serve(address, Options(**options)):  # type: ignore[arg-type]
            return 0
        print(f"gradwire: the driver at {address} was lost", file=sys.stderr)
    except (RuntimeError, ValueError) as error:
        print(f"gradwire: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1

"""The options of a worker."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Literal

from gradwire._extension import native
from gradwire.rpc._device_maps import DeviceMap, DeviceType, merged

_DEFAULTS = native.default_options()


@dataclasses.dataclass(kw_only=True)
class Options:
    """How a worker joins and serves. Timeouts are in seconds, and 0 means none."""

    __module__ = "gradwire.rpc"

    init_method: str = _DEFAULTS["init_method"]
    """`env://` (MASTER_ADDR and MASTER_PORT), `tcp://HOST:PORT` or `file://PATH`."""
    rpc_timeout: float = _DEFAULTS["rpc_timeout"]
    """For each call that has none of its own, and for each wait of a backward pass."""
    join_timeout: float = _DEFAULTS["join_timeout"]
    """How long to wait for the other workers to start."""
    failure_timeout: float = _DEFAULTS["failure_timeout"]
    """How long a worker may stay silent before it counts as lost."""
    num_worker_threads: int = _DEFAULTS["num_worker_threads"]
    """How many functions may run at once. One that waits for gradwire does not count."""
    transport: Literal["auto", "tcp"] = _DEFAULTS["transport"]
    """"auto" takes shared memory to workers on this host, and TCP to the others."""
    encrypt: bool = _DEFAULTS["encrypt"]
    """A TCP link is always authenticated, and is encrypted unless both its ends turn this off."""
    ucx: bool = _DEFAULTS["ucx"]
    """Moves large tensors by UCX, to workers that set this too. Needs `encrypt=False`."""
    device_maps: dict[str, DeviceMap] = dataclasses.field(default_factory=dict)
    """What `set_device_map` has been given, by the name of the callee."""

    def __post_init__(self) -> None:
        check(self)

    def set_device_map(self, to: str, device_map: Mapping[Any, DeviceType]) -> None:
        """Says on which devices of the worker `to` the tensors in this worker's calls arrive, as in
        `{"cuda:0": "cuda:1"}`. Replies take the inverse. A map may grow, but stays one to one.
        """
        self.device_maps[to] = merged(self.device_maps.get(to, {}), to, device_map)


def check(options: Options) -> None:
    """Checks the types. The core checks the values."""
    expected: dict[str, tuple[type, str]] = {
        "init_method": (str, "a string"),
        "rpc_timeout": (numbers.Real, "a number of seconds"),
        "join_timeout": (numbers.Real, "a number of seconds"),
        "failure_timeout": (numbers.Real, "a number of seconds"),
        "num_worker_threads": (numbers.Integral, "an integer"),
        "encrypt": (bool, "True or False"),
        "ucx": (bool, "True or False"),
    }
    for name, (kind, description) in expected.items():
        value = getattr(options, name)
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {description}, not {value!r}")
    if options.transport not in ("auto", "tcp"):
        raise ValueError(f"transport must be 'auto' or 'tcp', not {options.transport!r}")
    if not isinstance(options.device_maps, Mapping):
        raise TypeError(f"device_maps must be a dict by worker, not {options.device_maps!r}")
    options.device_maps = {to: merged({}, to, each) for to, each in options.device_maps.items()}

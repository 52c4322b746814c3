"""What a worker has to offer: its versions, its device and its free memory."""

import collections
import dataclasses
import importlib
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from gradwire import _worker
from gradwire._extension import native
from gradwire._worker import worker

_IDLE_SECONDS = 10.0

# Sockets whose names tell the other workers on this host which devices are taken.
_claims: list[socket.socket] = []


@dataclasses.dataclass(frozen=True)
class Resources:
    gradwire_version: str
    torch_version: str
    host: str
    device: str
    free_bytes: int
    # The same for workers that draw on the same memory.
    memory_id: str

    def __str__(self) -> str:
        return f"{self.host}, with {self.free_bytes / 1e9:.1f} GB free on {self.device}"


def choose_device(name: str | None = None, local_rank: int | None = None) -> None:
    """Sets where this process will keep the tensors that it owns. By default that is a GPU, if
    there is one: that of `local_rank`, or else the first that no other worker has."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    if name is not None:
        device = torch.device(name)
        has_it = accelerator and device.type == accelerator.type and (device.index or 0) < count
        if not has_it and device.type != "cpu":
            raise ValueError(f"this machine has no device {name}")
    elif accelerator is None or count == 0:
        device = torch.device("cpu")
    elif local_rank is not None:
        device = torch.device(accelerator.type, local_rank % count)
    else:
        device = torch.device(
            accelerator.type,
            next((each for each in range(count) if _claim(f"{accelerator.type}:{each}")), 0),
        )
    _worker.tensor_device = "cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}"


def dedicate_memory() -> None:
    """For a process that only serves a driver. It keeps freed memory until it has been idle."""

    def release_when_idle() -> None:
        while True:
            before = time.process_time()
            time.sleep(_IDLE_SECONDS)
            if time.process_time() - before < _IDLE_SECONDS / 100:
                native.release_freed_memory()

    native.keep_freed_memory()
    threading.Thread(target=release_when_idle, name="gradwire memory", daemon=True).start()


def local_resources() -> Resources:
    native.release_freed_memory()
    device = _worker.tensor_device
    if device == "cpu":
        free, pool = _free_host_memory()
    else:
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(
            device
        )
        free, pool = torch.accelerator.get_memory_info(device)[0] + cached, _identity_of(device)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    version = importlib.import_module("gradwire").__version__
    return Resources(
        version, str(torch.__version__), socket.gethostname(), device, free, boot + pool
    )


def check_versions(name: str, theirs: Mapping[str, object], ours: Mapping[str, object]) -> None:
    """Operators travel by name, and their arguments change between releases of torch.

    `theirs` and `ours` are the fields of a worker's and the driver's Resources.
    """
    for library, parts in (("gradwire", 3), ("torch", 2)):
        versions = [str(side[f"{library}_version"]) for side in (theirs, ours)]
        if versions[0].split(".")[:parts] != versions[1].split(".")[:parts]:
            raise RuntimeError(
                f"worker '{name}' on {theirs['host']} has {library} {versions[0]}, and the driver "
                f"on {ours['host']} has {versions[1]}. Install the same release on both"
            )


def free_bytes_of(names: Iterable[str]) -> dict[str, int]:
    """Workers on one memory get equal parts of it. Also checks their versions."""
    worker().synchronize_tensors()  # a call would overtake the freeing of dropped tensors
    offers: dict[str, Resources] = {}
    ours = vars(local_resources())
    for name in names:
        offers[name] = worker().call(name, local_resources, (), None, 0)
        check_versions(name, vars(offers[name]), ours)
    sharing = collections.Counter(each.memory_id for each in offers.values())
    return {name: each.free_bytes // sharing[each.memory_id] for name, each in offers.items()}


def _identity_of(name: str) -> str:
    """An index is not enough, since each process may see other GPUs."""
    describe = getattr(torch.get_device_module(name), "get_device_properties", lambda _: None)
    return str(getattr(describe(name), "uuid", name))


def _claim(device: str) -> bool:
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0gradwire-device-{_identity_of(device)}")
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    return True


def _free_host_memory() -> tuple[int, str]:
    """In bytes, and the control group whose limit decides that, if one does."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    available, room = int(fields["MemAvailable:"]) * 1024, native.memory_room()
    return (room[0], str(room[1])) if room and room[0] < available else (available, "")

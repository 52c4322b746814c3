"""Device maps, from the forms that users give to the one that the core takes."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from gradwire._extension import native

DeviceType = int | str | torch.device
DeviceMap = dict[torch.device, torch.device]


def merged(known: DeviceMap, to: str, added: Mapping[Any, DeviceType]) -> DeviceMap:
    """Raises ValueError unless the result is one to one."""
    if not isinstance(to, str):
        raise TypeError(f"a device map is for a worker's name, not for {to!r}")
    if not isinstance(added, Mapping):
        raise TypeError(f"a device map must be a dict from device to device, not {added!r}")
    pairs = [(_name(source), _name(target)) for source, target in (*known.items(), *added.items())]
    native.check_device_map(pairs)
    return {torch.device(source): torch.device(target) for source, target in pairs}


def to_device(device: DeviceType) -> torch.device:
    return torch.device(_name(device))


def _name(device: object) -> str:
    if isinstance(device, (str, torch.device)):
        return str(device)
    if isinstance(device, numbers.Integral):
        accelerator = torch.accelerator.current_accelerator()
        return f"{accelerator.type if accelerator else 'cuda'}:{device}"
    raise TypeError(f"a device is an index, a string or a torch.device, not {device!r}")

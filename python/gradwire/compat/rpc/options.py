"""Stands for `torch.distributed.rpc.options`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gradwire._options import Options
from gradwire.compat.rpc.constants import DEFAULT_INIT_METHOD, DEFAULT_RPC_TIMEOUT_SEC

__all__ = ["TensorPipeRpcBackendOptions"]

DeviceType = int | str | torch.device

_TRANSPORTS = ("ibv", "shm", "uv")
_CHANNELS = ("basic", "cma", "cuda_basic", "cuda_gdr", "cuda_ipc", "cuda_xth", "mpt_uv")


class RpcBackendOptions:
    """The base of PyTorch's option classes."""

    def __init__(
        self, rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC, init_method: str = DEFAULT_INIT_METHOD
    ) -> None:
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method


class TensorPipeRpcBackendOptions(Options, RpcBackendOptions):
    """`Options`, with the fields that only PyTorch has.

    `_transports` without "shm" means `transport="tcp"`. `_channels`, `device_maps` and `devices`
    are checked and kept, and change nothing.
    """

    def __init__(
        self,
        *,
        device_maps: Mapping[str, Mapping[Any, DeviceType]] | None = None,
        devices: Iterable[DeviceType] | None = None,
        _transports: Iterable[str] | None = None,
        _channels: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        try:
            super().__init__(**options)
        except TypeError as error:
            raise TypeError(f"incompatible constructor arguments: {error}") from None
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or [])
        self._channels = _known("channel", _channels, _CHANNELS)
        self._transport_names: list[str] | None = None
        if _transports is not None:
            self._transports = list(_transports)

    @property
    def _transports(self) -> list[str] | None:
        return self._transport_names

    @_transports.setter
    def _transports(self, names: list[str] | None) -> None:
        self._transport_names = _known("transport", names, _TRANSPORTS)
        self.transport = "auto" if names is None or "shm" in names else "tcp"

    def set_device_map(self, to: str, device_map: Mapping[Any, DeviceType]) -> None:
        """Adds to the map from this worker's devices to those of the worker `to`."""
        merged = dict(self.device_maps.get(to, {}))
        for source, target in ((_device(k), _device(v)) for k, v in device_map.items()):
            if merged.setdefault(source, target) != target:
                raise ValueError(
                    "`set_device_map` only supports 1-to-1 mapping, but "
                    f"{source} would go to both {merged[source]} and {target}"
                )
            if len(sources := [str(k) for k, v in merged.items() if v == target]) > 1:
                raise ValueError(
                    "`device_map` only supports 1-to-1 mapping, but "
                    f"{' and '.join(sources)} would both go to {target}"
                )
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[DeviceType]) -> None:
        """Names the accelerators that this worker uses."""
        listed = [_device(device) for device in devices]
        if any(device.type == "cpu" for device in listed):
            raise ValueError("`set_devices` expects a list of CUDA devices, but got the CPU")
        self.devices = listed


def _device(device: DeviceType) -> torch.device:
    # torch.device(0) fails on a machine that has no accelerator.
    if isinstance(device, int) and not torch.accelerator.is_available():
        return torch.device("cuda", device)
    return torch.device(device)


def _known(what: str, names: Iterable[str] | None, known: tuple[str, ...]) -> list[str] | None:
    listed = None if names is None else list(names)
    for name in listed or ():
        if name not in known:
            raise ValueError(f"unknown {what} {name!r}; PyTorch's are {', '.join(known)}")
    return listed

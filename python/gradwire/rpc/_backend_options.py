"""The backend and its options, as PyTorch's programs give them to `init_rpc`."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from gradwire.rpc._device_maps import DeviceType, to_device
from gradwire.rpc._options import Options

_TRANSPORTS = ("ibv", "shm", "uv")
_CHANNELS = ("basic", "cma", "cuda_basic", "cuda_gdr", "cuda_ipc", "cuda_xth", "mpt_uv")


class BackendType(enum.Enum):
    """PyTorch's name for its backend, which here means gradwire."""

    __module__ = "gradwire.rpc"

    TENSORPIPE = "TENSORPIPE"


class RpcBackendOptions:
    """The base of PyTorch's option classes."""

    def __init__(
        self, rpc_timeout: float = Options.rpc_timeout, init_method: str = Options.init_method
    ) -> None:
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method


class TensorPipeRpcBackendOptions(Options, RpcBackendOptions):
    """`Options`, with the fields that only PyTorch has.

    `_transports` without "shm" means `transport="tcp"`. `_channels` and `devices` are checked and
    kept, and change nothing.
    """

    __module__ = "gradwire.rpc"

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

    def set_devices(self, devices: Iterable[DeviceType]) -> None:
        """Names the accelerators that this worker uses."""
        listed = [to_device(device) for device in devices]
        if any(device.type == "cpu" for device in listed):
            raise ValueError("`set_devices` expects a list of CUDA devices, but got the CPU")
        self.devices = listed


def _known(what: str, names: Iterable[str] | None, known: tuple[str, ...]) -> list[str] | None:
    listed = None if names is None else list(names)
    for name in listed or ():
        if name not in known:
            raise ValueError(f"unknown {what} {name!r}; PyTorch's are {', '.join(known)}")
    return listed

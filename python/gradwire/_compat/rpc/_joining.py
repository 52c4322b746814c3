"""`init_rpc` with PyTorch's checks and kinds of error."""

import torch

from gradwire.rpc import _membership
from gradwire.rpc._backend_options import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
)
from gradwire.rpc._options import Options

# The options of the latest init_rpc, for the agent to show.
options_in_use = TensorPipeRpcBackendOptions()


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | RpcBackendOptions | None = None,
) -> None:
    """As `gradwire.rpc.init_rpc`."""
    global options_in_use
    options = _checked(backend, rpc_backend_options)
    extras = options if isinstance(options, TensorPipeRpcBackendOptions) else None
    if extras:
        _check_devices(name, extras)
    try:
        # PyTorch takes a world size of 0 for a dynamic group too.
        _membership.init_rpc(name, backend, rank, None if world_size == 0 else world_size, options)
    except RuntimeError as error:
        if "expected, but not set" in str(error):
            raise _MissingSetting(*error.args) from None
        if "invalid target node names" in str(error):
            raise ValueError(*error.args) from None
        raise
    options_in_use = extras or TensorPipeRpcBackendOptions()


class _MissingSetting(ValueError, RuntimeError):
    """PyTorch raises a ValueError for a missing rank or address, and gradwire a RuntimeError."""


def _checked(backend: object, options: object) -> Options:
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"Argument backend must be a member of BackendType, not {backend!r}")
    if options is None or isinstance(options, Options):
        return options or Options()
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(
            "Argument rpc_backend_options must be an instance of RpcBackendOptions, "
            f"not {options!r}"
        )
    if backend is None:
        raise TypeError(f"Could not infer backend for options {options!r}")
    raise TypeError(
        f"`rpc_backend_options` must be a `TensorPipeRpcBackendOptions`, not {options!r}"
    )


def _check_devices(name: str, options: TensorPipeRpcBackendOptions) -> None:
    listed = [torch.device(device) for device in options.devices]
    sources = [device for device_map in options.device_maps.values() for device in device_map]
    if len(set(listed)) != len(listed):
        raise ValueError(f"Node {name} has duplicated devices: {listed}")
    if listed and (unlisted := [device for device in sources if device not in listed]):
        raise ValueError(f"Node {name} has unexpected source devices in a device map: {unlisted}")
    for what, devices in (("devices", listed), ("source devices", sources)):
        if absent := [device for device in devices if not _exists(device)]:
            raise ValueError(f"Node {name} has {what} with invalid indices: {absent}")


def _exists(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or device.type != accelerator.type:
        return False
    return (device.index or 0) < torch.accelerator.device_count()

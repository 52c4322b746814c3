"""Stands for `torch.distributed.rpc.options`."""

from gradwire._backend_options import TensorPipeRpcBackendOptions
from gradwire._device_maps import DeviceType

__all__ = ["DeviceType", "TensorPipeRpcBackendOptions"]

"""Replaces `torch.distributed.rpc.options`."""

from gradwire.rpc._backend_options import TensorPipeRpcBackendOptions
from gradwire.rpc._device_maps import DeviceType

__all__ = ["DeviceType", "TensorPipeRpcBackendOptions"]

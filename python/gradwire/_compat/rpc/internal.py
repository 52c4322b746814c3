"""Replaces the public names of `torch.distributed.rpc.internal`."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradwire._serialization import pickling

__all__ = ["PythonUDF", "RPCExecMode", "RemoteException", "deserialize", "serialize"]


class RPCExecMode(enum.Enum):
    """The ways to call, as PyTorch's profiler names them."""

    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


class PythonUDF(NamedTuple):
    """A function with its arguments."""

    func: Callable[..., Any]
    args: Any
    kwargs: Any


class RemoteException(NamedTuple):
    """An exception's text and class."""

    msg: str
    exception_type: type[BaseException]


def serialize(obj: object) -> tuple[bytes, list[torch.Tensor]]:
    """Pickles `obj` as a call would, with its tensors outside the bytes."""
    data, tensors, rrefs = pickling.dumps(obj)
    if rrefs:
        raise RuntimeError("cannot serialize an RRef: a reference can only be sent in a call")
    return data, tensors


def deserialize(binary_data: bytes, tensor_table: list[torch.Tensor]) -> Any:
    return pickling.loads(binary_data, tensor_table, [])

"""Replaces `torch.distributed.rpc.backend_registry`. There is one backend."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from gradwire._compat.rpc.constants import DEFAULT_INIT_METHOD, DEFAULT_RPC_TIMEOUT_SEC
from gradwire.rpc._backend_options import BackendType, TensorPipeRpcBackendOptions

__all__ = [
    "BackendType",
    "BackendValue",
    "backend_registered",
    "construct_rpc_backend_options",
    "init_backend",
    "register_backend",
]


class BackendValue(NamedTuple):
    """The two functions that make up a backend in PyTorch."""

    construct_rpc_backend_options_handler: Callable[..., Any]
    init_backend_handler: Callable[..., Any]


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def register_backend(backend_name: str, *handlers: object, **named: object) -> NoReturn:
    raise RuntimeError(f"cannot register {backend_name!r}: gradwire has no third-party agents")


def init_backend(backend: BackendType, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("gradwire has no agent to start apart from a worker; call init_rpc")


def construct_rpc_backend_options(
    backend: BackendType,
    rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = DEFAULT_INIT_METHOD,
    **options: Any,
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)

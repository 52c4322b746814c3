"""Stands for `torch.distributed.rpc.backend_registry`. There is one backend."""

import enum
from typing import Any, NoReturn

from gradwire._compat.rpc.constants import DEFAULT_INIT_METHOD, DEFAULT_RPC_TIMEOUT_SEC
from gradwire._compat.rpc.options import TensorPipeRpcBackendOptions


class BackendType(enum.Enum):
    """PyTorch's name for its backend, which here means gradwire."""

    TENSORPIPE = "TENSORPIPE"


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def register_backend(backend_name: str, *handlers: object, **named: object) -> NoReturn:
    raise RuntimeError(f"cannot register {backend_name!r}: gradwire has no third-party agents")


def construct_rpc_backend_options(
    backend: BackendType,
    rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = DEFAULT_INIT_METHOD,
    **options: Any,
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)

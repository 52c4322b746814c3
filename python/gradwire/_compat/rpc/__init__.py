"""Stands for `torch.distributed.rpc`."""

from gradwire._compat.rpc import api, backend_registry, constants, functions, options
from gradwire._compat.rpc._joining import init_rpc
from gradwire._compat.rpc.api import (
    AllGatherStates,
    PyRRef,
    RRef,
    WorkerInfo,
    _get_current_rpc_agent,
    _is_current_rpc_agent_set,
    _set_rpc_timeout,
    barrier,
    get_rpc_timeout,
    get_worker_info,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from gradwire._compat.rpc.backend_registry import (
    BackendType,
    backend_registered,
    construct_rpc_backend_options,
    register_backend,
)
from gradwire._compat.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = [
    "AllGatherStates",
    "BackendType",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_set_rpc_timeout",
    "api",
    "backend_registered",
    "backend_registry",
    "barrier",
    "constants",
    "construct_rpc_backend_options",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "options",
    "register_backend",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]


def is_available() -> bool:
    return True

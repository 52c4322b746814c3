"""Replaces `torch.distributed.rpc`."""

from gradwire._compat.rpc import (
    api,
    backend_registry,
    constants,
    functions,
    internal,
    options,
    rref_proxy,
)
from gradwire._compat.rpc._joining import init_rpc
from gradwire._compat.rpc._profiling import RemoteProfilerManager, enable_gil_profiling
from gradwire._compat.rpc.api import (
    AllGatherStates,
    PyRRef,
    RpcAgent,
    RRef,
    TensorPipeAgent,
    WorkerInfo,
    _get_current_rpc_agent,
    _is_current_rpc_agent_set,
    _set_rpc_timeout,
    barrier,
    get_rpc_timeout,
    get_worker_info,
    method_factory,
    new_method,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from gradwire._compat.rpc.backend_registry import (
    BackendType,
    BackendValue,
    backend_registered,
    construct_rpc_backend_options,
    init_backend,
    register_backend,
)
from gradwire._compat.rpc.options import TensorPipeRpcBackendOptions
from gradwire.rpc._backend_options import RpcBackendOptions

__all__ = [
    "AllGatherStates",
    "BackendType",
    "BackendValue",
    "PyRRef",
    "RRef",
    "RemoteProfilerManager",
    "RpcAgent",
    "RpcBackendOptions",
    "TensorPipeAgent",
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
    "enable_gil_profiling",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_backend",
    "init_rpc",
    "internal",
    "is_available",
    "method_factory",
    "new_method",
    "options",
    "register_backend",
    "remote",
    "rpc_async",
    "rpc_sync",
    "rref_proxy",
    "shutdown",
]


def is_available() -> bool:
    return True

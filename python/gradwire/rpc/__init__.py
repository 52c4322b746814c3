"""Remote calls and remote references, with the names of `torch.distributed.rpc`."""

from gradwire._worker import WorkerInfo
from gradwire.rpc import functions
from gradwire.rpc._backend_options import BackendType, TensorPipeRpcBackendOptions
from gradwire.rpc._calls import remote, rpc_async, rpc_sync
from gradwire.rpc._collectives import barrier
from gradwire.rpc._membership import get_worker_info, init_rpc, shutdown
from gradwire.rpc._options import Options
from gradwire.rpc._registry import define
from gradwire.rpc._rref import RRef

__all__ = [
    "BackendType",
    "Options",
    "RRef",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "barrier",
    "define",
    "functions",
    "get_worker_info",
    "init_rpc",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

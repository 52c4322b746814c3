"""Remote calls and remote references, with the names of `torch.distributed.rpc`."""

from gradwire._backend_options import BackendType, TensorPipeRpcBackendOptions
from gradwire._calls import remote, rpc_async, rpc_sync
from gradwire._collectives import barrier
from gradwire._membership import get_worker_info, init_rpc, shutdown
from gradwire._named import define
from gradwire._options import Options
from gradwire._rref import RRef
from gradwire._worker import WorkerInfo
from gradwire.rpc import functions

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

"""Remote calls and remote references, with the names of `torch.distributed.rpc`."""

from gradwire._calls import remote, rpc_async, rpc_sync
from gradwire._membership import get_worker_info, init_rpc, shutdown
from gradwire._options import Options
from gradwire._rref import RRef
from gradwire._worker import WorkerInfo
from gradwire.rpc import functions

__all__ = [
    "Options",
    "RRef",
    "WorkerInfo",
    "functions",
    "get_worker_info",
    "init_rpc",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

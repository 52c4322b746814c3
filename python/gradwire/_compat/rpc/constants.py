"""Replaces `torch.distributed.rpc.constants`."""

from datetime import timedelta

from gradwire.rpc._options import Options
from gradwire.rpc._rref import DEFAULT_TIMEOUT

DEFAULT_INIT_METHOD = Options.init_method
DEFAULT_NUM_WORKER_THREADS = Options.num_worker_threads
DEFAULT_PROCESS_GROUP_TIMEOUT = timedelta(milliseconds=2**31 - 1)
DEFAULT_RPC_TIMEOUT_SEC = Options.rpc_timeout
DEFAULT_SHUTDOWN_TIMEOUT = 0.0
UNSET_RPC_TIMEOUT = DEFAULT_TIMEOUT

"""Joining and leaving a job."""

import numbers
import os
import socket
import threading

from gradwire import _rank_events, _worker
from gradwire._extension import native
from gradwire._serialization.main_definitions import summarize_program
from gradwire._torch.futures import keep_contexts_in_callbacks
from gradwire._worker import WorkerInfo, worker
from gradwire.rpc import _native_callbacks, _options
from gradwire.rpc._options import Options

native.install_hooks(_native_callbacks)

_ALREADY = "RPC is already initialized; call shutdown() before joining again"
_joining = threading.Lock()


def init_rpc(
    name: str,
    backend: object = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
) -> None:
    """Joins a job as the worker `name`, and starts serving calls.

    `rank` and `world_size` default to those of torchrun, Slurm or Open MPI, and "{rank}" in the
    name stands for the rank. With a world size, this waits for all workers; without one the group
    is dynamic, and workers come and go. `backend` is there for PyTorch's signature: gradwire has
    one.
    """
    options = Options() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, Options):
        raise TypeError(f"rpc_backend_options must be a gradwire.rpc.Options, not {options!r}")
    _options.check(options)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    join(name, _given("rank", rank), _given("world_size", world_size), options)


def join(
    name: str, rank: int | None, world_size: int | None, options: Options, key: str | None = None
) -> None:
    """`key` takes the place of the user's."""
    if not _joining.acquire(blocking=False):
        raise RuntimeError(_ALREADY)
    joined = None
    try:
        if _worker.current is not None:
            raise RuntimeError(_ALREADY)
        keep_contexts_in_callbacks()
        _worker.mapped_devices = {
            to: list(map(str, devices.values())) for to, devices in options.device_maps.items()
        }
        program = summarize_program()
        joined = _worker.current = native.join(name, rank, world_size, options, program, key)
        joined.set_tensor_device(_worker.tensor_device)
        joined.start()
        _rank_events.report(_rank_events.JOINED)
    except BaseException:
        _worker.forget(joined)
        raise
    finally:
        _joining.release()


def refuse_second_job() -> None:
    if _worker.current is not None:
        raise RuntimeError(
            "this process is in a job already, and can be in only one. Leave that first, or "
            "give split() the names of its workers"
        )


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leaves the job.

    If `graceful`, first waits until every worker has called this and no work is left anywhere; in a
    dynamic group, only for this worker's own work. After `timeout` seconds (0 for never) it leaves
    all the same, and raises CallTimeout.
    """
    leaving = worker()
    try:
        if graceful:
            leaving.shut_down(timeout)
    finally:
        if not graceful or leaving.is_stopped():
            _worker.forget(leaving)


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """That worker's name and rank, or this one's."""
    here = worker()
    return WorkerInfo(*(here.identity() if worker_name is None else here.find(worker_name)))


def free_loopback_url() -> str:
    """An `init_method` on a port that is kept free for a minute.

    A port that is merely unused may go to the next socket that asks for any, such as a worker's own
    listener. A connection in TIME_WAIT keeps it from those, while rank 0 can still listen on it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()  # the end that closes first is the one that lingers
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


def _given(name: str, number: int | None) -> int | None:
    if number is not None and not isinstance(number, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {number!r}")
    if number is not None and abs(number) >= 2**31:
        raise ValueError(f"{name} is out of range: {number}")
    return None if number is None or number == -1 else int(number)


def _unlock_in_child() -> None:
    """A thread that was joining does not exist there."""
    global _joining
    _joining = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)

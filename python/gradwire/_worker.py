"""This process's worker. The core allows many; PyTorch's API has room for one."""

import atexit
import dataclasses
import os
from collections.abc import Callable

from gradwire._extension import native

current: native.Worker | None = None
# For each callee, those of its devices that this worker's device map leads to.
mapped_devices: dict[str, list[str]] = {}
# Where this process keeps the remote tensors that it owns, in its next job.
tensor_device = "cpu"
after_shutdown: list[Callable[[], None]] = []
# These drop what the package keeps of the program. The extension holds the package's globals for
# ever, and through one function those of `__main__`, whose files would then never be flushed.
at_exit: list[Callable[[], None]] = []
_forked = False


@dataclasses.dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank as `id`."""

    name: str
    id: int

    def __post_init__(self) -> None:
        native.check_worker_name(self.name)

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


def worker() -> native.Worker:
    if current is None:
        hint = " A forked process cannot use the worker of its parent." if _forked else ""
        raise RuntimeError(f"RPC has not been initialized. Call init_rpc first.{hint}")
    return current


def forget(leaving: native.Worker | None) -> None:
    """Stops `leaving` at once, if it has not stopped yet."""
    global current
    if leaving is None:
        return
    leaving.stop()
    if current is leaving:  # another thread may have left meanwhile, and joined again
        current = None
        for routine in after_shutdown:
            routine()


def _leave_at_exit() -> None:
    native.prepare_for_interpreter_exit()
    forget(current)
    for routine in at_exit:
        routine()


def _disown_in_child() -> None:
    global current, _forked
    _forked = _forked or current is not None
    current = None
    native.exchange_context(0)


atexit.register(_leave_at_exit)
os.register_at_fork(after_in_child=_disown_in_child)

"""Runs steps, and after a worker's loss repeats them from the last snapshot."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.nn import Module

from gradwire._checkpoint.states import check_objects, get_state, take_apart
from gradwire._exceptions import WorkerLost
from gradwire._extension import native
from gradwire._recovery.snapshot import Snapshot, owners_in
from gradwire._recovery.steps import Step, keeping_random_state
from gradwire._split import clusters
from gradwire._split.arguments import positive
from gradwire._torch.optimizers import abandon_scaler_step
from gradwire._torch.remote_tensor import local_copy
from gradwire._torch.trees import map_tensors, tensors_in
from gradwire._worker import worker

P = ParamSpec("P")
R = TypeVar("R")

_log = logging.getLogger("gradwire")


class recovery:
    """Keeps a split model training when a worker is lost.

    `with recovery(model, optimizer, schedule) as run:` gives `run(step, *arguments)`, which calls
    `step` and returns its result. It takes a snapshot of the objects' states every `every` steps.
    After a loss it restores that on the other workers, and calls the steps since then again.
    """

    __module__ = "gradwire"

    def __init__(self, model: Module, *others: object, every: int = 50) -> None:
        check_objects("recovery", model, others)
        self._holders = (model, *others)
        self._every = positive("every", every)
        self._is_open = False
        self._workers: list[str] = []
        self._lost: list[str] = []
        self._snapshot: Snapshot | None = None
        self._why_none = ""
        self._steps: list[Step] = []
        self._fingerprint: list[object] = []
        self._has_warned = False

    def __enter__(self) -> "recovery":
        if not owners_in(self._holders):
            raise ValueError("recovery needs a split model. Call gradwire.split() first")
        self._why_none = "it came before the first snapshot was complete"
        self._persist(self._take_snapshot)
        self._fingerprint = _fingerprint(self._holders)
        self._is_open = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                self._note_changes_between_steps()
                self._persist(worker().synchronize_tensors)  # the last step may still be under way
        finally:
            self._is_open, self._snapshot, self._steps = False, None, []

    def __call__(self, step: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not self._is_open:
            raise RuntimeError("call run() inside the block `with gradwire.recovery(...) as run:`")
        record = Step(step, args, kwargs, self._holders)
        self._note_changes_between_steps()
        attempts = iter([lambda: step(*args, **kwargs)])

        def attempt() -> R:
            if len(self._steps) >= self._every or self._snapshot is None:
                self._take_snapshot()
            result: R = next(attempts, record.repeat)()
            return _with_local_scalars(result)

        result = self._persist(attempt)
        if self._snapshot is not None:
            self._steps.append(record)
        self._fingerprint = _fingerprint(self._holders)
        return result

    def _note_changes_between_steps(self) -> None:
        if self._snapshot is None or self._fingerprint == _fingerprint(self._holders):
            return
        self._snapshot = None
        self._why_none = "the state was changed outside run(), and no replay would repeat that"
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "recovery takes an extra snapshot whenever the state changes outside run()"
            )

    def _persist(self, action: Callable[[], R]) -> R:
        """Calls `action` until it ends without a loss. Any error may follow from one."""
        needs_recovery = False
        while True:
            try:
                if needs_recovery:
                    self._recover()
                return action()
            except Exception as error:
                if not (lost := self._find_lost()):
                    raise
                if self._snapshot is None:
                    raise WorkerLost(
                        f"cannot recover from the loss of worker '{lost[0]}': {self._why_none}",
                        lost[0],
                    ) from error
                if needs_recovery and lost == self._lost:
                    raise
                self._lost = lost
                needs_recovery = True

    def _find_lost(self) -> list[str]:
        """Also takes the failures that are still on their way, of which each owner may have one."""
        for _ in range(len(self._workers) + 2):
            with contextlib.suppress(Exception):
                worker().synchronize_tensors()
                break
        return [name for name in self._workers if not worker().is_alive(name)]

    def _live_workers(self, known: Sequence[str]) -> list[str]:
        names = dict.fromkeys([*known, *clusters.spare_workers()])
        return [name for name in names if worker().is_alive(name)]

    def _take_snapshot(self, keeps_steps: bool = False) -> None:
        owners = owners_in(self._holders)
        self._workers = list(dict.fromkeys([*owners, *self._live_workers(self._workers)]))
        if len(self._workers) == 1:
            self._snapshot = None
            self._why_none = "it was the only one, so no other could keep a snapshot"
            return
        self._snapshot = Snapshot(self._holders, self._workers)
        if not keeps_steps:
            self._steps.clear()
        self._snapshot.detach()

    def _recover(self) -> None:
        assert self._snapshot is not None
        survivors = self._live_workers(self._workers)
        _log.warning(
            "lost %s; restoring the snapshot on %s, and repeating %d steps",
            ", ".join(self._lost),
            ", ".join(survivors) or "no worker",
            len(self._steps),
        )
        self._workers = list(dict.fromkeys([*self._workers, *survivors]))
        with keeping_random_state():
            self._snapshot.restore(survivors)
            for holder in self._holders:
                abandon_scaler_step(holder)
            self._workers, self._lost = survivors, []
            self._take_snapshot(keeps_steps=True)
            for step in self._steps:
                step.replay()
        if self._snapshot is None:
            self._steps.clear()


def _with_local_scalars(result: R) -> R:
    """The loop reads a loss outside `run`, where its owner may have been lost."""

    def is_remote_scalar(tensor: torch.Tensor) -> bool:
        return tensor.dim() == 0 and native.owner_of(tensor) is not None

    if not any(map(is_remote_scalar, tensors_in(result))):
        return result
    return map_tensors(lambda each: local_copy(each) if is_remote_scalar(each) else each, result)


def _fingerprint(holders: Sequence[object]) -> list[object]:
    """Changes with the holders' states, and reads no remote tensor."""
    parts: list[Any] = []
    for holder in holders:
        if isinstance(holder, Module):
            for module in holder.modules():
                parts += (it for name, it in vars(module).items() if not name.startswith("_"))
            parts += holder.buffers()
            parts += (
                it for each in holder.parameters() for it in (each, each.requires_grad, each.grad)
            )
        elif isinstance(holder, torch.optim.Optimizer):
            parts += (it for state in holder.state.values() for it in state.values())
            for group in holder.param_groups:
                parts += (len(it) if key == "params" else it for key, it in group.items())
        elif not isinstance(holder, torch.Generator):
            outline, tensors = take_apart(get_state(holder))
            parts += (repr(outline), *tensors)
    return [_summary(each) for each in parts]


def _summary(value: object) -> object:
    if isinstance(value, torch.Tensor):
        storage = native.describe_storage(value)[0] if value.layout == torch.strided else None
        is_remote = native.owner_of(value) is not None
        return storage, native.count_writes(value) if is_remote else native.stamp_of(value)
    if isinstance(value, tuple):
        return tuple(map(_summary, value))
    return value if isinstance(value, (bool, int, float, str)) else id(value)

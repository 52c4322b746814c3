"""Joins a driver to workers that something else has started."""

import contextlib
import logging
import os
import sys
import threading
import time
from types import TracebackType
from typing import Any

import torch
import tqdm.auto

from gradwire import _worker
from gradwire._exceptions import CallTimeout, WorkerError, WorkerLost
from gradwire._extension import native
from gradwire._split import resources
from gradwire._split.arguments import positive
from gradwire._worker import worker
from gradwire.rpc._membership import join, refuse_second_job, shutdown
from gradwire.rpc._options import Options

DRIVER = "driver"
# How often a worker looks whether its driver has gone without a word.
_LOOK_SECONDS = 0.2
# By these, libraries such as accelerate take a process for one rank of several.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_RANK", "ROLE_WORLD_SIZE", "TORCHELASTIC_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_"),
    *(
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        "SLURM_PROCID",
        "SLURM_LOCALID",
    ),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"),
)

_log = logging.getLogger("gradwire")


class _Roster:
    """The workers that have come to this driver. Its condition guards its fields."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.offers: dict[str, resources.Resources] = {}
        self.given: list[str] | None = None
        self.refusal: Exception | None = None


_roster = _Roster()
_dismissed = threading.Event()


class cluster:
    """Joins this process as the driver to workers on any machines, and gives their names.

    With an address, as in `cluster("HOST:PORT", workers=3)`, it listens there and waits for that
    many `gradwire worker HOST:PORT`. Without one, it takes the ranks that a launcher has started:
    rank 0 goes on, and the others serve until it leaves the block, and then exit.
    """

    __module__ = "gradwire"

    def __init__(
        self,
        address: str | None = None,
        workers: int | None = None,
        *,
        options: Options | None = None,
    ) -> None:
        if (address is None) != (workers is None):
            raise TypeError(
                "cluster takes an address with the number of workers to wait for, as in "
                "cluster('HOST:PORT', workers=2), or neither under a launcher"
            )
        self._count = 0 if workers is None else positive("workers", workers)
        self._options = options or Options()
        if address is not None:
            self._options = options_for(address, self._options)
        self._driver_pid = os.getpid()

    def __enter__(self) -> list[str]:
        global _roster
        refuse_second_job()
        self._driver_pid = os.getpid()
        _roster = _Roster()
        if not self._count:
            return self._join_ranks()
        join(DRIVER, 0, None, self._options)
        try:
            return self._await_workers()
        except BaseException:
            self._leave(is_orderly=False)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if os.getpid() == self._driver_pid and _worker.current is not None:
            self._leave(is_orderly=kind is None)

    def _join_ranks(self) -> list[str]:
        rendezvous = native.launcher() and native.MeetingPoint(
            self._options.init_method, None, None
        )
        if not rendezvous or (rendezvous.world_size or 1) < 2:
            raise RuntimeError(
                "cluster() without an address needs a launcher that has started two or more ranks, "
                "such as `gradwire run --nproc 3`, torchrun, srun or mpirun"
            )
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise RuntimeError(
                "cluster() makes the other ranks serve, so a collective of the process group would "
                "wait for them for ever. Enter it before whatever makes that group, such as "
                "TrainingArguments or Accelerator"
            )
        if rendezvous.rank == 0:
            join(DRIVER, None, None, self._options)
            for name in [each for each in os.environ if each.startswith(_RANK_VARIABLES)]:
                del os.environ[name]
            return [name for name, rank in worker().members() if rank != 0]
        resources.dedicate_memory()
        resources.choose_device(local_rank=_local_rank())
        join("worker{rank}", None, None, self._options)
        shutdown()
        sys.exit(0)

    def _await_workers(self) -> list[str]:
        timeout = self._options.join_timeout
        deadline = time.monotonic() + timeout
        bar = tqdm.auto.tqdm(
            desc="Waiting for workers", total=self._count, leave=False, disable=None
        )
        with bar, _roster.changed:
            while len(names := list(filter(worker().is_alive, _roster.offers))) < self._count:
                if _roster.refusal is not None:
                    raise _roster.refusal
                if timeout and time.monotonic() > deadline:
                    raise CallTimeout(
                        f"only {len(names)} of {self._count} workers came within {timeout:g} s. "
                        "Start each with `gradwire worker HOST:PORT` and this driver's key, which "
                        f"comes from {native.key_origin()}"
                    )
                bar.update(len(names) - bar.n)
                _roster.changed.wait(1)
            _roster.given = names[: self._count]
            return list(_roster.given)

    def _leave(self, is_orderly: bool) -> None:
        try:
            if is_orderly:
                worker().synchronize_tensors()
        finally:
            try:
                with _roster.changed:
                    names = list(_roster.offers)
                for name in names:
                    with contextlib.suppress(WorkerError):
                        worker().call(name, _dismiss, (), None, None)
                if is_orderly and not self._count:
                    shutdown()
            finally:
                _worker.forget(_worker.current)


def spare_workers() -> list[str]:
    """Those that have come beyond the ones that `cluster` gave."""
    with _roster.changed:
        if _worker.current is None or not _worker.current.is_dynamic():
            return []
        return [name for name in _roster.offers if name not in (_roster.given or ())]


def serve(address: str, options: Options) -> bool:
    """Serves the driver at `address`. False if that was lost before it left."""
    join("worker{rank}", native.ANY_RANK, None, options_for(address, options))
    try:
        name, offer = worker().identity()[0], vars(resources.local_resources())
        drivers = vars(worker().call(DRIVER, resources.local_resources, (), None, None))
        with contextlib.suppress(WorkerLost):  # it may leave as soon as it has heard of this one
            worker().call(DRIVER, _enroll, (name, offer), None, None)
        resources.check_versions(name, offer, drivers)
        print(f"Serving the driver at {address} as {name}", file=sys.stderr)
        while not _dismissed.wait(_LOOK_SECONDS):
            if not worker().is_alive(DRIVER):
                return _dismissed.is_set()
        shutdown()  # which lets the answer to the dismissal leave
        return True
    finally:
        _worker.forget(_worker.current)


def options_for(address: str, options: Options) -> Options:
    host, _, port = str(address).rpartition(":")
    if not host or not port.isdecimal() or "/" in host or "?" in host:
        raise ValueError(f"the address must be HOST:PORT, as in 'node1:29500', not {address!r}")
    fields: dict[str, Any] = vars(options) | {"init_method": f"tcp://{address}?private=1"}
    return Options(**fields)


def _local_rank() -> int:
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
    return int(next((os.environ[each] for each in names if each in os.environ), 0))


def _enroll(name: str, fields: dict[str, object]) -> None:
    with _roster.changed:
        _roster.changed.notify_all()
        try:
            resources.check_versions(name, fields, vars(resources.local_resources()))
        except RuntimeError as error:
            if _roster.given is not None:
                _log.warning("%s", error)
            _roster.refusal = error
            raise
        _roster.offers[name] = offer = resources.Resources(**fields)  # type: ignore[arg-type]
    tqdm.auto.tqdm.write(f"{name} has joined from {offer}", file=sys.stderr)


def _dismiss() -> None:
    _dismissed.set()

"""The doctor outside a job: this host, and the links that two of its processes can make."""

import contextlib
import dataclasses
import multiprocessing
import os

from gradwire import rpc
from gradwire._cli.doctor.environment import inspect_host
from gradwire._cli.doctor.links import measure
from gradwire._extension import native
from gradwire.rpc._membership import free_loopback_url


def examine_host(options: rpc.Options) -> bool:
    """Prints a report, and returns whether all is well."""
    # First, since a process must not fork once it has asked for its devices.
    links, problems = [], []
    for transport in dict.fromkeys([options.transport, "tcp"]):
        # Only the last may load UCX, which does not survive the next fork.
        ucx = options.ucx and transport == "tcp"
        try:
            links.append(_try_link(dataclasses.replace(options, transport=transport, ucx=ucx)))
        except (RuntimeError, OSError) as error:
            problems.append(str(error))
    report = inspect_host(_rendezvous_config(options.init_method))
    report.problems = list(dict.fromkeys(report.problems + problems))
    print(*report.lines(), *(f"{'Local link':<12}{link}" for link in links), sep="\n")
    print("\nTo test a cluster, start this command on every rank, with torchrun, srun or mpirun.")
    return not report.problems


def _rendezvous_config(init_method: str) -> native.MeetingPoint | None:
    if init_method == "env://":
        if not os.environ.get("MASTER_ADDR"):
            return None
        init_method = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT') or 29500}"
    return native.MeetingPoint(init_method, 0, 1)


def _try_link(options: rpc.Options) -> str:
    options = dataclasses.replace(options, init_method=free_loopback_url())
    peer = multiprocessing.get_context("fork").Process(target=_serve, args=(options,))
    peer.start()
    try:
        rpc.init_rpc("doctor", rank=0, world_size=2, rpc_backend_options=options)
        try:
            return str(measure(1, options))
        finally:
            rpc.shutdown(graceful=False)
    finally:
        peer.kill()
        peer.join()


def _serve(options: rpc.Options) -> None:
    with contextlib.suppress(RuntimeError, KeyboardInterrupt):  # the parent reports it
        rpc.init_rpc("peer", rank=1, world_size=2, rpc_backend_options=options)
        rpc.shutdown()

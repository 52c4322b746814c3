"""`python -m gradwire._cli.run.torchrun N COMMAND...` runs N ranks under torchrun, on loopback."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from gradwire._cli.run.processes import children, send
from gradwire._cli.run.supervisor import RELAYED

_LOOPBACK = "127.0.0.1"


def launch(count: int, command: Sequence[str]) -> int:
    """Returns the exit status of the first rank that fails, or 0."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if count > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, but with a warning
    # Its reports of a signal or a failed rank would bury the rank's own message.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for number in RELAYED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _signal_ranks)
    store = _open_store()
    options = [f"--nproc-per-node={count}", f"--master-port={store.port}", "--no-python"]
    options += [f"--master-addr={_LOOPBACK}", f"--local-addr={_LOOPBACK}"]
    arguments = run.parse_args([*options, command[0]])
    arguments.training_script_args = list(command[1:])  # its parser would take some for its own
    try:
        run.run(arguments)
    except SignalException as interruption:
        return 128 + int(interruption.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        status = failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
        print(f"gradwire: rank {rank} ended with status {status}", file=sys.stderr)
        return status
    return 0


def _signal_ranks(number: int, _: object) -> None:
    for pid in children():
        send(pid, number)


def _open_store() -> TCPStore:
    """torchrun reuses this store. One of its own would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))

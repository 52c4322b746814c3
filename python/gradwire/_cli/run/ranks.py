"""`python -m gradwire._cli.run.ranks N COMMAND...` runs N ranks on loopback, as torchrun would.

Unlike torchrun, it leaves the others running when a rank dies that had joined a job.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from gradwire._cli.run.supervisor import ENDING, RELAYED
from gradwire._rank_events import FOLDER_VARIABLE, JOINED, SAW_LOSS

_LOOPBACK = "127.0.0.1"
# Seconds that a rank has to end after a signal.
_GRACE = 30.0


class _Interrupted(Exception):
    """Has the number of a signal."""


def launch(count: int, command: Sequence[str]) -> int:
    """Returns the exit status of the first rank that fails, or 0 if the others handled its loss."""
    store = _open_store()
    ranks: list[subprocess.Popen[bytes]] = []
    for number in (*RELAYED, *ENDING):
        if signal.getsignal(number) != signal.SIG_IGN:
            relay = lambda sent, _: _signal(ranks, sent)  # noqa: E731
            signal.signal(number, relay if number in RELAYED else _interrupt)
    with tempfile.TemporaryDirectory(prefix="gradwire-") as events:
        shared = _variables(count, store.port) | {FOLDER_VARIABLE: events}
        ending: int = signal.SIGTERM
        try:
            for rank in range(count):
                own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
                ranks.append(subprocess.Popen(command, env=shared | own, start_new_session=True))
            return _await(ranks, Path(events))
        except _Interrupted as interruption:
            ending = int(interruption.args[0])
            return 128 + ending
        finally:
            _end(ranks, ending)


def _variables(count: int, port: int) -> dict[str, str]:
    variables = {"GLOO_SOCKET_IFNAME": "lo"} | ({"OMP_NUM_THREADS": "1"} if count > 1 else {})
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count))
    torchrun = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return variables | dict(os.environ) | sizes | torchrun


def _await(ranks: Sequence["subprocess.Popen[bytes]"], events: Path) -> int:
    running = {process.pid: rank for rank, process in enumerate(ranks)}
    failures: list[int] = []
    is_handled = False
    while running:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        rank = running.pop(ended.si_pid)
        code = ranks[rank].wait()
        saw_loss = (events / f"{SAW_LOSS}-{rank}").exists()
        if code == 0:
            is_handled |= saw_loss
            continue
        failures.append(code if code > 0 else 128 - code)
        print(f"gradwire: rank {rank} ended with status {failures[-1]}", file=sys.stderr)
        # The others would wait for a rank that never joined. One that fails after a loss has not
        # handled it.
        if not (events / f"{JOINED}-{rank}").exists() or (saw_loss and code > 0):
            return failures[0]
    return 0 if is_handled or not failures else failures[0]


def _interrupt(number: int, _: FrameType | None) -> None:
    for each in ENDING:
        signal.signal(each, signal.SIG_IGN)
    raise _Interrupted(number)


def _signal(ranks: Iterable["subprocess.Popen[bytes]"], number: int) -> None:
    for process in ranks:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                (os.kill if number in RELAYED else os.killpg)(process.pid, number)


def _end(ranks: Sequence["subprocess.Popen[bytes]"], number: int) -> None:
    deadline = time.monotonic() + _GRACE
    with contextlib.suppress(subprocess.TimeoutExpired, _Interrupted):
        _signal(ranks, number)
        for process in ranks:
            process.wait(max(deadline - time.monotonic(), 0))
    _signal(ranks, signal.SIGKILL)


def _open_store() -> TCPStore:
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))

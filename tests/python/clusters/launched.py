"""Runs launchers side by side, and ends whatever they started."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import LIMIT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run_together(*commands, **variables):
    """Returns each one's output, once all have ended well. None removes a variable."""
    environment = {name: v for name, v in {**os.environ, **variables}.items() if v is not None}
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        processes = []
        for command, file in zip(commands, files, strict=True):
            processes.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
                )
            )
            stack.callback(_end, processes[-1])
        deadline = time.monotonic() + LIMIT
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                break
            time.sleep(0.05)
        outputs = [Path(f"/proc/self/fd/{file.fileno()}").read_text() for file in files]
    assert statuses == [0] * len(commands), f"{statuses}:\n" + "\n----\n".join(outputs)
    return outputs


def _end(process):
    """A launcher ends its workers if it is asked to end."""
    process.send_signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(LIMIT / 3)
    process.kill()
    process.wait()


def mpirun_on(host):
    """Starts two ranks. mpirun listens on every interface, so the host keeps only loopback."""
    host.ip("link delete side0", "link delete eth0")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    options += ["--mca", "plm", "isolated", "--host", "localhost:2"]
    return [*host.prefix, "mpirun.openmpi", *options]

"""Runs source text in a Python of its own, for what depends on how a process starts."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap

from jobs import LIMIT


def write(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return str(path)


def python_path(*folders):
    """The environment in which a Python also imports from these folders."""
    entries = [*map(str, folders), *filter(None, [os.getenv("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(entries)}


@contextlib.contextmanager
def started(*arguments, environment=None, **options):
    """A Python in a session of its own, all of which is killed at the end."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **(environment or {})},
        start_new_session=True,
        text=True,
        **options,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def python(*arguments, environment=None, status=0):
    """Returns the output and the error output."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with started(*arguments, environment=environment, stdout=out, stderr=err) as process:
            process.wait(LIMIT)
        out.seek(0)
        err.seek(0)
        output, errors = out.read(), err.read()
    assert process.returncode == status, f"status {process.returncode}:\n{output}\n{errors}"
    return output, errors

"""What the tests of packages share: running a tool, and the build's settings."""

import re
import subprocess

import torch

from folders import BUILD

SERIES = ".".join(torch.__version__.split(".")[:2])


def run(*command, succeeds=True, **options):
    """Returns all that it printed."""
    # A build without ccache's help takes minutes.
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
        **options,
    )
    assert (done.returncode == 0) == succeeds, f"status {done.returncode}:\n{done.stdout}"
    return done.stdout


def configured(name):
    """A variable of the build's CMake."""
    return re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[1]

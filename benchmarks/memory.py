"""This process's memory, as the kernel counts it."""

from pathlib import Path


def memory(field: str) -> int:
    """A field of /proc/self/status, in bytes. Shared memory counts in full."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def reset_peak() -> int:
    """Returns the resident memory, from which VmHWM now starts."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")

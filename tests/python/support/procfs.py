"""What a process of the test has open or mapped."""

import contextlib
import dataclasses
import ipaddress
import os
import resource
import struct
from pathlib import Path


@dataclasses.dataclass
class TcpSocket:
    number: int
    host: str
    port: int
    listening: bool


def descriptors(pid):
    """What each descriptor stands for, by number."""
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets[int(link.name)] = os.readlink(link)
    return targets


def threads(pid):
    return set(os.listdir(f"/proc/{pid}/task"))


def mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def tcp_sockets(pid):
    numbers = {target: number for number, target in descriptors(pid).items()}
    found = {}
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            fields = line.split()
            if (number := numbers.get(f"socket:[{fields[9]}]")) is not None:
                host, port = fields[1].split(":")
                found[number] = TcpSocket(number, _address(host), int(port, 16), fields[3] == "0A")
    return list(found.values())


def listeners(pid):
    return [each for each in tcp_sockets(pid) if each.listening]


def worker_address(pid):
    """Where a worker that hosts no store listens."""
    (listener,) = listeners(pid)
    return listener.host, listener.port


def _address(words):
    numbers = [int(words[start : start + 8], 16) for start in range(0, len(words), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(numbers)}I", *numbers)))


def leave_address_space(size):
    """Sets `ulimit -v`, so that this process can map only `size` bytes more."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, resource.RLIM_INFINITY))

"""A network namespace whose loopback delays every packet. It needs no netem in the kernel."""

import collections
import contextlib
import fcntl
import heapq
import math
import multiprocessing
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_INSIDE = "GRADWIRE_BENCHMARK_NAMESPACE"
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000

# What is sent here goes out by the device, and only what comes back from it is delivered.
_ROUTING = """
link set lo up
link set slow mtu 65000 up
route add default dev slow src 127.0.0.1 table 100
rule add pref 10 iif lo lookup 100
rule add pref 20 lookup local
rule del pref 0
"""


@contextlib.contextmanager
def slow_loopback(delay: float, rate: float = math.inf) -> Iterator[None]:
    """Starts this program again in a new namespace, so enter it before doing anything else.

    `rate` is in bytes a second, for each direction of each connection.
    """
    if os.environ.get(_INSIDE) != str(os.getpid()):
        _restart_in_namespace()
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"slow", _IFF_TUN | _IFF_NO_PI))
    for name, value in {"route_localnet": 1, "accept_local": 1, "rp_filter": 0}.items():
        for interface in ("all", "slow"):
            Path("/proc/sys/net/ipv4/conf", interface, name).write_text(str(value))
    subprocess.run(["ip", "-batch", "-"], input=_ROUTING, text=True, check=True)
    relay = multiprocessing.get_context("fork").Process(target=_relay, args=(device, delay, rate))
    relay.start()
    try:
        yield
    finally:
        relay.kill()
        relay.join()
        os.close(device)


def _restart_in_namespace() -> None:
    unshare = ["unshare", "--map-root-user", "--net"]
    for tool in ("unshare", "ip"):
        if not shutil.which(tool):
            sys.exit(f"error: this benchmark needs the `{tool}` command")
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        sys.exit("error: this benchmark needs the right to make a network namespace")
    os.environ[_INSIDE] = str(os.getpid())
    os.execvp(unshare[0], [*unshare, sys.executable, *sys.argv])


def _relay(device: int, delay: float, rate: float) -> None:
    waiting: list[tuple[float, bytes]] = []
    busy_until = collections.defaultdict[bytes, float](float)
    while True:
        timeout = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
        if select.select([device], [], [], timeout)[0]:
            packet = os.read(device, 1 << 16)
            ports = packet[20:24]
            busy_until[ports] = max(busy_until[ports], time.monotonic()) + len(packet) / rate
            heapq.heappush(waiting, (busy_until[ports] + delay, packet))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(device, heapq.heappop(waiting)[1])

"""Hosts made of namespaces, with cables to switches of their own and no route to anywhere else.

The namespaces have no names, and so vanish with their last process. Every host calls itself
"node", which resolves to loopback, and so does "master" on host 0.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys

MASTER = "tcp://master:29500"
PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
# In the order in which they must be entered.
KINDS = {"user": 0x10000000, "net": 0x40000000, "uts": 0x04000000, "mnt": 0x00020000}
NAMESPACES = ["unshare", "--net", "--uts", "--mount"]


@functools.cache
def obstacle():
    """Why hosts cannot be made here, or nothing."""
    for tool in ("unshare", "nsenter", "ip"):
        if not shutil.which(tool, path=PATH):
            return f"network namespaces need the program {tool}"
    script = "mount --bind /dev/null /etc/hosts; ip link add type veth; ip link add type bridge"
    command = [*NAMESPACES, "--user", "--map-root-user", "sh", "-ec", script]
    done = subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True, check=False)
    return done.returncode and f"network namespaces cannot be made here: {done.stderr.strip()}"


class Host:
    def __init__(self, stack, parent=None):
        """Its namespaces last while `cat` has input, so never longer than the test's processes."""
        command = [*NAMESPACES, "sh", "-c", "echo; exec cat"]
        if parent:
            command = [*parent.prefix, *command]
        else:
            command[1:1] = ["--user", "--map-root-user"]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(keeper)
        stack.callback(keeper.kill)
        assert keeper.stdout.readline() == b"\n"
        self.pid = keeper.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--preserve-credentials"]
        self.prefix += ["--user", "--net", "--uts", "--mount", f"--wd={os.getcwd()}"]

    def run(self, *command, text=None):
        subprocess.run(
            [*self.prefix, *command], env={"PATH": PATH}, input=text, text=True, check=True
        )

    def ip(self, *lines):
        self.run("ip", "-batch", "-", text="\n".join(lines))


def enter(pid):
    """Moves this process, which must have one thread, to the host of that pid."""
    libc = ctypes.CDLL(None, use_errno=True)
    for kind, flag in KINDS.items():
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), flag) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")


class Network:
    """Each host has two interfaces. `side0` comes first, has the default route, and leads nowhere.
    `eth0` leads to the others. `eth1`, if `second_network`, does too."""

    def __init__(self, folder, count, ipv6=False, second_network=False):
        self._ipv6 = ipv6
        with contextlib.ExitStack() as stack:
            self._switch = Host(stack)
            self.hosts = [Host(stack, self._switch) for _ in range(count)]
            networks = range(2 if second_network else 1)
            self._switch.ip(*(f"link add name switch{each} up type bridge" for each in networks))
            for number, host in enumerate(self.hosts):
                self._name(host, number, folder)
                host.ip(
                    "link set lo up",
                    "link add name side0 type veth peer name side1",
                    "link set side0 up",
                    "link set side1 up",
                    f"address add 172.17.{number}.1/24 dev side0",
                    *([] if ipv6 else ["route add default dev side0"]),
                )
                for network in networks:
                    self._plug_in(host, number, network)
            self._stack = stack.pop_all()

    def address(self, number, network=0):
        return (
            f"fd77:{network + 1}::{number + 1}" if self._ipv6 else f"10.77.{network}.{number + 1}"
        )

    def cut(self, number):
        """Drops that host's packets at the switch, and tells nobody."""
        self._switch.ip(f"link set port0-{number} nomaster")

    def mend(self, number):
        self._switch.ip(f"link set port0-{number} master switch0")

    def close(self):
        self._stack.close()

    def _name(self, host, number, folder):
        master = "127.0.1.1" if number == 0 else self.address(0)
        names = folder / f"hosts{number}"
        names.write_text(f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 node\n{master} master\n")
        resolver = folder / "nsswitch.conf"
        resolver.write_text("passwd: files\ngroup: files\nhosts: files\n")
        host.run("mount", "--bind", names, "/etc/hosts")
        host.run("mount", "--bind", resolver, "/etc/nsswitch.conf")
        host.run(sys.executable, "-Sc", "import _socket; _socket.sethostname('node')")

    def _plug_in(self, host, number, network):
        port = f"port{network}-{number}"
        self._switch.ip(
            f"link add name {port} type veth peer name eth{network} netns {host.pid}",
            f"link set {port} master switch{network} up",
        )
        address = self.address(number, network) + ("/64 nodad" if self._ipv6 else "/24")
        host.ip(f"address add {address} dev eth{network}", f"link set eth{network} up")

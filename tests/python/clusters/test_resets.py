"""Links whose connections are reset, as load balancers and NAT tables do."""

import collections
import ctypes
import itertools
import os
import random
import shutil
import socket
import struct
import subprocess
import sys
import time

import pytest
import torch
from namespaces import MASTER, PATH

import gradwire
import procfs
from background import in_background
from gradwire import autograd, rpc
from worker_process import await_nothing_held, finish_all, join_all, shut_down

SECONDS = float(os.environ.get("GRADWIRE_TEST_RESET_SECONDS", 3))
SIZES = [0, 1, 300, 5000, 40_000, 300_000, 5_000_000]

served = collections.Counter()


def disconnect_all():
    """Resets this process's connections, as `ss -K` does where the kernel lets it."""
    unspecified = struct.pack("H14x", socket.AF_UNSPEC)
    for each in procfs.tcp_sockets(os.getpid()):
        if not each.listening:
            ctypes.CDLL(None).connect(each.number, unspecified, len(unspecified))


def can_kill_sockets(host):
    """The kernel needs CONFIG_INET_DIAG_DESTROY."""
    script = """
import socket, subprocess
with socket.create_server(("127.0.0.1", 0)) as server:
    client = socket.create_connection(server.getsockname())
    subprocess.run(["ss", "-K", "-t"], capture_output=True)
    exit(client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0)
"""
    command = [*host.prefix, sys.executable, "-Sc", script]
    return shutil.which("ss", path=PATH) and not subprocess.call(command, env={"PATH": PATH})


def double(key, tensor):
    served[key] += 1
    return tensor * 2


def counts_served():
    return served


def traffic(peers, seconds):
    """Returns the calls that it has made."""
    me, made = rpc.get_worker_info().name, []
    deadline, chance = time.monotonic() + seconds, random.Random(me)
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        to, sent = chance.choice(peers), torch.rand(chance.choice(SIZES)).requires_grad_()
        made += [(me, number, "call"), (me, number, "reference")]
        with autograd.context():
            future = rpc.rpc_async(to, double, (made[-2], sent))
            reference = rpc.remote(to, double, (made[-1], sent))
            total = future.wait() + reference.to_here()
            total.sum().backward()
        assert torch.equal(total, sent * 4) and bool((sent.grad == 4).all())
    return made


def resetting(reset):
    def repeat(done):
        while not done.wait(0.25):
            reset()

    return in_background(repeat)


def traffic_with_resets(peers, seconds, with_ss):
    command = ["ss", "-K", "-t", "state", "connected", "not sport = 29500", "and not dport = 29500"]

    def with_the_tool():
        subprocess.run(command, env={"PATH": PATH}, capture_output=True, check=True)

    with resetting(with_the_tool if with_ss else disconnect_all):
        return traffic(peers, seconds)


@pytest.mark.parametrize("encrypt", [True, False])
def test_no_call_is_lost_or_run_twice_under_four_resets_a_second(make_network, on_hosts, encrypt):
    network = make_network(3)
    workers = join_all(on_hosts(network, 0, 1, 2), init_method=MASTER, encrypt=encrypt)
    workers[1].begin(traffic_with_resets, ["w0", "w2"], SECONDS, can_kill_sockets(network.hosts[1]))
    workers[0].begin(traffic, ["w1"], SECONDS)
    workers[2].begin(traffic, ["w0", "w1"], SECONDS)
    made = collections.Counter(itertools.chain(*finish_all(workers)))
    assert sum((each.run(counts_served) for each in workers), collections.Counter()) == made
    await_nothing_held(*workers)
    shut_down(*workers)


@pytest.mark.parametrize("victim", [0, 1])
def test_either_end_sees_a_death_at_once_also_after_a_reset(cluster, victim):
    workers = cluster.job(2, transport="tcp", failure_timeout=600)
    before = {each.port for each in procfs.tcp_sockets(workers[0].pid)}
    for resetter in workers:
        workers[0].call("w1", int)
        resetter.run(disconnect_all)
    workers[0].call("w1", int)
    assert {each.port for each in procfs.tcp_sockets(workers[0].pid)} - before
    workers[victim].kill()
    with pytest.raises(gradwire.WorkerLost, match="ended without shutdown"):
        workers[1 - victim].call(f"w{victim}", int)

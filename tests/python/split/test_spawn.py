"""`spawn` in a script of its own, with no variables and no guard."""

import os
import select
import subprocess
import sys

import pytest

import gradwire
from jobs import LIMIT

SCRIPT = """
import os, signal, sys, torch, gradwire
from gradwire import rpc

def listening():
    inodes = {os.readlink(each.path) for each in os.scandir("/proc/self/fd")}
    rows = [line.split() for table in ("tcp", "tcp6") for line in open(f"/proc/net/{table}")]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in inodes]

torch.set_num_threads(5)
with gradwire.spawn(2) as workers:
    assert workers == ["worker0", "worker1"]
    assert rpc.rpc_sync(workers[1], torch.get_num_threads) == min(2, os.cpu_count())
    addresses = listening() + rpc.rpc_sync(workers[0], listening)
    assert all("0100007F:" in each for each in addresses), addresses
    model = gradwire.split(torch.nn.Linear(2, 2), workers)
    pids = [rpc.rpc_sync(name, os.getpid) for name in workers]
assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
assert not os.listdir(os.environ["HOME"])
try:
    model(torch.ones(2))
except gradwire.WorkerLost as error:
    assert "job has ended" in str(error)
else:
    sys.exit("the model outlived its workers")

with gradwire.spawn(1) as workers:
    print(rpc.rpc_sync(workers[0], os.getpid), flush=True)
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()
"""


def test_workers_serve_and_end_with_their_driver_even_a_killed_one(tmp_path):
    unset = ("GRADWIRE_", "XDG_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        env=env | {"HOME": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as driver:
        worker = os.pidfd_open(int(driver.stdout.readline()))
        driver.kill()
        assert select.select([worker], [], [], LIMIT)[0]
        os.close(worker)


def test_a_worker_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(RuntimeError, match="worker0 could not start"), gradwire.spawn(2):
        pass


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), ("2", TypeError), (1.0, TypeError)])
def test_a_bad_count_is_refused(count, error):
    with pytest.raises(error, match="number of workers"):
        gradwire.spawn(count)

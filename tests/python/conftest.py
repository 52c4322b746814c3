"""Keeps every test on loopback, away from the user's key, and on one compute thread, and has the
fixtures that several folders use."""

import contextlib
import os
import secrets
import threading

import pytest
import torch
import tqdm

from ucx_jobs import TRANSPORTS, use_ucx
from worker_process import Cluster

os.environ.update(
    GRADWIRE_KEY=secrets.token_hex(16),
    GRADWIRE_INTERFACE="lo",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
for name in list(os.environ):
    if name in ("RANK", "WORLD_SIZE") or name.startswith(("MASTER_", "OMPI_COMM_", "SLURM_")):
        del os.environ[name]
torch.set_num_threads(1)
# tqdm's own lock is shared with forks, and so stays taken for all tests if one is killed with it.
tqdm.tqdm.set_lock(threading.RLock())
os.register_at_fork(after_in_child=lambda: tqdm.tqdm.set_lock(threading.RLock()))


@pytest.fixture(scope="session")
def optimizers_imported():
    """Making the first optimizer imports much of torch, which forked workers then need not do."""
    torch.optim.SGD([torch.zeros(1)])


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster()) as made:
        yield made


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    """Runs a test over shared memory and over TLS."""
    return request.param


@pytest.fixture(params=TRANSPORTS)
def ucx(request, monkeypatch):
    """Runs a test on each of UCX's transports that needs no hardware."""
    use_ucx(monkeypatch, request.param)

"""What the tests of UCX share. UCX is loaded only in the processes that they fork."""

import functools
import multiprocessing

import pytest

from callees import link_kind
from gradwire import rpc
from jobs import eventually, free_url, run_processes
from logged import Logged

# On one host, tensors in host memory take UCX only if the link is TCP.
OPTIONS = {"ucx": True, "encrypt": False, "transport": "tcp"}
# Values of UCX_TLS. A loopback job keeps UCX on loopback.
TRANSPORTS = {"tcp": "tcp", "shm": "posix,cma"}


@functools.cache
def _log():
    return Logged()


def collect_warnings():
    _log()


def collected_warnings():
    return list(_log().messages)


def await_ucx(name):
    """The first messages on a link do not wait for UCX."""
    rpc.rpc_sync(name, int)
    eventually(lambda: link_kind(name).endswith("+ucx"), collected_warnings)


@functools.cache
def is_built_with_ucx():
    answer = multiprocessing.get_context("fork").SimpleQueue()

    def ask(rank):
        collect_warnings()
        options = rpc.Options(init_method=free_url(), **OPTIONS)
        rpc.init_rpc("alone", rank=rank, world_size=1, rpc_backend_options=options)
        rpc.shutdown()
        answer.put(not any("built without it" in warning for warning in collected_warnings()))

    run_processes(1, ask)
    return answer.get()


def use_ucx(monkeypatch, transport):
    if not is_built_with_ucx():
        pytest.skip("gradwire was built without UCX")
    monkeypatch.setenv("UCX_TLS", TRANSPORTS[transport])

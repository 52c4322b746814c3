"""The end of the interpreter, while gradwire's threads still hold Python's objects."""

import pytest

from fresh_python import python
from jobs import free_url

PROGRAM = """
import asyncio, sys, threading, torch
from gradwire import rpc

def compute():
    started.release()
    while True:
        torch.ones(100).sum()

def call_forever():
    started.release()
    while True:
        rpc.rpc_sync("w0", torch.neg, (torch.ones(200_000),))

async def sleep():
    started.release()
    await asyncio.Event().wait()

started = threading.Semaphore(0)
rpc.init_rpc("w0", None, 0, 1, rpc.Options(init_method=sys.argv[1]))
kept = [rpc.RRef(torch.ones(3)), rpc.rpc_async("w0", set).then(lambda done: done.value())]
kept[1].wait()
if sys.argv[2] == "shutdown":
    rpc.shutdown()
else:
    kept += [rpc.rpc_async("w0", f).then(lambda done: done.value()) for f in (call_forever, sleep)]
    kept.append(rpc.remote("w0", compute).rpc_async().anything())
    for _ in range(3):
        started.acquire()
sys.exit(7)
"""


@pytest.mark.parametrize("ending", ["shutdown", "in the middle of calls"])
def test_a_program_exits_quietly_with_its_own_code(ending):
    assert python("-c", PROGRAM, free_url(), ending, status=7) == ("", "")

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


WRITER = """
import contextlib, sys, torch
from gradwire import rpc

class Farewell(torch.nn.Linear):
    def __del__(self):
        print("finalized", file=sys.stderr)

def double(x):
    return 2 * x

class Refusal(Exception):
    def __init__(self, first, second):
        super().__init__()

def refuse():
    raise Refusal(1, 2)

last = Farewell(2, 2)
rpc.define("double", double)
rpc.init_rpc("w0", None, 0, 1, rpc.Options(init_method=sys.argv[1]))
assert rpc.rpc_sync("w0", double, (1,)) == rpc.rpc_sync("w0", eval, ("double(1)",))
assert rpc.rpc_sync("w0", lambda: double(1)) == 2
with contextlib.suppress(Refusal):
    rpc.rpc_sync("w0", refuse)
if sys.argv[2] == "shutdown":
    rpc.shutdown()
"""


@pytest.mark.parametrize("ending", ["shutdown", "none"])
def test_the_programs_globals_are_finalized(ending):
    assert python("-c", WRITER, free_url(), ending)[1] == "finalized\n"

"""What the tests of traces, status and logging share."""

import contextlib
import ctypes
import dataclasses
import json
import logging
import os
import signal
from collections import defaultdict
from pathlib import Path

from gradwire import rpc
from jobs import LIMIT, free_port, run_processes

# Quotes, a terminal's escape, a line break, markup, a format, and letters beyond ASCII.
ODD_NAME = 'a"b\\c\x1b[31m\n</script>%s{}é😀'
ODD_NAME_SHOWN = 'a"b\\c\\x1b[31m\\x0a</script>%s{}é😀'


def named(name, function):
    def renamed(*args):
        return function(*args)

    renamed.__qualname__ = name
    return renamed


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def stopped(worker):
    pid = rpc.rpc_sync(worker, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    while any(") T " not in (thread / "stat").read_text() for thread in threads.iterdir()):
        os.sched_yield()
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def hold_the_gil_until_read(entered, pipe):
    """Writes to `entered` and reads from `pipe` through C, so that no other thread runs Python."""
    libc = ctypes.PyDLL(None)
    byte = ctypes.create_string_buffer(1)
    libc.write(entered, byte, 1)
    libc.read(pipe, byte, 1)


def run_with_losses(driver, workers, killed):
    """Like `run_job`, for a driver that kills the ranks in `killed`. There are no pings."""
    options = rpc.Options(init_method=f"tcp://127.0.0.1:{free_port()}", failure_timeout=0)

    def body(rank):
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=workers, rpc_backend_options=options)
        if rank == 0:
            driver()
        rpc.shutdown(timeout=LIMIT)

    run_processes(workers, body, killed)


class Logged(logging.Handler):
    """The messages that reach the logger `gradwire` from now on."""

    def __init__(self, level=logging.WARNING):
        super().__init__()
        self.messages = []
        logging.getLogger("gradwire").setLevel(level)
        logging.getLogger("gradwire").addHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())


@dataclasses.dataclass
class Slice:
    worker: str
    category: str
    name: str
    begin: int  # nanoseconds
    end: int
    details: dict

    def contains(self, other):
        return self.begin <= other.begin and other.end <= self.end


class Trace:
    """Reads a trace, and checks the rules whose breach makes Perfetto drop a slice or an arrow."""

    def __init__(self, path):
        events = json.loads(Path(path).read_text(encoding="utf-8"))["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.workers = list(names.values())
        self.slices = []
        threads, begun, tails, heads = defaultdict(list), {}, {}, {}
        for event in events:
            if event["ph"] == "M":
                continue
            begin = round(event["ts"] * 1000)
            end = begin + round(event.get("dur", 0) * 1000)
            if event["ph"] == "e":
                begun.pop(event["id2"]["local"]).end = end
                continue
            worker, details = names[event["pid"]], event.get("args", {})
            self.slices.append(Slice(worker, event["cat"], event["name"], begin, end, details))
            if event["ph"] == "b":
                begun[event["id2"]["local"]] = self.slices[-1]
            elif event["ph"] == "X":
                threads[event["tid"]].append(self.slices[-1])
            if "bind_id" in event:
                ends = tails if event.get("flow_out") else heads
                assert event["bind_id"] not in ends
                ends[event["bind_id"]] = self.slices[-1]
        assert not begun
        assert tails.keys() == heads.keys()
        self.arrows = [(tails[number], heads[number]) for number in tails]
        assert all(tail.begin < head.begin for tail, head in self.arrows)
        for slices in threads.values():
            _check_nesting(slices)

    def all(self, worker, name):
        return [each for each in self.slices if (each.worker, each.name) == (worker, name)]

    def one(self, worker, name):
        found = self.all(worker, name)
        assert len(found) == 1, f"{len(found)} of {name!r} among {self.names(worker)}"
        return found[0]

    def names(self, worker):
        return {each.name for each in self.slices if each.worker == worker}


def _check_nesting(slices):
    outer = []
    for each in sorted(slices, key=lambda each: (each.begin, -each.end)):
        while outer and outer[-1].end <= each.begin:
            outer.pop()
        assert not outer or outer[-1].contains(each)
        outer.append(each)

"""Processes that do what the test tells them, so that it can stop or kill them at any point."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import traceback

import cloudpickle
import torch

from gradwire import rpc
from jobs import LIMIT, eventually, free_port, held

WAIT_LIMIT = LIMIT / 4


class WorkerState:
    """A namespace whose attributes persist in a worker process between commands."""


blocked = threading.Event()
released = threading.Event()


def block(*_):
    blocked.set()
    assert released.wait(WAIT_LIMIT)


def await_block():
    assert blocked.wait(WAIT_LIMIT)


def release():
    released.set()


class BlockInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, tensor):
        return tensor.clone()

    @staticmethod
    def backward(_, gradient):
        block()
        return gradient


def block_in_backward(tensor):
    return BlockInBackward.apply(tensor)


def _serve_commands(commands, others):
    for other in others:
        other.close()
    faulthandler.register(signal.SIGUSR1, file=sys.__stderr__)
    gc.freeze()
    while True:
        try:
            command = commands.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args, kwargs = pickle.loads(command)
            outcome = function(*args, **kwargs), None
        except BaseException as error:
            outcome = error, traceback.format_exc()
        commands.send_bytes(pickle.dumps(outcome))
        function = args = kwargs = outcome = None


class WorkerProcess:
    """A forked process that runs the functions that the test sends it."""

    def __init__(self, cluster):
        self._cluster = cluster
        fork = multiprocessing.get_context("fork")
        self.pipe, theirs = fork.Pipe()
        ours = [self.pipe, *(other.pipe for other in cluster.processes)]
        self._process = fork.Process(target=_serve_commands, args=(theirs, ours))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def begin(self, function, /, *args, **kwargs):
        """Sends a command, whose outcome `finish` waits for."""
        self.pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        return self

    def finish(self):
        if not self.pipe.poll(WAIT_LIMIT):
            os.kill(self.pid, signal.SIGUSR1)  # prints its stacks
            self._process.join(0.2)
            raise AssertionError("the process hangs")
        value, trace = pickle.loads(self.pipe.recv_bytes())
        if trace is not None:
            raise value from Exception(trace)
        return value

    def is_busy(self):
        return not self.pipe.poll()

    def run(self, function, /, *args, **kwargs):
        return self.begin(function, *args, **kwargs).finish()

    def call(self, to, function, *args):
        return self.run(rpc.rpc_sync, to, function, args)

    def begin_call(self, to, function, *args):
        return self.begin(rpc.rpc_sync, to, function, args)

    def begin_join(self, name, rank, world_size=None, **options):
        settings = rpc.Options(**{"init_method": self._cluster.url, **options})
        return self.begin(rpc.init_rpc, name, None, rank, world_size, settings)

    def join(self, name, rank, world_size=None, **options):
        self.begin_join(name, rank, world_size, **options).finish()
        return self

    def setenv(self, **variables):
        """None removes a variable."""
        self.run(_setenv, variables)
        return self

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()


def _setenv(variables):
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)


def join_log(attempt=0):
    """The key under which workers announce themselves in the store."""
    return f"gradwire/{attempt}/log"


def host_store(port):
    """As a launcher does."""
    listener = socket.create_server(("127.0.0.1", port)).detach()
    WorkerState.store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener
    )


def _await_records(port, count, attempt):
    store = torch.distributed.TCPStore("127.0.0.1", port, wait_for_workers=False)
    # Each record holds the address of its worker.
    eventually(lambda: store.get(join_log(attempt)).count(b"127.0.0.1") >= count)


class Cluster:
    """The processes of one test, and the loopback port of their rendezvous."""

    def __init__(self):
        self.port = free_port()
        self.url = f"tcp://127.0.0.1:{self.port}"
        self.processes = []

    def process(self):
        self.processes.append(WorkerProcess(self))
        return self.processes[-1]

    def spawn(self, count):
        return [self.process() for _ in range(count)]

    def job(self, count, **options):
        """A fixed group of w0, w1..."""
        return join_all(self.spawn(count), **options)

    def dynamic_job(self, count, **options):
        return [self.process().join(f"w{rank}", rank, **options) for rank in range(count)]

    def await_records(self, count, attempt=0):
        """Waits until so many workers have announced themselves in the store."""
        self.process().run(_await_records, self.port, count, attempt)

    def close(self):
        for process in self.processes:
            process.kill()
            process.pipe.close()


def finish_all(processes):
    return [process.finish() for process in processes]


def join_all(processes, **options):
    for rank, process in enumerate(processes):
        process.begin_join(f"w{rank}", rank, len(processes), **options)
    finish_all(processes)
    return processes


def await_nothing_held(*processes):
    def leftovers():
        return [each.run(held) for each in processes]

    eventually(lambda: not any(leftovers()), lambda: f"left over: {leftovers()}")


def shut_down(*processes):
    finish_all([process.begin(rpc.shutdown) for process in processes])

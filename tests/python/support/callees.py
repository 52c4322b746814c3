"""Small functions that tests of any topic have a worker run."""

import os
import signal

import torch

from gradwire import _worker, rpc


def echo(value):
    return value


def arguments(*values):
    return values


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def link_kind(peer):
    return _worker.worker().link_kind(peer)


def echoes_a_large_tensor(to, floats=1 << 18):
    tensor = torch.rand(floats)
    return torch.equal(rpc.rpc_sync(to, echo, (tensor,)), tensor)


def parameters_of(module):
    """Runs on the owner of `module`."""
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]

"""The calls of a random program: gradwire's, or their model in one process, where to cross is to
be cloned."""

import torch

from gradwire import rpc


def crossed(value):
    if isinstance(value, torch.Tensor):
        with torch.inference_mode(False), torch.enable_grad():  # in any mode it keeps its history
            return value.clone()
    if isinstance(value, dict):
        return {key: crossed(item) for key, item in value.items()}
    return [crossed(item) for item in value] if isinstance(value, list) else value


class Finished:
    """The model of a future."""

    def __init__(self, value):
        self._value = value

    def wait(self):
        return self._value

    def then(self, callback):
        return Finished(callback(self))


class Stored:
    """The model of a reference."""

    def __init__(self, owner, value):
        self.owner = owner
        self.value = value


def call(run, to, function, *arguments):
    if run.distributed:
        return rpc.rpc_sync(to, function, (run, to, *arguments))
    result = function(run, to, *crossed(list(arguments)))
    return crossed(result.wait() if isinstance(result, Finished) else result)


def call_async(run, to, function, *arguments):
    if run.distributed:
        return rpc.rpc_async(to, function, (run, to, *arguments))
    return Finished(call(run, to, function, *arguments))


def remote(run, to, function, *arguments):
    if run.distributed:
        return rpc.remote(to, function, (run, to, *arguments))
    return Stored(to, function(run, to, *crossed(list(arguments))))


def fetch(run, here, reference):
    if run.distributed:
        return reference.to_here()
    return reference.value if reference.owner == here else crossed(reference.value)

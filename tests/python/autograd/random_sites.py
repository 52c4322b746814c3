"""What each worker of a random program owns, and what it saw during the backward passes."""

import collections
import threading
from typing import NamedTuple

import torch

from gradwire import autograd

WIDTH = 3


class Run(NamedTuple):
    """One execution of a program, on real workers or with all its sites in one process."""

    number: int
    workers: int
    distributed: bool
    checkpoints: str  # "none", "reentrant" or "non-reentrant"
    threaded: bool
    delayed: bool


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Site:
    def __init__(self, index):
        with torch.inference_mode(False):
            numbers = torch.arange(6.0 * WIDTH, dtype=torch.float64).add(index).cos().view(6, -1)
            self.leaves = {
                "first": torch.nn.Parameter(numbers[0].clone()),
                "second": torch.nn.Parameter(numbers[1].clone()),
                "tagged": numbers[2].clone().as_subclass(Tagged).requires_grad_(),
                "table": torch.nn.Parameter(numbers[3:].clone()),
            }
        self.nodes_run = []
        self.hooked = []
        self.retained = []
        self.latch = torch.futures.Future()
        self.leaves["second"].register_hook(self.hook("second"))

    def hook(self, label):
        hooked = self.hooked

        def record_and_scale(gradient):
            hooked.append((label, None if gradient is None else gradient.tolist()))
            return None if gradient is None else gradient * 1.25

        return record_and_scale

    def count_runs(self, label, tensor):
        nodes_run = self.nodes_run
        if (node := tensor.grad_fn) is not None:
            node.register_prehook(lambda gradients: nodes_run.append(label))

    def observations(self, context):
        """Lists of numbers by name. A gradient that is absent has no entry."""
        seen = {}

        def add(name, numbers):
            before = seen.get(name, [0] * len(numbers))
            seen[name] = [a + b for a, b in zip(before, numbers, strict=True)]

        in_context = autograd.get_gradients(context) if context else {}
        for name, leaf in self.leaves.items():
            for where, gradient in (".grad", leaf.grad), ("context", in_context.pop(leaf, None)):
                if gradient is not None:
                    add((where, name), [gradient.is_sparse, *gradient.to_dense().view(-1).tolist()])
        assert not in_context, "the context has gradients of unknown leaves"
        for label, runs in collections.Counter(self.nodes_run).items():
            add(("runs", label), [runs])
        for label, gradient in self.hooked:
            add(("hook", label, gradient is None), [1, *(gradient or [])])
        for label, tensor in self.retained:
            if tensor.grad is not None:
                add(("retained", label), tensor.grad.tolist())
        return seen


_lock = threading.Lock()
_sites = {}
_last_closed = {}


def site(run, index):
    with _lock:
        if (run.number, index) in _sites:
            return _sites[run.number, index]
        made = Site(index)
        if run.number > _last_closed.get(index, -1):
            _sites[run.number, index] = made
        else:  # for a call that nobody waited for
            made.latch.set_result(None)
        return made


def close(run, index, context):
    """Lets the calls in flight end, and returns the site's observations."""
    with _lock:
        _last_closed[index] = run.number
        closed = _sites.pop((run.number, index), None)
    if closed is None:
        return {}
    closed.latch.set_result(None)
    return closed.observations(context)

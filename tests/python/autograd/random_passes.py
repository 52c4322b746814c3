"""Runs a seed's forward and backward passes, and gathers everything that can be observed."""

import concurrent.futures
import contextlib
import functools
import itertools
import random

import torch
from random_programs import Body
from random_sites import WIDTH, Run, close, site

from gradwire import autograd, rpc

_numbers = itertools.count()
_threads = functools.cache(concurrent.futures.ThreadPoolExecutor)


def describe(seed, workers, kind):
    """The run in one process that a backward of this kind must equal."""
    choices = random.Random(f"{seed} settings")
    checkpoints = choices.choice(("none", "non-reentrant", "reentrant"))
    if checkpoints == "reentrant" and kind == "context":
        checkpoints = "non-reentrant"
    return Run(0, workers, False, checkpoints, choices.random() < 0.15, False)


class Trial:
    def __init__(self, seed, run, kind):
        self.seed, self.kind = seed, kind
        self.run = run._replace(number=next(_numbers))
        self.random = random.Random(f"{seed} passes")
        self.seen = {}
        self.context = 0
        self.used_inputs = False  # which only a plain backward has

    def observe(self):
        with autograd.context() if self.run.distributed else contextlib.nullcontext(0) as context:
            self.context = context
            batches = [self.forward(batch) for batch in range(self.random.choice((1, 1, 1, 2)))]
            self.run_passes(batches)
            self.close_sites()
            self.probe(batches[0])
        return self.seen

    def forward(self, batch):
        start = site(self.run, 0).leaves["first"] * (batch + 1.0)
        body = Body(self.run, 0, f"{self.seed}:{batch}", [start])
        values = body.play(self.random.randint(2, 5))
        for index, value in enumerate(values):
            self.seen["value", batch, index] = [value.requires_grad, *value.tolist()]
        return [value for value in values if value.requires_grad]

    def run_passes(self, batches):
        order = [b for b in range(len(batches)) for _ in range(self.random.choice((1, 1, 2)))]
        self.random.shuffle(order)
        passes = [
            functools.partial(
                self.run_pass, n, batches[b], self.run.threaded or b in order[n + 1 :]
            )
            for n, b in enumerate(order)
        ]
        if self.run.threaded and self.run.distributed:
            list(_threads().map(self.attached, passes))
        else:
            for each in passes:
                each()

    def attached(self, action):
        with autograd.attach(self.context):
            action()

    def run_pass(self, number, values, retain):
        choices = random.Random(f"{self.seed} pass {number}")
        roots = [values[-1], *choices.sample(values, min(len(values), choices.randint(0, 2)))]
        weights = [torch.full((WIDTH,), choices.random(), dtype=torch.float64) for _ in roots]
        if choices.random() < 0.5:
            roots, weights = [sum(roots).sum()], None
        leaves = site(self.run, 0).leaves
        inputs = [leaves[name] for name in choices.sample(("first", "second", "tagged"), 2)]
        how = choices.choice(("all", "all", "all", "grad", "inputs", "second derivative"))
        if how == "all" or self.run.checkpoints == "reentrant":
            self.backward(roots, weights, retain)
        elif how == "inputs" and self.kind == "plain":
            self.used_inputs = True
            torch.autograd.backward(roots, weights, retain_graph=retain, inputs=inputs)
        elif how == "second derivative":
            found = self.grad(number, roots, weights, inputs, create_graph=True)
            terms = [each.sin().sum() for each in found]
            if terms := [term for term in terms if term.requires_grad]:
                self.backward(terms, None, retain)
        else:
            self.grad(
                number, roots, weights, [*inputs, choices.choice(values)], retain_graph=retain
            )

    def grad(self, number, roots, weights, inputs, **options):
        found = torch.autograd.grad(roots, inputs, weights, allow_unused=True, **options)
        for index, gradient in enumerate(found):
            if gradient is not None:
                self.seen["grad", number, index] = gradient.tolist()
        return [gradient for gradient in found if gradient is not None]

    def backward(self, roots, weights, retain):
        if self.kind == "context" and self.run.distributed:
            autograd.backward(self.context, roots, retain, grad_tensors=weights)
        else:
            torch.autograd.backward(roots, weights, retain_graph=retain)

    def close_sites(self):
        for index in range(self.run.workers):
            if self.run.distributed and index > 0:
                seen = rpc.rpc_sync(index, close, (self.run, index, self.context))
            else:
                seen = close(self.run, index, self.context)
            for (what, *rest), numbers in seen.items():
                if self.kind == "context" and self.run.distributed:  # the two must trade places
                    what = {"context": ".grad", ".grad": "context"}.get(what, what)
                self.seen[(index, what, *rest)] = numbers

    def probe(self, values):
        """One more pass shows whether the same parts of the graph have been freed."""
        try:
            self.backward([self.random.choice(values).sum()], None, False)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            self.seen["freed",] = [1]

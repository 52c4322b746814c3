"""The work that compare.py times. The same code runs on gradwire and on torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from gradwire import autograd, rpc
from gradwire._cli.demo.model import LanguageModel, SplitLanguageModel, train_step, word_loss
from gradwire.optim import DistributedOptimizer
from pair import CALLEE
from timing import Action
from units import KIB, MIB

T = TypeVar("T")

IN_FLIGHT = 500
VOCABULARY, WIDTH, STEPS, BATCH, LEARNING_RATE = 1000, 64, 16, 8, 0.1


@dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[[], Action]  # Untimed; returns the action to time.
    calls: int = 1  # The action's time is divided by this.
    reference: "Workload | None" = None  # The same work without a second process.


def nothing() -> None:
    pass


def identity(value: T) -> T:
    return value


def scale(tensor: Tensor) -> Tensor:
    return tensor * 1.01


def tensor_of(size: int) -> Tensor:
    """A tensor of `size` bytes."""
    return torch.rand(size // 4)


def empty_call() -> Action:
    return lambda: rpc.rpc_sync(CALLEE, nothing)


def echo(size: int) -> Action:
    tensor = tensor_of(size)
    return lambda: rpc.rpc_sync(CALLEE, identity, args=(tensor,))


def echoes_in_flight() -> Action:
    tensor = tensor_of(KIB)

    def action() -> None:
        futures = [rpc.rpc_async(CALLEE, identity, args=(tensor,)) for _ in range(IN_FLIGHT)]
        for future in futures:
            future.wait()

    return action


def echo_list() -> Action:
    tensors = [tensor_of(KIB) for _ in range(200)]
    return lambda: rpc.rpc_sync(CALLEE, identity, args=(tensors,))


def remote_then_fetch() -> Action:
    tensor = tensor_of(KIB)
    return lambda: rpc.remote(CALLEE, identity, args=(tensor,)).to_here()


def backward_through(calls: int) -> Action:
    leaf = tensor_of(KIB).requires_grad_()

    def action() -> None:
        with autograd.context() as context_id:
            value = leaf
            for _ in range(calls):
                value = rpc.rpc_sync(CALLEE, scale, args=(value,))
            autograd.backward(context_id, [value.sum()])

    return action


def split_step() -> Action:
    model = SplitLanguageModel(LanguageModel(VOCABULARY, WIDTH), CALLEE)
    optimizer = DistributedOptimizer(torch.optim.SGD, model.parameter_rrefs(), lr=LEARNING_RATE)
    words, targets = torch.randint(VOCABULARY, (2, STEPS, BATCH)).unbind()
    return partial(train_step, model, optimizer, words.clone(), targets)


def whole_step() -> Action:
    model = LanguageModel(VOCABULARY, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    words, targets = torch.randint(VOCABULARY, (2, STEPS, BATCH)).unbind()

    def action() -> float:
        optimizer.zero_grad()
        scores, _ = model(words)
        loss = word_loss(scores, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return action


def two_copies(size: int) -> Action:
    source, there, back = (tensor_of(size) for _ in range(3))
    return lambda: back.copy_(there.copy_(source))


def large_echo(mebibytes: int) -> Workload:
    size = mebibytes * MIB
    copies = Workload(f"Two plain copies of {mebibytes} MiB", partial(two_copies, size))
    return Workload(f"Echo of {mebibytes} MiB", partial(echo, size), reference=copies)


WORKLOADS = [
    Workload("Empty call", empty_call),
    Workload("Echo of a 1 KiB tensor", partial(echo, KIB)),
    Workload(f"Echo of 1 KiB, {IN_FLIGHT} in flight, per call", echoes_in_flight, calls=IN_FLIGHT),
    Workload("Echo of a list of 200 tensors of 1 KiB", echo_list),
    Workload("`remote()` then `to_here()`", remote_then_fetch),
    large_echo(1),
    large_echo(64),
    Workload("Context, one call, backward", partial(backward_through, 1)),
    Workload("Context, 20 calls in a chain, backward", partial(backward_through, 20)),
    Workload(
        "Training step of the split RNN",
        split_step,
        reference=Workload("Training step in one process", whole_step),
    ),
]

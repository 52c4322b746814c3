"""A mixture of experts with one expert on each worker. In every step some of them are idle.

torchrun --nproc-per-node 5 examples/training/experts.py
"""

import os
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer

WIDTH, BATCH, STEPS = 8, 3, 1000


def expert() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))


class Mixture(nn.Module):
    """Sends each row to the expert that the router likes best."""

    def __init__(self, workers: list[str]) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, len(workers))
        self.experts = nn.ModuleList(RemoteModule(worker, expert) for worker in workers)

    def forward(self, rows: Tensor) -> Tensor:
        weights, choices = self.router(rows).softmax(-1).max(-1)
        answers = [
            (chosen, module.forward_async(rows[chosen]))  # the experts work at the same time
            for index, module in enumerate(cast(Iterable[RemoteModule], self.experts))
            if (chosen := choices == index).any()
        ]
        outputs = torch.zeros_like(rows)
        for chosen, answer in answers:
            outputs[chosen] = answer.wait()
        return outputs.mul(weights[:, None])


def train(model: Mixture, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[float]:
    """Yields the loss of each batch."""
    optimizer = DistributedOptimizer(torch.optim.AdamW, parameter_rrefs(model), lr=0.01)
    for rows, targets in batches:
        with autograd.context() as context_id:
            loss = nn.functional.mse_loss(model(rows), targets)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)  # neither momentum nor decay moves an idle expert
        yield loss.item()


def make_batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows are to be reversed or negated, as the sign of their first element says."""
    for rows in torch.randn(count, BATCH, WIDTH):
        yield rows, torch.where(rows[:, :1] > 0, rows.flip(1), -rows)


def main() -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    names = ["trainer", *(f"expert{index}" for index in range(size - 1))]
    torch.manual_seed(rank)
    rpc.init_rpc(names[rank])
    if rank == 0:
        losses = torch.tensor(list(train(Mixture(names[1:]), make_batches(STEPS))))
        print("loss:", *(f"{part.mean():.3f}" for part in losses.chunk(10)))
    rpc.shutdown()


if __name__ == "__main__":
    main()

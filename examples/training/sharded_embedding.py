"""Two DDP trainers share a sparse embedding table, which is sharded over two servers.

torchrun --nproc-per-node 4 examples/training/sharded_embedding.py
"""

import os
from collections.abc import Iterable, Iterator
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer

TRAINERS, SERVERS = ["trainer0", "trainer1"], ["server0", "server1"]
ITEMS, WIDTH, BASKET, BATCH = 200, 8, 3, 32
STEPS, DENSE_LR, TABLE_LR = 300, 0.05, 5.0


class ShardedEmbedding(nn.Module):
    """Row `i` is on the server `i % len(servers)`."""

    def __init__(self, servers: list[str]) -> None:
        super().__init__()
        self.shards = nn.ModuleList(
            RemoteModule(server, nn.Embedding, (ITEMS // len(servers), WIDTH), {"sparse": True})
            for server in servers
        )

    def forward(self, items: Tensor) -> Tensor:
        rows, homes = items // len(self.shards), items % len(self.shards)
        shards = cast(Iterable[RemoteModule], self.shards)
        lookups = [shard.forward_async(rows[homes == i]) for i, shard in enumerate(shards)]
        vectors = torch.zeros(*items.shape, WIDTH)
        for i, lookup in enumerate(lookups):
            vectors[homes == i] = lookup.wait()
        return vectors


def make_model(table: nn.Module) -> nn.Sequential:
    """Prices a basket of items."""
    return nn.Sequential(table, nn.Flatten(), nn.Linear(BASKET * WIDTH, 1))


def train(model: nn.Sequential, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[float]:
    """Runs on each trainer, and yields the loss of each of its batches."""
    replica = DistributedDataParallel(model)  # covers `parameters()`, which are the local ones
    # DDP averages the trainers' gradients, whereas the table takes a step from each of them.
    table = {"params": parameter_rrefs(model[0]), "lr": TABLE_LR / dist.get_world_size()}
    optimizer = DistributedOptimizer(
        torch.optim.SGD, [table, {"params": model.parameters()}], lr=DENSE_LR
    )
    for baskets, prices in batches:
        with autograd.context() as context_id:
            loss = nn.functional.mse_loss(replica(baskets), prices)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        dist.barrier()  # without this, the next lookup may miss the other trainer's step
        yield loss.item()


def make_batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    for baskets in torch.randint(ITEMS, (count, BATCH, BASKET)):
        yield baskets, baskets.sin().sum(1, keepdim=True)


def run_trainer(table: ShardedEmbedding) -> Tensor:
    return torch.tensor(list(train(make_model(table), make_batches(STEPS))))


def main() -> None:
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    if rank < len(TRAINERS):
        dist.init_process_group("gloo", rank=rank, world_size=len(TRAINERS))
    rpc.init_rpc([*TRAINERS, *SERVERS][rank])
    if rank == 0:
        table = ShardedEmbedding(SERVERS)  # each trainer gets handles on the same shards
        runs = [rpc.rpc_async(trainer, run_trainer, (table,), timeout=0) for trainer in TRAINERS]
        losses = torch.stack([run.wait() for run in runs]).mean(0)
        print("loss:", *(f"{part.mean():.3f}" for part in losses.chunk(10)))
    rpc.shutdown()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

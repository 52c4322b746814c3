"""DistributedDataParallel on two trainers, beside parameters on a server."""

import contextlib
import datetime

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradwire import autograd, rpc
from jobs import LIMIT, job
from reference_model import World, both_kinds, numbers

TRAINERS = 2
SERVER = 2
STEPS = 3  # DDP rearranges its buckets after the first


def embed(world, rows):
    return torch.nn.functional.embedding(torch.tensor(rows), world.weight("table", 5, 3))


def scale(world, x):
    return (x * world.weight("scale")).tanh()


class Dense(torch.nn.Module):
    def __init__(self, world, case):
        super().__init__()
        self.world, self.case = world, case
        self.first = torch.nn.Parameter(numbers("first", 3, 3))
        self.second = torch.nn.Parameter(numbers("second"))
        if "unused" in case:
            self.on_one_rank = torch.nn.Parameter(numbers("on one rank"))
            self.on_no_rank = torch.nn.Parameter(numbers("on no rank"))

    def forward(self, x, rank):
        x = (x @ self.first).tanh()
        if "call inside" in self.case:
            x = self.world.call(SERVER, scale, x)
        if "unused" in self.case and rank == 1:
            x = x * self.on_one_rank
        return (x * self.second).sum()


def loss_of(world, model, rank, step, batch):
    return model(world.call(SERVER, embed, [rank, step, batch + 2]), rank)


def batches(case):
    return range(2 if "no_sync" in case or "two passes" in case else 1)


def expected_gradients(case, step):
    """The dense ones are the trainers' average, and the server's are their sum."""
    world = World("local", step)
    model = Dense(world, case)
    for rank in range(TRAINERS):
        for batch in batches(case):
            loss_of(world, model, rank, step, batch).backward()
    dense = {name: p.grad / TRAINERS for name, p in model.named_parameters() if p.grad is not None}
    return dense, world.gradients()


def on_server(world, context):
    found = autograd.get_gradients(context)
    weights = {"table": world.weight("table", 5, 3), "scale": world.weight("scale")}
    return {name: found[weight] for name, weight in weights.items() if weight in found}


def train(kind, case, rank, store):
    """For each step, the dense gradients and what the context holds on the server."""
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=LIMIT), TRAINERS, rank
    )
    dense = Dense(None, case)
    model = DistributedDataParallel(
        dense,
        find_unused_parameters="unused" in case,
        gradient_as_bucket_view="bucket view" in case,
    )
    steps = []
    for step in range(STEPS):
        dense.world = World(kind, step)
        model.zero_grad()
        with autograd.context() as context:
            for batch in batches(case):
                with (
                    model.no_sync()
                    if "no_sync" in case and batch == 0
                    else contextlib.nullcontext()
                ):
                    World(kind, context).backward(loss_of(dense.world, model, rank, step, batch))
            if kind == "plain":
                found = {p: p.grad.clone() for p in dense.parameters() if p.grad is not None}
            else:
                found = autograd.get_gradients(context)
                assert all(p.grad is None for p in dense.parameters())
            named = {name: found[p] for name, p in dense.named_parameters() if p in found}
            steps.append((named, rpc.rpc_sync(SERVER, on_server, (dense.world, context))))
    dist.destroy_process_group()
    return steps


@both_kinds
@pytest.mark.parametrize(
    "case",
    [
        "ordinary",
        "unused",
        "no_sync",
        "two passes",
        "bucket view",
        "call inside",
        "call inside, unused",
        "bucket view, no_sync, unused",
        "bucket view, two passes",
    ],
)
@job(workers=3)
def test_dense_gradients_are_averaged_and_remote_ones_are_not(kind, case, tmp_path):
    arguments = [(kind, case, rank, str(tmp_path / "store")) for rank in range(TRAINERS)]
    trainers = [rpc.rpc_async(rank, train, arguments[rank]) for rank in range(TRAINERS)]
    for step, results in enumerate(zip(*(trainer.wait() for trainer in trainers), strict=True)):
        dense, remote = expected_gradients(case, step)
        for averaged, _ in results:
            torch.testing.assert_close(averaged, dense)
        if kind == "plain":
            total = rpc.rpc_sync(SERVER, World.gradients, (World(kind, step),))
        else:
            total = {name: sum(part[name] for _, part in results) for name in results[0][1]}
        torch.testing.assert_close(total, remote)


@job(workers=1)
def test_ddp_puts_a_sink_behind_its_outputs_that_leads_to_its_parameters(tmp_path):
    """The bindings find the sink by this name, and the parameters through these attributes."""
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    module = torch.nn.Linear(2, 2)
    model = DistributedDataParallel(module, find_unused_parameters=True)
    sink = model(torch.ones(2)).grad_fn
    assert isinstance(sink, torch.autograd.function.FunctionCtx)
    assert sink.name() == "_DDPSinkBackward"
    assert sink.ddp_weakref() is model
    assert set(model._module_parameters) == set(module.parameters())
    dist.destroy_process_group()

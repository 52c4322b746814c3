"""Workers die in the middle of heavy traffic, wherever that happens to be."""

import concurrent.futures
import contextlib
import random

import pytest
import torch

from gradwire import WorkerLost, autograd, rpc
from jobs import eventually
from worker_process import WorkerState, await_nothing_held, finish_all, shut_down

WORKERS = 4


def double(value, route):
    tensor = value.to_here() if isinstance(value, rpc.RRef) else value
    return rpc.rpc_sync(route[0], double, (tensor, route[1:])) if route else tensor * 2


def one_round(choices):
    leaf = torch.ones(choices.choice([1, 10_000, 300_000]), requires_grad=True)
    first, second, *route = choices.choices(range(WORKERS), k=choices.randint(2, 4))
    with autograd.context() as context:
        doubled = rpc.remote(first, double, (leaf, []))
        autograd.backward(context, [rpc.rpc_sync(second, double, (doubled, route)).sum()])
        assert torch.equal(autograd.get_gradients(context)[leaf], torch.full_like(leaf, 4))


def begin_traffic(seed):
    def run(choices):
        while not WorkerState.enough:
            with contextlib.suppress(WorkerLost):
                one_round(choices)
                WorkerState.rounds += 1

    WorkerState.enough, WorkerState.rounds = False, 0
    pool = concurrent.futures.ThreadPoolExecutor()
    WorkerState.traffic = [
        pool.submit(run, random.Random(f"{seed} {number}")) for number in range(2)
    ]


def await_rounds(count):
    goal = WorkerState.rounds + count
    eventually(
        lambda: WorkerState.rounds >= goal or any(each.done() for each in WorkerState.traffic)
    )


def end_traffic():
    WorkerState.enough = True
    for each in WorkerState.traffic:
        each.result()


@pytest.mark.parametrize("seed", range(2))
def test_every_round_is_right_or_raises_worker_lost(cluster, transport, seed):
    workers = cluster.job(WORKERS, transport=transport, failure_timeout=0, rpc_timeout=0)
    for rank, each in enumerate(workers):
        each.run(begin_traffic, (seed, rank))
    choices = random.Random(seed)
    for _ in range(2):
        finish_all([each.begin(await_rounds, 5) for each in workers])
        workers.pop(choices.randrange(len(workers))).kill()
    finish_all([each.begin(await_rounds, 5) for each in workers])
    finish_all([each.begin(end_traffic) for each in workers])
    await_nothing_held(*workers)
    shut_down(*workers)

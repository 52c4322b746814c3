"""Two Python trainers train a model that lives in a C++ process, server.cpp.

After `make build`: .venv/bin/python examples/cpp_server/trainers.py build/examples/cpp_server
"""

import argparse
import os
import socket
import subprocess

import torch
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer

TRAINERS = ["trainer0", "trainer1"]
STEPS = 60


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Texts of five words, and for each whether most of its words are odd."""
    words = torch.randint(100, (128, 5), generator=torch.Generator().manual_seed(step))
    return words, ((words % 2).sum(1) > 2).long()


def train(rank: int) -> list[float]:
    """Each trainer learns from its part of a batch, and the first one applies the sum."""
    if rank == 0:
        parameters = rpc.rpc_sync("server", "parameters")
        optimizer = DistributedOptimizer(torch.optim.AdamW, parameters, lr=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for step in range(STEPS):
        words, labels = (each.chunk(len(TRAINERS))[rank] for each in batch(step))
        with autograd.context():
            scores = rpc.rpc_sync("server", "forward", args=(words,))
            loss = torch.nn.functional.cross_entropy(scores, labels)
            (loss / len(TRAINERS)).backward()  # adds to .grad in the C++ process
        losses.append(loss.item())
        rpc.barrier(TRAINERS)
        if rank == 0:
            optimizer.clip_grad_norm_(0.1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        rpc.barrier(TRAINERS)
    return losses


def run_trainer(rank: int) -> None:
    rpc.init_rpc(TRAINERS[rank], rank=rank)
    losses = train(rank)
    print(f"{TRAINERS[rank]}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    rpc.shutdown()


def run_job(program: str, port: int) -> int:
    """Starts the server and the trainers, and returns the server's exit status."""
    count = len(TRAINERS)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(count + 1))
    with subprocess.Popen([program], env={**os.environ, "RANK": str(count)}) as server:
        try:
            trainers = start_processes(run_trainer, nprocs=count, join=False, start_method="fork")
            while not trainers.join(timeout=1):
                if server.poll():
                    for process in trainers.processes:
                        process.kill()
                    break
        except BaseException:
            server.kill()
            raise
    return server.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("server", help="the program built from server.cpp")
    program = os.path.abspath(parser.parse_args().server)
    if not os.access(program, os.X_OK) or os.path.isdir(program):
        parser.error(f"{program} is not a program; `make build` builds it")
    # A socket that is bound but does not listen keeps a free port for rank 0 to listen on.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        raise SystemExit(run_job(program, port=reservation.getsockname()[1]))


if __name__ == "__main__":
    main()

"""A trainer that outlives its parameter server, and resumes from a checkpoint on the next."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import WorkerLost, autograd, rpc

CHECKPOINT_INTERVAL = 20
SERVER_TIMEOUT = 60  # Seconds to wait for a server.


class Half:
    """A part of the model, with its optimizer."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)

    def forward(self, inputs: Tensor) -> Any:
        return self.module(inputs)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> Any:
        return self.module.state_dict(), self.optimizer.state_dict()

    def restore(self, state: Any) -> None:
        self.module.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])


def server_half() -> Half:
    torch.manual_seed(1)
    return Half(nn.Sequential(nn.Linear(4, 32), nn.Tanh()))


def reach_server() -> rpc.RRef[Half]:
    """Makes the server's half on whichever worker has that name next."""
    deadline = time.monotonic() + SERVER_TIMEOUT
    while True:
        try:
            rpc.rpc_sync("server", os.getpid)
            return rpc.remote("server", server_half)
        except RuntimeError:  # It is lost, or nobody has had the name yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def train_step(step: int, local: Half, remote: rpc.RRef[Half]) -> float:
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(step))
    targets = inputs.sin().sum(dim=1, keepdim=True)
    with autograd.context():
        loss = nn.functional.mse_loss(local.forward(remote.rpc_sync().forward(inputs)), targets)
        loss.backward()
    remote.rpc_sync().step()
    local.step()
    return loss.item()


def save(path: Path, step: int, local: Half, remote: rpc.RRef[Half]) -> None:
    """Both halves go into one file, which appears whole or not at all."""
    draft = path.with_suffix(".draft")
    torch.save((step, local.state(), remote.rpc_sync().state()), draft)
    draft.replace(path)


def restore(path: Path, local: Half, remote: rpc.RRef[Half]) -> int:
    """Returns the step to go on with. The trainer's half goes back too, or the two would differ."""
    step, local_state, remote_state = torch.load(path)
    local.restore(local_state)
    local.optimizer.zero_grad()  # The lost step may have left gradients.
    remote.rpc_sync().restore(remote_state)
    print(f"Resuming from the checkpoint of step {step}", flush=True)
    return int(step)


def train(checkpoint: Path, steps: int, before_step: Callable[[int], None]) -> None:
    torch.manual_seed(0)
    local = Half(nn.Linear(32, 1))
    while True:
        remote = reach_server()
        try:
            first = restore(checkpoint, local, remote) if checkpoint.exists() else 0
            for step in range(first, steps):
                if step % CHECKPOINT_INTERVAL == 0:
                    save(checkpoint, step, local, remote)
                before_step(step)
                loss = train_step(step, local, remote)
                if (step + 1) % CHECKPOINT_INTERVAL == 0 or step + 1 == steps:
                    print(f"Step {step + 1}: loss {loss:.6f}", flush=True)
            return
        except WorkerLost as error:
            print(error, flush=True)

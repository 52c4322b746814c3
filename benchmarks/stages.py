"""The models of the pipeline benchmark, and their training by torch's Schedule1F1B."""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

MICRO_BATCHES, ROWS, TOKENS, WIDTH = 8, 2, 64, 256
FORWARD_SECONDS, BACKWARD_SECONDS = 0.0025, 0.005


def _occupy(tensor: Tensor, weight: Tensor, seconds: float) -> Tensor:
    time.sleep(seconds)
    return tensor * weight


# As an operator, it sleeps on the worker that has the weight, which runs one operator at a time.
_operators = torch.library.Library("benchmark", "DEF")
_operators.define(
    "occupy(Tensor tensor, Tensor weight, float seconds) -> Tensor", tags=(torch.Tag.pointwise,)
)
_operators.impl("occupy", _occupy, "CPU")


class Occupy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: Tensor) -> Any:
        context.save_for_backward(tensor, weight)
        return torch.ops.benchmark.occupy(tensor, weight, FORWARD_SECONDS)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        tensor, weight = context.saved_tensors
        of_tensor = torch.ops.benchmark.occupy(gradient, weight, BACKWARD_SECONDS)
        return of_tensor, (gradient * tensor).sum((0, 1))


class SimulatedLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Any:
        return Occupy.apply(x, self.weight)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    stages: int
    is_simulated: bool = False
    is_ragged: bool = False

    def stage(self) -> nn.Module:
        if self.is_simulated:
            return nn.Sequential(SimulatedLayer(), SimulatedLayer())
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 1024, batch_first=True) for _ in range(2))
        return nn.Sequential(*layers)

    def micro_batches(self, padded: bool) -> list[Tensor]:
        lengths = [1 if self.is_simulated else TOKENS] * MICRO_BATCHES
        if self.is_ragged and not padded:
            lengths = [40, 8, 64, 24, 56, 16, 48, 32]
        return [torch.randn(ROWS, length, WIDTH) for length in lengths]

    @property
    def ideal_seconds(self) -> float:
        """Of 1F1B on simulated stages."""
        return (MICRO_BATCHES + self.stages - 1) * 2 * (FORWARD_SECONDS + BACKWARD_SECONDS)


def load() -> None:
    """A call of this gives a worker the operator."""


_steps: list[Callable[[], None]] = []


def prepare_1f1b(case: Case, rank: int, store: str) -> None:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=case.stages)
    module, batch = case.stage(), torch.cat(case.micro_batches(padded=True))
    stage = PipelineStage(module, rank, case.stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        losses: list[Tensor] = []
        targets: dict[str, Any] = {"target": batch, "losses": losses} if stage.is_last else {}
        schedule.step(*([batch] if stage.is_first else []), **targets)
        optimizer.step()
        for each in losses:
            each.item()

    _steps[:] = [step]


def run_1f1b(steps: int) -> None:
    for _ in range(steps):
        _steps[0]()

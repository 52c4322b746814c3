"""Times the training of a transformer that is split over two accelerators, against one process."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gradwire
from accelerator import add_devices, chosen_devices
from flags import add_rounds
from pair import Setting, name_of, run_alone, run_group
from table import duration, print_table
from timing import alternating, measure

LAYERS, MICRO_BATCHES = 4, 4


def time_steps(
    shape: tuple[int, int, int], place: Callable[[nn.Module], object], device: str, each: Any = map
) -> list[float]:
    torch.manual_seed(0)
    layer = partial(nn.TransformerEncoderLayer, shape[-1], 8, 4 * shape[-1], batch_first=True)
    words = nn.Embedding(1000, shape[-1])
    place(model := nn.Sequential(words, *(layer() for _ in range(LAYERS))))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = torch.randint(1000, (MICRO_BATCHES, *shape[:-1]))

    def learn(tokens: Tensor) -> Any:
        (loss := model(tokens.to(device)).square().mean()).backward()
        return loss.detach()

    def step() -> None:
        optimizer.zero_grad()
        losses = list(each(learn, batches))
        optimizer.step()
        (sum(losses) + words.weight[0, 0]).item()

    return measure(step)


def time_split(shape: tuple[int, int, int], rank: int) -> dict[str, list[float]]:
    if rank > 0:
        return {}
    place = partial(gradwire.split, workers=[name_of(1), name_of(2)])
    return {
        "Split": time_steps(shape, place, "cpu"),
        "Split, with `pipeline`": time_steps(shape, place, "cpu", gradwire.pipeline),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_devices(parser)
    add_rounds(parser, default=3)
    args = parser.parse_args()
    devices, setting = chosen_devices(args), Setting("gradwire")
    workers = Setting("gradwire", tensor_devices=("cpu", *devices))
    shape = (1, 8, 32) if devices[0].startswith("fake") else (8, 512, 1024)
    whole = partial(time_steps, shape, lambda model: model.to(devices[0]), devices[0])
    sides: list[Callable[[], dict[str, list[float]]]] = [
        lambda: {"One process": run_alone(setting, whole)},
        lambda: run_group(workers, 3, partial(time_split, shape))[0],
    ]
    medians = defaultdict[str, list[float]](list)
    for order in alternating(sides, args.rounds):
        for side in order:
            for name, times in side().items():
                medians[name].append(statistics.median(times))
    seconds = {name: statistics.median(each) for name, each in medians.items()}
    print(f"torch: {torch.__version__}, {' and '.join(devices)}, {LAYERS} layers")
    rows = [
        [name, duration(it), f"{it / seconds['One process']:.2f}×"] for name, it in seconds.items()
    ]
    print_table([f"Step of {MICRO_BATCHES} micro-batches {shape}", "Takes", "Of one process"], rows)


if __name__ == "__main__":
    main()

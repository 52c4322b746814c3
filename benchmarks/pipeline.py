"""Times `gradwire.pipeline` against torch.distributed.pipelining.Schedule1F1B on gloo.

Both use the same worker processes, with one compute thread each, in alternating rounds.
"""

import argparse
import collections
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gradwire
import stages
from flags import add_rounds
from gradwire import rpc
from stages import Case
from table import duration, print_table
from timing import alternating

STEPS = 4
CASES = [
    Case("Transformer, 2 stages", 2),
    Case("The same, lengths from 8 to 64", 2, is_ragged=True),
    *(Case(f"{count} simulated stages", count, is_simulated=True) for count in (4, 8, 16)),
]
Run = Callable[[int], None]


def on_gradwire(case: Case, workers: list[str], in_flight: int | None) -> Run:
    model = nn.Sequential(*(case.stage() for _ in workers))
    gradwire.split(model, {str(place): name for place, name in enumerate(workers)})
    optimizer = torch.optim.AdamW(model.parameters())
    micro_batches = case.micro_batches(padded=False)

    def learn(batch: Tensor) -> float:
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        return loss.item()

    def run(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            list(gradwire.pipeline(learn, micro_batches, in_flight=in_flight))
            optimizer.step()

    return run


def on_torch(case: Case, workers: list[str], store: Path) -> Run:
    def on_all(function: Callable[..., None], arguments: Callable[[int], tuple[Any, ...]]) -> None:
        calls = [rpc.rpc_async(to, function, arguments(rank)) for rank, to in enumerate(workers)]
        for call in calls:
            call.wait()

    on_all(stages.prepare_1f1b, lambda rank: (case, rank, str(store)))
    return lambda steps: on_all(stages.run_1f1b, lambda _: (steps,))


def compare(case: Case, sides: dict[str, Run], rounds: int) -> list[str]:
    seconds, busy, driver = collections.defaultdict(list), [], []
    for run in sides.values():
        run(2)
    for order in alternating(sides, rounds):
        for side in order:
            start, processor = time.perf_counter(), time.process_time()
            with gradwire.utilization() as shares:  # which also waits for the workers
                sides[side](STEPS)
            seconds[side].append((time.perf_counter() - start) / STEPS)
            if side == "gradwire":
                busy.append(statistics.mean(sorted(shares.values())[-case.stages :]))
                driver.append((time.process_time() - processor) / STEPS)
    ours = statistics.median(seconds["gradwire"])
    theirs = statistics.median(seconds["torch"]) if "torch" in sides else None
    return [
        case.name,
        duration(case.ideal_seconds) if case.is_simulated else "",
        duration(theirs) if theirs else "",
        duration(ours),
        f"{theirs / ours:.2f}×" if theirs else "",
        f"{statistics.median(busy):.0%}",
        duration(statistics.median(driver)),
    ]


def draw(run: Run, trace: Path, picture: Path) -> None:
    from matplotlib import pyplot, rcParams

    with gradwire.trace(trace), gradwire.utilization():
        run(1)
    events = json.loads(trace.read_text())["traceEvents"]
    slices = [each for each in events if each.get("cat") == "pipeline"]
    start, rows = min(each["ts"] for each in slices), sorted({each["pid"] for each in slices})
    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 2.6), layout="constrained")
    for each in (each for each in slices if each["dur"] > 1000):
        (phase, item), row = each["name"].split(), rows.index(each["pid"])
        left, width = (each["ts"] - start) / 1000, each["dur"] / 1000
        color = "#9ecae1" if phase == "forward" else "#fdae6b"
        axes.barh(row, width, left=left, color=color, edgecolor="white", label=phase)
        axes.text(left + width / 2, row, item, ha="center", va="center", fontsize=8)
    bars, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, bars, strict=True))
    axes.legend(legend.values(), legend.keys(), loc="lower right")
    axes.set_yticks(range(len(rows)), [f"Stage {row}" for row in range(len(rows))])
    axes.set(xlabel="Milliseconds", ylim=(len(rows) - 0.4, -0.6))
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="rows with this")
    parser.add_argument("--in-flight", type=int, help="default: that of gradwire.pipeline")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw four stages' schedule")
    add_rounds(parser, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows: list[list[str]] = []
    cases = [case for case in CASES if args.only in case.name]
    for count in sorted({case.stages for case in cases}):
        spawned = gradwire.spawn(count, threads=1, devices=["cpu"] * count)
        with tempfile.TemporaryDirectory() as folder, spawned as workers:
            for name in workers:
                rpc.rpc_sync(name, stages.load)
            for case in (case for case in cases if case.stages == count):
                sides = {"gradwire": on_gradwire(case, workers, args.in_flight)}
                if count <= stages.MICRO_BATCHES:  # which 1F1B needs
                    sides["torch"] = on_torch(case, workers, Path(folder, str(len(rows))))
                rows.append(compare(case, sides, args.rounds))
                if args.plot and count == 4:
                    draw(sides["gradwire"], Path(folder, "trace.json"), args.plot)
    print(f"torch: {torch.__version__}")
    header = ["Step of 8 micro-batches", "Ideal", "1F1B", "gradwire", "Speed-up", "Stages busy"]
    print_table([*header, "Driver's CPU"], rows)


if __name__ == "__main__":
    main()

"""Times the snapshots of `gradwire.recovery`, and a recovery, for a model on three workers."""

import argparse
import os
import signal
import statistics
import time

import torch

import gradwire
from gradwire import rpc
from split import MODEL, STEP, load, workloads
from table import duration, print_table

EVERY, USUAL_EVERY, STEPS = 4, 50, 17


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with gradwire.spawn(3, threads=1) as workers:
        model = gradwire.split(load(args.model), workers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        train, _ = workloads(model, optimizer)[STEP]
        train()
        moments: list[float] = []

        def step() -> None:
            moments.append(time.perf_counter())
            train()
            moments.append(time.perf_counter())

        with gradwire.recovery(model, optimizer, every=EVERY) as run:
            for _ in range(STEPS):
                run(step)
            inside = [end - start for start, end in zip(moments[::2], moments[1::2], strict=True)]
            between = [
                start - end for end, start in zip(moments[1::2], moments[2::2], strict=False)
            ]
            os.kill(rpc.rpc_sync(workers[1], os.getpid), signal.SIGKILL)
            moments[:] = [time.perf_counter()]
            run(step)
    # After the kill come the start of the step that fails, and that of the first to be repeated.
    resumed = moments[2] - moments[0]
    usual, records = statistics.median(inside), statistics.median(between)
    snapshot = statistics.median(between[EVERY - 1 :: EVERY]) - records
    cost = (records + snapshot / USUAL_EVERY) / usual
    rows = [
        [STEP, duration(usual)],
        ["Recording a step", duration(records)],
        ["A snapshot", duration(snapshot)],
        [f"Both, with a snapshot every {USUAL_EVERY} steps", f"{cost:.1%}"],
        ["From a kill to the first repeated step", duration(resumed)],
    ]
    print_table(["Work", "Takes"], rows)


if __name__ == "__main__":
    main()

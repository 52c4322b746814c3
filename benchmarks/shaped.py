"""Times a split language model with `pipeline` over TLS links of a given rate and delay.

The driver and two workers meet in a network namespace of their own.
"""

import argparse
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import gradwire
from gradwire import rpc
from slow_loopback import slow_loopback
from split import MODEL
from table import duration, print_table

ADDRESS, MICRO_BATCHES, TOKENS, GENERATED = "127.0.0.1:29500", 4, 32, 16
# From the driver through both workers, back to the first for the tied head, and to the driver. A
# step's gradient goes round the workers once more.
TOKEN_TRIPS, STEP_TRIPS = 4, 6


def busiest_link_bytes(since: dict[tuple[str, str], int]) -> int:
    """Of one direction. Updates `since`."""
    now = {
        (it.name, link.peer): link.bytes_sent
        for it in gradwire.status().workers
        for link in it.links
    }
    most = max(count - since.get(link, 0) for link, count in now.items())
    since.update(now)
    return most


def workloads(model: Any) -> dict[str, tuple[Callable[[], object], int, float]]:
    """Each with its number of units, and the one-way trips that no schedule can spare a unit."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batches = torch.randint(1000, (MICRO_BATCHES, 1, TOKENS))

    def learn(tokens: torch.Tensor) -> Any:
        (loss := model(tokens, labels=tokens).loss).backward()
        return loss.item()

    def step() -> None:
        optimizer.zero_grad()
        model.train()
        list(gradwire.pipeline(learn, batches))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def generate(prompt: torch.Tensor) -> Any:
        lengths = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED}
        return model.generate(prompt, attention_mask=prompt >= 0, pad_token_id=0, **lengths)

    def generate_all(count: int) -> None:
        model.eval()
        list(gradwire.pipeline(generate, batches[:count, :, :4]))

    return {
        f"Step of {MICRO_BATCHES} × {TOKENS} tokens": (step, 1, STEP_TRIPS),
        "Token of one prompt": (lambda: generate_all(1), GENERATED, TOKEN_TRIPS),
        "Token of three prompts": (lambda: generate_all(3), 3 * GENERATED, TOKEN_TRIPS / 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name that is in the cache")
    parser.add_argument("--megabits", type=float, default=1000, help="each way (1000)")
    parser.add_argument("--milliseconds", type=float, default=1, help="of a round trip (1)")
    args = parser.parse_args()
    os.environ.update(GRADWIRE_KEY=secrets.token_hex(), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    rate, rows = args.megabits * 1e6 / 8, []
    with slow_loopback(args.milliseconds / 2000, rate):
        from transformers import AutoConfig, AutoModelForCausalLM

        command = [sys.executable, "-m", "gradwire", "worker", "--transport=tcp", ADDRESS]
        processes = [subprocess.Popen([*command, "--join-timeout=120"]) for _ in range(2)]
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(args.model)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call,unused-ignore]
        with gradwire.cluster(ADDRESS, 2, options=rpc.Options(transport="tcp")) as workers:
            sent: dict[tuple[str, str], int] = {}
            gradwire.split(model, workers, checkpoint=args.model)
            for name, (action, units, trips) in workloads(model).items():
                times = []
                for _ in range(5):
                    with gradwire.utilization():
                        busiest_link_bytes(sent)
                    start = time.perf_counter()
                    with gradwire.utilization():
                        action()
                    times.append((time.perf_counter() - start) / units)
                size = busiest_link_bytes(sent) / units
                median = duration(statistics.median(times[2:]))
                limits = (size / rate, trips * args.milliseconds / 2000)
                rows.append([name, median, f"{size / 1e3:,.0f} kB", *map(duration, limits)])
        for process in processes:
            process.wait()
    print(f"{args.megabits:g} Mbit/s, {args.milliseconds:g} ms")
    print_table(
        ["Work", "Takes", "On the busiest link", "Those bytes take", "The trips take"], rows
    )


if __name__ == "__main__":
    main()

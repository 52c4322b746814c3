"""Times a language model that is split over workers against the same model in one process.

Every process has one compute thread. Needs `transformers`, and downloads the model.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

import gradwire
from flags import add_rounds
from gradwire._cli import positive
from memory import memory
from table import duration, print_table
from timing import alternating

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS, PROMPT, GENERATED = 128, 16, 32
STEP, TOKEN = f"Training step on {TOKENS} tokens", "`generate()`, for each token"


def load(name: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def resident_megabytes() -> float:
    return memory("RssAnon") / 1e6


def workloads(model: Any, optimizer: Any = None) -> dict[str, tuple[Callable[[], object], int]]:
    """Each with the number of units in it. Each returns its result, and ends on every worker."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(1000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    last_on_each_owner = {gradwire.owner(each): each for each in model.parameters()}.values()

    def step() -> object:
        optimizer.zero_grad()
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item(), [each.flatten()[0].item() for each in last_on_each_owner]

    def generate() -> object:
        lengths = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED}
        prompt = tokens[:, :PROMPT]
        mask = torch.ones_like(prompt)
        return model.eval().generate(prompt, attention_mask=mask, pad_token_id=0, **lengths)

    return {STEP: (step, 1), TOKEN: (generate, GENERATED)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--workers", type=positive, default=2, help="default: 2")
    add_rounds(parser, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)

    with gradwire.spawn(args.workers, threads=1) as workers:
        model = load(args.model)
        megabytes = {"With the model loaded": resident_megabytes()}
        sides = {"split": workloads(gradwire.split(model, workers))}
        megabytes["After `split`"] = resident_megabytes()
        for count in (1, 2, 3):
            for action, _ in sides["split"].values():
                action()
            megabytes[f"After {count} of each workload"] = resident_megabytes()
        sides["whole"] = workloads(load(args.model))
        for action, _ in sides["whole"].values():
            action()

        times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for order in alternating(sides, args.rounds):
            for name in (STEP, TOKEN):
                for side in order:
                    action, units = sides[side][name]
                    start = time.perf_counter()
                    action()
                    times[name, side].append((time.perf_counter() - start) / units)

    rows = []
    for name in (STEP, TOKEN):
        whole, split = (statistics.median(times[name, side]) for side in ("whole", "split"))
        rows.append([name, duration(whole), duration(split), f"{split / whole:.2f}×"])
    print(f"torch: {torch.__version__}, model: {args.model}, workers: {args.workers}")
    print_table(["Work", "One process", "Split", "Split takes"], rows)
    print_table(
        ["The driver's memory", "MB"], [[when, f"{mb:.0f}"] for when, mb in megabytes.items()]
    )


if __name__ == "__main__":
    main()

"""Fine-tunes a Hugging Face language model over several workers, then generates from it.

Needs `transformers`. python examples/training/finetune.py --workers 3 --text book.txt
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gradwire
from corpus import passages, read_text


def step(model: Any, optimizer: torch.optim.Optimizer, micro_batches: Tensor) -> float:
    """Returns the mean loss. With `map` for `pipeline`, this is a step of plain PyTorch."""

    def learn(tokens: Tensor) -> float:
        loss = model(tokens[None], labels=tokens[None]).loss / len(micro_batches)
        loss.backward()
        return float(loss.item())

    optimizer.zero_grad()
    loss = sum(gradwire.pipeline(learn, micro_batches))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's manual")
    parser.add_argument("--workers", type=positive, default=2)
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="wait for `gradwire worker`s, and start none here"
    )
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--micro-batches", type=positive, default=4, help="in each step")
    parser.add_argument("--length", type=positive, default=64, help="tokens in each micro-batch")
    parser.add_argument(
        "--snapshots",
        type=positive,
        metavar="STEPS",
        help="outlive a lost worker, with one so often",
    )
    parser.add_argument("--prompt", help="default: the text's first words")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for from_pretrained() too")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="go on from what was saved")
    return parser.parse_args(words)


def train(model: Any, tokens: Tensor, args: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    state = (model, optimizer, torch.default_generator)
    if args.resume:
        gradwire.load(args.resume, *state)
    with contextlib.ExitStack() as stack:
        run = None
        if args.snapshots:
            run = stack.enter_context(gradwire.recovery(model, optimizer, every=args.snapshots))
        progress = stack.enter_context(tqdm(range(args.steps), "Training"))
        for _ in progress:
            batch = passages(tokens, args.micro_batches, args.length)
            loss = run(step, model, optimizer, batch) if run else step(model, optimizer, batch)
            progress.set_postfix(loss=f"{loss:.3f}")
    if args.save:
        gradwire.save(args.save, *state)


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    try:
        tokens = torch.tensor(tokenizer.encode(read_text(args.text), verbose=False))
        passages(tokens, 0, args.length)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot learn from {args.text}: {error}") from None
    prompt = torch.tensor([tokenizer.encode(args.prompt)]) if args.prompt else tokens[None, :8]
    build: Any = AutoModelForCausalLM.from_config
    with torch.device("meta"):  # so that this process never holds the weights
        model = build(AutoConfig.from_pretrained(args.model), dtype=torch.float32)

    job = (
        gradwire.cluster(args.listen, args.workers) if args.listen else gradwire.spawn(args.workers)
    )
    with job as workers:
        model = gradwire.split(model, workers, checkpoint=args.model)
        print(gradwire.placement(model))
        train(model, tokens, args)
        if args.save:
            tokenizer.save_pretrained(args.save)

        mask = torch.ones_like(prompt)
        generated = model.eval().generate(prompt, attention_mask=mask, max_new_tokens=40)
        print(tokenizer.decode(generated[0]))


if __name__ == "__main__":
    main()

"""Fine-tunes a Hugging Face language model over several workers, then generates from it.

Needs `transformers`. python examples/training/finetune.py --workers 3 --text book.txt
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwire
from corpus import passages, read_text


def train(model: Any, batches: Iterable[Tensor], lr: float) -> Iterator[float]:
    """Yields the loss of each batch. Nothing here knows that the model is split."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    model.train()
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's manual")
    parser.add_argument("--workers", type=positive, default=2)
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--length", type=positive, default=128, help="tokens in each step")
    parser.add_argument("--prompt", help="default: the text's first words")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for from_pretrained()")
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    try:
        tokens = torch.tensor(tokenizer.encode(read_text(args.text), verbose=False))
        batches = [passages(tokens, 1, args.length) for _ in range(args.steps)]
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot learn from {args.text}: {error}") from None
    prompt = torch.tensor([tokenizer.encode(args.prompt)]) if args.prompt else tokens[None, :8]
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    with gradwire.spawn(args.workers) as workers:
        model = gradwire.split(model, workers)
        print(gradwire.placement(model))

        with tqdm(train(model, batches, lr=5e-5), "Training", total=args.steps) as progress:
            for loss in progress:
                progress.set_postfix(loss=f"{loss:.3f}")
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)

        mask = torch.ones_like(prompt)
        generated = model.eval().generate(prompt, attention_mask=mask, max_new_tokens=40)
        print(tokenizer.decode(generated[0]))


if __name__ == "__main__":
    main()

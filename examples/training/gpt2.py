"""Fine-tunes Hugging Face's GPT-2 as a pipeline of three stages. Needs `transformers`.

torchrun --nproc-per-node 3 examples/training/gpt2.py --steps 10 --save tuned.pt
"""

import argparse
import copy
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

from corpus import passages, read_text
from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer

STAGES = ("stage0", "stage1", "stage2")
MICRO_BATCHES, BATCH, LENGTH = 4, 4, 64
# A checkpoint replays dropout by rewinding the process's generator, which fails when several
# micro-batches draw from it at once.
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def split(model: GPT2LMHeadModel, stages: tuple[str, ...]) -> None:
    """The first stage is this worker. It also keeps the embedding and the head, which are tied."""
    # Older versions of transformers have only the second name.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})  # each block takes this along
    blocks = model.transformer.h
    for index, block in enumerate(blocks):
        if stage := index * len(stages) // len(blocks):
            blocks[index] = RemoteModule(stages[stage], copy.deepcopy, (block,))


def train(model: GPT2LMHeadModel, batches: Iterable[Tensor], lr: float) -> Iterator[float]:
    """Yields the loss of each batch."""
    optimizer = DistributedOptimizer(torch.optim.AdamW, parameter_rrefs(model), lr=lr)

    def learn(tokens: Tensor) -> float:
        with autograd.context():
            loss = model(tokens, labels=tokens, use_cache=False).loss / MICRO_BATCHES
            loss.backward()
        return float(loss.detach())

    model.train()
    # With a micro-batch in flight for each stage, the stages work at the same time.
    with ThreadPoolExecutor(len(STAGES)) as threads:
        for batch in batches:
            optimizer.zero_grad()
            loss = sum(threads.map(learn, batch.tensor_split(MICRO_BATCHES)))
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            yield loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's manual")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the model's state dict")
    args = parser.parse_args()

    rank = int(os.environ["RANK"])
    rpc.init_rpc(STAGES[rank])
    if rank == 0:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokens = torch.tensor(tokenizer.encode(read_text(args.text), verbose=False))
        model = GPT2LMHeadModel.from_pretrained(args.model, **NO_DROPOUT)
        split(model, STAGES)
        batches = (passages(tokens, BATCH, LENGTH) for _ in range(args.steps))
        for step, loss in enumerate(train(model, batches, lr=1e-4)):
            print(f"step {step}: loss {loss:.3f}", flush=True)
        if args.save:
            torch.save(model.state_dict(), args.save)  # an ordinary GPT2LMHeadModel loads this
    rpc.shutdown()


if __name__ == "__main__":
    main()

"""Trains the split model, and shows what it has learnt."""

import io
import math
import os
import secrets
import sys
import textwrap
import time
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from tqdm import tqdm

from gradwire import rpc
from gradwire._cli.demo.model import LanguageModel, SplitLanguageModel, train_step, word_loss
from gradwire._cli.demo.text import Corpus, TextError, detokenize, load_corpus
from gradwire._cli.local_job import launch
from gradwire.optim import DistributedOptimizer
from gradwire.rpc._membership import free_loopback_url

WORKERS = ("trainer", "server")
WIDTH = 128
STEPS, BATCH = 32, 16  # A batch holds BATCH passages of STEPS words.
LEARNING_RATE = 3e-3
MAX_EPOCHS = 6  # Beyond this the model starts to learn the text by heart.


def train(model: SplitLanguageModel, words: Tensor, seconds: float) -> None:
    """Trains on random passages for `seconds`, or for MAX_EPOCHS if that is sooner."""
    optimizer = DistributedOptimizer(torch.optim.Adam, model.parameter_rrefs(), lr=LEARNING_RATE)
    passages = words.unfold(0, STEPS + 1, 1)
    max_steps = math.ceil(MAX_EPOCHS * len(words) / (STEPS * BATCH))
    start = time.monotonic()
    with tqdm(total=1.0, bar_format="Training {l_bar}{bar}| {elapsed}<{remaining}{postfix}") as bar:
        step = 0
        while bar.n < 1:
            batch = passages[torch.randint(len(passages), (BATCH,))].T
            loss = train_step(model, optimizer, words=batch[:-1], targets=batch[1:])
            step += 1
            done = min(1, max(step / max_steps, (time.monotonic() - start) / seconds))
            bar.set_postfix_str(f"step {step}, loss {loss:.2f}", refresh=False)
            bar.update(done - bar.n)


@torch.no_grad()
def perplexity(model: SplitLanguageModel, words: Tensor) -> float:
    """Among how many words the model hesitates, on average, when it predicts the next one."""
    total, state = 0.0, None
    for inputs, targets in zip(words[:-1].split(512), words[1:].split(512), strict=True):
        scores, state = model(inputs[:, None], state)
        total += word_loss(scores, targets).item() * len(targets)
    return math.exp(total / (len(words) - 1))


@torch.no_grad()
def sample(model: SplitLanguageModel, corpus: Corpus, length: int = 80) -> str:
    """Lets the model write."""
    word, state, written = torch.tensor([corpus.train[:1]]), None, []
    for _ in range(length):
        scores, state = model(word, state)
        scores[..., 0] = -math.inf  # Never the unknown word.
        word = torch.multinomial(torch.softmax(scores[0] / 0.8, dim=-1), 1)
        written.append(corpus.vocabulary[int(word)])
    return detokenize(written)


def run_trainer(corpus: Corpus, seconds: float) -> None:
    torch.manual_seed(0)
    model = SplitLanguageModel(LanguageModel(len(corpus.vocabulary), WIDTH), server="server")
    held_out = torch.tensor(corpus.held_out)

    print(f"Held-out perplexity before: {perplexity(model, held_out):,.1f}", flush=True)
    train(model, torch.tensor(corpus.train), seconds)
    print(f"Held-out perplexity after:  {perplexity(model, held_out):,.1f}")
    print(f"\nSample:\n{textwrap.fill(sample(model, corpus), width=80)}")


def demonstrate(text: Path | None, seconds: float, transport: Literal["auto", "tcp"]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The sample may have letters that stdout lacks.
    try:
        corpus = load_corpus(text)
    except TextError as error:
        sys.exit(f"error: {error}")
    print(f"{len(corpus.train):,} words to learn from, vocabulary of {len(corpus.vocabulary):,}")

    # A key for this run alone, so that the demo needs no home folder and leaves no file there.
    os.environ["GRADWIRE_KEY"] = secrets.token_hex(32)
    options = rpc.Options(init_method=free_loopback_url(), transport=transport)

    def worker(rank: int) -> None:
        torch.set_num_threads(1)
        rpc.init_rpc(WORKERS[rank], rank=rank, world_size=2, rpc_backend_options=options)
        if WORKERS[rank] == "trainer":
            run_trainer(corpus, seconds)
        rpc.shutdown()  # The server answers calls until the trainer gets here too.

    launch(worker, world_size=2)

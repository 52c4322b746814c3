"""Trains a split LSTM as one would in production, and goes on from its checkpoint if there is one.

torchrun --nproc-per-node 2 examples/training/rnn.py --checkpoint rnn.pt
"""

import argparse
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from corpus import passages, read_text
from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, named_parameter_rrefs
from gradwire.optim import DistributedOptimizer

WIDTH, BYTES = 64, 256
MICRO_BATCHES, BATCH, LENGTH = 2, 8, 32
STEPS, MAX_NORM = 200, 0.5


class LanguageModel(nn.Module):
    """Predicts the next byte. It does not know where its layers live."""

    def __init__(self, embedding: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.dropout = nn.Dropout(0.1)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.decoder = decoder

    def forward(self, text: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.dropout(self.embedding(text[:, :-1])))
        return nn.functional.cross_entropy(self.decoder(outputs).transpose(1, 2), text[:, 1:])


def tied_decoder(embedding: rpc.RRef[nn.Module]) -> nn.Module:
    decoder = nn.Linear(WIDTH, BYTES)
    decoder.weight = embedding.local_value().get_parameter("weight")
    return decoder


def split_model(server: str) -> LanguageModel:
    embedding = RemoteModule(server, nn.Embedding, (BYTES, WIDTH))
    decoder = RemoteModule(server, tied_decoder, (embedding.get_module_rref(),))
    return LanguageModel(embedding, decoder)


def train(model: LanguageModel, text: Tensor, checkpoint: Path, until: int) -> None:
    parameters = named_parameter_rrefs(model)
    groups = [
        {"params": [p for name, p in parameters if "bias" not in name], "weight_decay": 0.1},
        {"params": [p for name, p in parameters if "bias" in name], "weight_decay": 0.0},
    ]
    optimizer = DistributedOptimizer(torch.optim.AdamW, groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=STEPS)

    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])
        torch.set_rng_state(saved["random"])

    for step in range(schedule.last_epoch, until):
        optimizer.zero_grad()
        for _ in range(MICRO_BATCHES):
            with autograd.context():
                loss = model(passages(text, BATCH, LENGTH))
                (loss / MICRO_BATCHES).backward()
        norm = optimizer.clip_grad_norm_(MAX_NORM)
        optimizer.step()
        schedule.step()
        print(f"step {step}: loss {loss.item():.3f}, gradient norm {norm.item():.3f}")

    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "random": torch.get_rng_state(),
    }
    unfinished = checkpoint.with_name(f"{checkpoint.name}.part")
    torch.save(state, unfinished)
    unfinished.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True, metavar="FILE")
    parser.add_argument("--until", type=int, default=STEPS, help=f"where to stop, at most {STEPS}")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's manual")
    args = parser.parse_args()

    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    rpc.init_rpc(["trainer", "server"][rank])
    if rank == 0:
        text = torch.tensor(list(read_text(args.text).encode()))
        train(split_model("server"), text, args.checkpoint, min(args.until, STEPS))
    rpc.shutdown()


if __name__ == "__main__":
    main()

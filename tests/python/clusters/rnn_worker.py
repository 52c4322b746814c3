"""A rank of the RNN's job under torchrun: `rnn_worker.py FOLDER`.

The first time, the last rank fails once it has joined, while the others stay healthy. Then rank 0
trains, with the embedding on rank 1 and the decoder on rank 2, and leaves a report in the folder.
"""

import copy
import json
import os
import signal
import socket
import sys
from pathlib import Path

import torch

from gradwire import _worker, rpc
from gradwire._demo.model import LanguageModel, SplitLanguageModel, train_step, word_loss
from gradwire.optim import DistributedOptimizer


class WidelySplit(SplitLanguageModel):
    def __init__(self, whole):
        super().__init__(whole, server="w1")
        self.decoder = rpc.remote("w2", copy.deepcopy, args=(whole.decoder,))


def train():
    torch.manual_seed(0)
    whole = LanguageModel(vocabulary_size=50, width=16)
    split = WidelySplit(whole)
    local = torch.optim.Adam(whole.parameters(), lr=0.01)
    distributed = DistributedOptimizer(torch.optim.Adam, split.parameter_rrefs(), lr=0.01)
    expected, losses = [], []
    for starts in torch.randint(50, (50, 8)):
        batch = (starts + torch.arange(13)[:, None]) % 50
        local.zero_grad()
        loss = word_loss(whole(batch[:-1])[0], batch[1:])
        loss.backward()
        local.step()
        expected.append(loss.item())
        losses.append(train_step(split, distributed, batch[:-1], batch[1:]))
    weights = [rref.to_here() for rref in split.parameter_rrefs()]
    torch.testing.assert_close(weights, list(whole.parameters()))
    return {"losses": losses, "expected": expected}


def describe():
    return {
        "hostname": socket.gethostname(),
        "network": os.readlink("/proc/self/ns/net"),
        "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
        "link_to_w0": _worker.worker().link_kind("w0"),
    }


def main(folder):
    failed = folder / "failed"
    is_first_attempt = not failed.exists()
    rpc.init_rpc("w{rank}")
    rank, size = rpc.get_worker_info().id, int(os.environ["WORLD_SIZE"])
    if is_first_attempt and rank == size - 1:
        failed.touch()
        os._exit(1)
    if is_first_attempt:
        signal.pause()  # until torchrun ends it
    if rank == 0:
        report = {**train(), "ranks": [rpc.rpc_sync(each, describe) for each in range(size)]}
        (folder / "report.json").write_text(json.dumps(report))
    rpc.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

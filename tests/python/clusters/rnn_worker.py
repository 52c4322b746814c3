"""A rank of the RNN's job under torchrun: `rnn_worker.py FOLDER`.

The first time, the last rank fails once it has joined, while the others stay healthy. Then rank 0
trains, with the embedding on rank 1 and the decoder on rank 2, and describes the ranks in a file.
"""

import copy
import json
import os
import signal
import socket
import sys
from pathlib import Path

from callees import link_kind
from demo_training import assert_trains_as_one_process
from gradwire import rpc
from gradwire._cli.demo.model import SplitLanguageModel


class WidelySplit(SplitLanguageModel):
    def __init__(self, whole):
        super().__init__(whole, server="w1")
        self.decoder = rpc.remote("w2", copy.deepcopy, args=(whole.decoder,))


def describe():
    return {
        "hostname": socket.gethostname(),
        "network": os.readlink("/proc/self/ns/net"),
        "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
        "link_to_w0": link_kind("w0"),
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
        assert_trains_as_one_process(WidelySplit)
        ranks = [rpc.rpc_sync(each, describe) for each in range(size)]
        (folder / "ranks.json").write_text(json.dumps(ranks))
    rpc.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

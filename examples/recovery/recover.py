"""Trains a model whose parameter server is killed half way, and replaced.

The trainer keeps running. It ends with the same loss as a run in which nothing goes wrong.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import tempfile
from pathlib import Path

import torch

from gradwire import rpc
from trainer import train


def join(name: str, rank: int, url: str) -> None:
    """Without a world size the group is dynamic."""
    torch.set_num_threads(1)
    rpc.init_rpc(name, rank=rank, rpc_backend_options=rpc.Options(init_method=url))


def serve(url: str, dismissal: multiprocessing.connection.Connection) -> None:
    join("server", 1, url)
    dismissal.poll(None)  # Calls are served in the background.
    rpc.shutdown()


class Server:
    """A server process, as a cluster's scheduler would start it."""

    def __init__(self, url: str) -> None:
        spawn = multiprocessing.get_context("spawn")
        dismissal, self._dismiss = spawn.Pipe(duplex=False)
        self._process = spawn.Process(target=serve, args=(url, dismissal), daemon=True)
        self._process.start()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def dismiss(self) -> None:
        self._dismiss.close()
        self._process.join()


def run(folder: Path, steps: int, kills: set[int]) -> None:
    url = f"file://{folder}/store"
    server = Server(url)

    def inject_fault(step: int) -> None:
        nonlocal server
        if step in kills:
            kills.remove(step)
            print(f"Killing the server at step {step}", flush=True)
            server.kill()
            server = Server(url)

    join("trainer", 0, url)
    train(folder / "checkpoint.pt", steps, before_step=inject_fault)
    server.dismiss()
    rpc.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="default: 100")
    parser.add_argument(
        "--kill-at", type=int, nargs="*", default=[50], metavar="STEP", help="default: 50"
    )
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, not {args.steps}")

    os.environ["GRADWIRE_INTERFACE"] = "lo"  # Both workers are on this machine.
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), args.steps, set(args.kill_at))


if __name__ == "__main__":
    main()

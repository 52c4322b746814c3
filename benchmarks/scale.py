"""Shows what one worker needs as its job grows: threads, links, and messages to start and stop.

Every worker trains a model whose second layer is on the next worker. Threads are counted in real
processes, and messages in the simulation, which `make build` builds.
"""

import argparse
import json
import multiprocessing
import multiprocessing.queues
import multiprocessing.synchronize
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from gradwire import _worker, autograd, rpc
from gradwire.rpc._membership import free_loopback_url
from table import print_table

# One worker's figures.
Counts = dict[str, int]

LIMIT = 300
PROCESS_COLUMNS = {
    "start_threads": "Threads at the start",
    "training_threads": "Threads after training",
    "start_links": "Links at the start",
    "training_links": "Links after training",
}
SIMULATION_COLUMNS = {
    "store_requests": "Store requests",
    "store_bytes": "Bytes read from it",
    "start_messages": "Start-up messages",
    "training_links": "Links after training",
    "shutdown_links": "Links at shutdown",
    "shutdown_messages": "Shutdown messages",
}


def train(neighbour: int) -> None:
    first, second = nn.Linear(8, 8), rpc.remote(neighbour, nn.Linear, args=(8, 1))
    for _ in range(5):
        with autograd.context():
            second.rpc_sync().forward(first(torch.ones(8))).square().sum().backward()
            rpc.rpc_sync(neighbour, descend_there, args=(second,))
        descend(first)


def descend_there(layer: rpc.RRef[nn.Linear]) -> None:
    descend(layer.local_value())


def descend(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        assert isinstance(parameter.grad, Tensor)
        parameter.data.sub_(parameter.grad, alpha=0.01)
    layer.zero_grad()


def count(phase: str, size: int) -> Counts:
    links = sum(bool(_worker.worker().link_kind(rank)) for rank in range(size))
    return {f"{phase}_threads": len(os.listdir("/proc/self/task")), f"{phase}_links": links}


def work(
    rank: int,
    size: int,
    url: str,
    together: multiprocessing.synchronize.Barrier,
    results: "multiprocessing.queues.Queue[tuple[int, Counts]]",
) -> None:
    """`together` keeps the phases apart. rpc.barrier would open links of its own."""
    torch.set_num_threads(1)
    options = rpc.Options(init_method=url)
    rpc.init_rpc("w{rank}", rank=rank, world_size=size, rpc_backend_options=options)
    counts = count("start", size)
    together.wait(LIMIT)
    train((rank + 1) % size)
    together.wait(LIMIT)
    counts |= count("training", size)
    together.wait(LIMIT)
    rpc.shutdown()
    results.put((rank, counts))


def run_processes(size: int) -> list[Counts]:
    url = free_loopback_url()
    fork = multiprocessing.get_context("fork")
    together, results = fork.Barrier(size), fork.Queue()
    processes = [
        fork.Process(target=work, args=(rank, size, url, together, results), daemon=True)
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    by_rank = dict(results.get(timeout=LIMIT) for _ in processes)
    for process in processes:
        process.join()
    return [by_rank[rank] for rank in range(size)]


def simulate(program: Path, size: int) -> list[Counts]:
    output = subprocess.run([program, str(size)], stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def report(jobs: list[list[Counts]], columns: dict[str, str]) -> None:
    def cell(job: list[Counts], key: str) -> str:
        others = [each[key] for each in job[1:]]
        return f"{job[0][key]:,} / {statistics.median_low(others):,} / {max(others):,}"

    rows = [[f"{len(job):,}", *(cell(job, key) for key in columns)] for job in jobs]
    print_table(["Workers", *columns.values()], rows, text_columns=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="*", default=[4, 16, 64], metavar="N")
    parser.add_argument("--simulated", type=int, nargs="*", default=[16, 128, 1024], metavar="N")
    args = parser.parse_args()
    if min(args.processes + args.simulated, default=3) < 3:
        parser.error("a job needs at least 3 workers")
    program = Path(os.environ.get("BUILD", "build"), "benchmarks", "bench_simulated_job")
    if args.simulated and not program.exists():
        sys.exit(f"error: {program} is missing; run `make build` first")

    print("Each cell: rank 0 / the median of the other ranks / their maximum.")
    if args.processes:
        print("\nProcesses:")
        report([run_processes(size) for size in args.processes], PROCESS_COLUMNS)
    if args.simulated:
        print("\nSimulation:")
        report([simulate(program, size) for size in args.simulated], SIMULATION_COLUMNS)


if __name__ == "__main__":
    main()

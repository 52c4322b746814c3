"""Shows how the time of a forward and a backward pass grows with the number of remote calls."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flags import add_rounds, add_transport
from gradwire import autograd, rpc
from gradwire._cli import positive
from pair import CALLEE, Setting, run_pair
from table import duration, print_table

Program = Callable[[Tensor, int], Tensor]
Backward = Callable[[int, Tensor], None]


def damp(tensor: Tensor) -> Tensor:
    """Small enough that values and gradients stay finite over thousands of hops."""
    return tensor * 1e-4


def residual_chain(x: Tensor, hops: int) -> Tensor:
    for _ in range(hops):
        x = x + rpc.rpc_sync(CALLEE, damp, args=(x,))
    return x.sum()


def sends_off_a_trunk(trunk: Tensor, hops: int) -> Tensor:
    outputs = []
    for _ in range(hops):
        trunk = trunk * 1.0001
        outputs.append(rpc.rpc_sync(CALLEE, damp, args=(trunk.sin(),)))
    return torch.stack(outputs).sum()


PROGRAMS: dict[str, Program] = {
    "Residual chain": residual_chain,
    "Sends off one trunk": sends_off_a_trunk,
}
BACKWARDS: dict[str, Backward] = {
    "`autograd.backward`": lambda context_id, loss: autograd.backward(context_id, [loss]),
    "`loss.backward()`": lambda context_id, loss: loss.backward(),
}


def time_per_hop(program: Program, backward: Backward, hops: int) -> dict[str, float]:
    leaf = torch.rand(16, requires_grad=True)
    with autograd.context() as context_id:
        start = time.perf_counter()
        loss = program(leaf, hops)
        middle = time.perf_counter()
        backward(context_id, loss)
        end = time.perf_counter()
    return {"forward": (middle - start) / hops, "backward": (end - middle) / hops}


def time_case(
    program: Program, backward: Backward, sizes: list[int], rounds: int
) -> dict[str, list[float]]:
    """For each phase, the median time per hop at each size."""
    time_per_hop(program, backward, sizes[0])  # Warms up.
    runs = [[time_per_hop(program, backward, hops) for hops in sizes] for _ in range(rounds)]
    return {
        phase: [statistics.median(run[i][phase] for run in runs) for i in range(len(sizes))]
        for phase in ("forward", "backward")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hops", type=positive, nargs="+", default=[300, 1000, 3000], metavar="N")
    add_rounds(parser, default=5)
    add_transport(parser)
    args = parser.parse_args()
    sizes = sorted(args.hops)

    rows = []
    for program_name, program in PROGRAMS.items():
        for backward_name, backward in BACKWARDS.items():
            job = partial(time_case, program, backward, sizes, args.rounds)
            for phase, times in run_pair(Setting("gradwire", args.transport), job).items():
                growth = f"{times[-1] / times[0]:.2f}×"
                rows.append([program_name, backward_name, phase, *map(duration, times), growth])

    print("Time per hop. The last column is 1× where the total time grows linearly.")
    columns = [*(f"{hops:,} hops" for hops in sizes), f"{sizes[-1]:,} / {sizes[0]:,}"]
    print_table(["Program", "Pass", "Phase", *columns], rows, text_columns=3)


if __name__ == "__main__":
    main()

"""Times calls with tensors on an accelerator, on gradwire and on torch.distributed.rpc."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from compare import print_comparison
from flags import add_no_encrypt, add_rounds, add_transport
from pair import CALLEE, Setting, backends, run_alone, run_pair
from timing import Action, alternating, measure, summarize
from units import KIB, MIB


def square(tensor: Tensor) -> Tensor:
    return tensor @ tensor


def echo(size: int, device: str) -> Action:
    from gradwire import rpc
    from workloads import identity

    tensor = torch.rand(size // 4, device=device)
    return lambda: rpc.rpc_sync(CALLEE, identity, (tensor,))


def pipeline(device: str) -> Action:
    """Both workers compute while tensors travel."""
    from gradwire import rpc

    matrix = torch.rand(1024, 1024, device=device)

    def run() -> None:
        futures = [rpc.rpc_async(CALLEE, square, (square(matrix),)) for _ in range(8)]
        for future in futures:
            future.wait()

    return run


def forward_and_backward(device: str) -> Action:
    from gradwire import autograd, rpc

    matrix = torch.rand(512, 512, device=device, requires_grad=True)

    def run() -> None:
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync(CALLEE, square, (square(matrix),)).sum()])

    return run


WORKLOADS: dict[str, Callable[[str], Action]] = {
    "Echo 4 KiB": partial(echo, 4 * KIB),
    "Echo 1 MiB": partial(echo, MIB),
    "Echo 64 MiB": partial(echo, 64 * MIB),
    "8 products of 4 MiB, pipelined": pipeline,
    "Forward and backward, 1 MiB": forward_and_backward,
}


def time_workloads(device: str) -> dict[str, list[float]]:
    def to_the_end(action: Action) -> None:
        action()
        if device != "cpu":
            torch.accelerator.current_stream(device).synchronize()

    return {name: measure(partial(to_the_end, make(device))) for name, make in WORKLOADS.items()}


def find_devices() -> list[str]:
    """The caller's and the callee's. Run it in a process of its own, or no fork can use them."""
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count()
    if accelerator is None or count == 0:
        return []
    return [f"{accelerator.type}:{index}" for index in (0, min(1, count - 1))]


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", nargs=2, metavar="DEVICE", help="default: the first two, or one"
    )


def chosen_devices(args: argparse.Namespace) -> list[str]:
    devices: list[str] = args.devices or run_alone(Setting("gradwire"), find_devices)
    if not devices:
        sys.exit("error: this machine has no accelerator")
    return devices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_devices(parser)
    add_rounds(parser, default=3)
    add_transport(parser)
    add_no_encrypt(parser)
    args = parser.parse_args()
    here, there = chosen_devices(args)

    names = (
        backends() if here.startswith(("cpu", "cuda")) else ["gradwire"]
    )  # torch's has no others
    rounds: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for order in alternating(names, args.rounds):
        for backend in order:
            setting = Setting(backend, args.transport, not args.no_encrypt, devices=(here, there))
            for work, times in run_pair(setting, partial(time_workloads, here)).items():
                rounds[work][backend].append(times)
    print(f"torch: {torch.__version__}, {here} to {there}, transport: {args.transport}")
    results = {
        work: {backend: summarize(times) for backend, times in sides.items()}
        for work, sides in rounds.items()
    }
    print_comparison(results, names)


if __name__ == "__main__":
    main()

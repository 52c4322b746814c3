"""Times one program on gradwire and on torch.distributed.rpc, in alternating rounds."""

import argparse
import json
import os
import sys
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from flags import add_no_encrypt, add_rounds, add_transport
from pair import Setting, run_alone, run_pair, torch_has_rpc
from table import duration, print_table
from timing import Summary, alternating, measure, summarize

REFERENCE = "reference"

# By workload, then by backend or REFERENCE.
Results = dict[str, dict[str, Summary]]


def list_workloads() -> dict[str, str | None]:
    """The name of each workload, with that of its reference."""
    from workloads import WORKLOADS

    return {work.name: work.reference.name if work.reference else None for work in WORKLOADS}


def time_workloads(names: list[str], references: bool) -> dict[str, list[float]]:
    from workloads import WORKLOADS

    torch.manual_seed(0)
    times = {}
    for work in WORKLOADS:
        timed = work.reference if references else work
        if timed and work.name in names:
            times[work.name] = [seconds / timed.calls for seconds in measure(timed.prepare())]
    return times


def run_rounds(settings: list[Setting], names: list[str], count: int) -> Results:
    rounds: dict[str, dict[str, list[list[float]]]] = {name: defaultdict(list) for name in names}
    for order in alternating(settings, count):
        times = {
            setting.backend: run_pair(setting, partial(time_workloads, names, references=False))
            for setting in order
        }
        times[REFERENCE] = run_alone(settings[0], partial(time_workloads, names, references=True))
        for side, by_name in times.items():
            for name, runs in by_name.items():
                rounds[name][side].append(runs)
    return {name: {side: summarize(r) for side, r in rounds[name].items()} for name in names}


def print_comparison(results: Results, backends: list[str]) -> None:
    both = len(backends) == 2
    rows = []
    for name, sides in results.items():
        row = [name]
        for backend in backends:
            row += [duration(sides[backend].median), duration(sides[backend].p99)]
        if both:
            row.append(f"{sides['torch'].median / sides['gradwire'].median:.1f}×")
        rows.append(row)
    columns = [title for backend in backends for title in (backend, "p99")]
    print_table(["Work", *columns, *(["Speed-up"] if both else [])], rows)


def print_references(results: Results, backends: list[str], titles: dict[str, str | None]) -> None:
    rows = []
    for name, sides in results.items():
        if title := titles[name]:
            reference = sides[REFERENCE]
            ratios = [f"{sides[backend].median / reference.median:.2f}×" for backend in backends]
            rows.append([title, duration(reference.median), duration(reference.p99), *ratios])
    if rows:
        print_table(["Reference", "Time", "p99", *(f"{name} takes" for name in backends)], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="SUBSTRING", help="rows with this in the name"
    )
    add_rounds(parser, default=5)
    parser.add_argument("--backend", choices=["both", "gradwire", "torch"], default="both")
    add_transport(parser)
    add_no_encrypt(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    args = parser.parse_args()
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    return args


def main() -> None:
    args = parse_arguments()
    backends = ["torch", "gradwire"] if args.backend == "both" else [args.backend]
    if "torch" in backends and not torch_has_rpc():
        print(f"torch {torch.__version__} has no RPC, so its side is skipped.", file=sys.stderr)
        backends.remove("torch")
        if not backends:
            sys.exit(1)
    settings = [Setting(backend, args.transport, not args.no_encrypt) for backend in backends]

    references = run_alone(settings[0], list_workloads)
    names = [name for name in references if args.only.lower() in name.lower()]
    if not names:
        sys.exit("\n  ".join([f"error: no row has {args.only!r} in its name:", *references]))
    results = run_rounds(settings, names, args.rounds)

    conditions = {
        "torch": str(torch.__version__),
        "cores": len(os.sched_getaffinity(0)),
        "transport": args.transport,
        "encrypt": not args.no_encrypt,
        "rounds": args.rounds,
    }
    print(", ".join(f"{key}: {value}" for key, value in conditions.items()))
    print_comparison(results, backends)
    print_references(results, backends, references)
    if args.json:
        report = {**conditions, "unit": "seconds", "results": results}
        args.json.write_text(json.dumps(report, indent=2, default=asdict) + "\n")


if __name__ == "__main__":
    main()

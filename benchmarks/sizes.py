"""Times the echo of a tensor against its size, over each kind of link and over a raw socket."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from flags import add_rounds
from gradwire._extension import native
from pair import Setting, backends, run_alone, run_pair
from raw_socket import raw_echo
from table import duration, print_table
from timing import Summary, alternating, measure, summarize

SIZES = {
    "1 KiB": 1 << 10,
    "16 KiB": 1 << 14,
    "256 KiB": 1 << 18,
    "1 MiB": 1 << 20,
    "4 MiB": 1 << 22,
    "16 MiB": 1 << 24,
    "64 MiB": 1 << 26,
}
TORCH_TCP, TCP, TLS, RAW = "torch, TCP", "gradwire, TCP", "gradwire, TLS", "Raw socket"
LINKS = {
    "torch": Setting("torch"),
    TORCH_TCP: Setting("torch", "tcp"),
    "gradwire": Setting("gradwire"),
    TCP: Setting("gradwire", "tcp", encrypt=False),
    TLS: Setting("gradwire", "tcp"),
}

Times = list[list[float]]  # By size, then by run.
Results = dict[str, list[Summary]]  # By link, then by size.


def time_echoes() -> Times:
    from workloads import echo

    return [measure(echo(size)) for size in SIZES.values()]


def time_raw_echoes() -> Times:
    times = []
    for size in SIZES.values():
        with raw_echo(size) as action:
            times.append(measure(action))
    return times


def run_rounds(count: int) -> Results:
    series: dict[str, Callable[[], Times]] = {
        name: partial(run_pair, setting, time_echoes)
        for name, setting in LINKS.items()
        if setting.backend in backends()
    }
    series[RAW] = partial(run_alone, LINKS[TCP], time_raw_echoes)
    rounds = defaultdict(list)
    for order in alternating(series, count):
        for name in order:
            rounds[name].append(series[name]())
    return {name: [summarize(list(r)) for r in zip(*rounds[name], strict=True)] for name in series}


def print_results(results: Results) -> None:
    ratios = {
        "TLS: speed-up over torch": (TORCH_TCP, TLS, "{:.1f}×"),
        "TCP: speed-up over torch": (TORCH_TCP, TCP, "{:.1f}×"),
        "TCP: share of a raw socket's speed": (RAW, TCP, "{:.0%}"),
    }
    print("Median (p99) of an echo.")
    print_table(
        ["Size", *results],
        [
            [size, *(f"{duration(each.median)} ({duration(each.p99)})" for each in summaries)]
            for size, *summaries in zip(SIZES, *results.values(), strict=True)
        ],
    )
    rows = []
    for title, (above, below, form) in ratios.items():
        if above in results:
            pairs = zip(results[above], results[below], strict=True)
            rows.append([title, *(form.format(a.median / b.median) for a, b in pairs)])
    speed = native.measure_cipher_speed()
    sizes = zip(SIZES.values(), results[TCP], results[TLS], strict=True)
    shares = [tls.median / (tcp.median + 2 * size / speed) for size, tcp, tls in sizes]
    rows.append(["TLS: time over TCP's plus the cipher's", *(f"{it:.2f}×" for it in shares)])
    print(f"\nOpenSSL {native.openssl_version()}, {speed / 1e9:.1f} GB/s")
    print_table(["Ratio", *SIZES], rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7.5, 4.5), layout="constrained")
    for name, summaries in results.items():
        color = {"torch": "tab:orange", "gradwire": "tab:blue"}.get(name.split(",")[0], "gray")
        style = "o:" if name == TLS else "o--" if name in (TORCH_TCP, TCP, RAW) else "o-"
        times = [each.median for each in summaries]
        axes.loglog(list(SIZES.values()), times, style, color=color, label=name, markersize=4)
    axes.set_xticks(list(SIZES.values()), list(SIZES))
    axes.yaxis.set_major_formatter(lambda seconds, _: duration(seconds))
    axes.minorticks_off()
    axes.set(xlabel="Size of the tensor", ylabel="Time of an echo")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds(parser, default=3)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw it, as .svg or .png")
    args = parser.parse_args()
    results = run_rounds(args.rounds)
    print_results(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()

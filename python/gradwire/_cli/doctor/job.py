"""The doctor on every rank of a job. Rank 0 has each pair tested, and prints the report."""

import dataclasses
import itertools
import queue
import socket
import sys
import time
from collections.abc import Iterator, Sequence

from gradwire import rpc
from gradwire._cli.doctor.environment import HostReport, inspect_host
from gradwire._cli.doctor.links import measure
from gradwire._extension import native

Pair = tuple[int, int]

# With more ranks than this, pairs with no common rank are tested at the same time.
_MOST_IN_TURN = 8


@dataclasses.dataclass
class _RankReport:
    report: HostReport
    # The master's address as this rank sees it.
    master: str
    # Takes connections at the worker's address. A link shows only that one end can dial the other.
    probe_address: tuple[str, int]


_reports: queue.SimpleQueue[tuple[int, _RankReport]] = queue.SimpleQueue()


def examine_job(options: rpc.Options) -> bool:
    """Returns whether all is well, as far as this rank knows."""
    rendezvous = native.MeetingPoint(options.init_method, None, None)
    if rendezvous.world_size is None:
        raise RuntimeError("a rank is given, but no world size. Set WORLD_SIZE too")
    report = inspect_host(rendezvous)
    if not report.problems:
        try:
            return _join_and_test(rendezvous, rendezvous.world_size, report, options)
        except (RuntimeError, OSError) as error:
            report.problems.append(str(error))
    sys.stderr.write(
        "\n".join([f"Rank {rendezvous.rank} of {rendezvous.world_size}", *report.lines(), "\n"])
    )
    return False


def _join_and_test(
    rendezvous: native.MeetingPoint, size: int, report: HostReport, options: rpc.Options
) -> bool:
    own = rendezvous.own_address()
    with _listen(own.host) as listener:
        here = _RankReport(report, own.master, (own.host, listener.getsockname()[1]))
        rpc.init_rpc("rank{rank}", rpc_backend_options=options)
        rpc.rpc_sync(0, _receive_report, (rendezvous.rank, here))
        healthy = rendezvous.rank != 0 or _test_all_pairs(size, options)
        rpc.shutdown()
    return healthy


def _listen(host: str) -> socket.socket:
    everywhere = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in host else socket.AF_INET
    address = socket.getaddrinfo(host or None, 0, family, flags=socket.AI_PASSIVE)[0][4]
    return socket.create_server(
        address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=everywhere
    )


def _receive_report(rank: int, details: _RankReport) -> None:
    _reports.put((rank, details))


def _test_all_pairs(size: int, options: rpc.Options) -> bool:
    ranks = _await_ranks(size, options.failure_timeout)
    print(f"A job of {size}, found by {native.launcher() or 'the init method'}")
    for report, group in itertools.groupby(sorted(ranks), lambda rank: ranks[rank].report):
        members = list(group)
        print(f"\n{'Rank' if len(members) == 1 else 'Ranks':<12}{', '.join(map(str, members))}")
        print(*report.lines(), sep="\n")
    print()
    absent = sorted(set(range(size)) - ranks.keys())
    for rank in absent:
        print(f"Rank {rank} FAILED: it joined, but did not reach rank 0. Its own output says why.")

    failures = 0
    for pairs in rounds(sorted(ranks)):
        # The calls that a test makes have timeouts of their own.
        tests = [
            rpc.rpc_async(a, _test_pair, (b, ranks[a], ranks[b], options), timeout=0)
            for a, b in pairs
        ]
        for (a, b), test in zip(pairs, tests, strict=True):
            try:
                outcome = test.wait()
            except RuntimeError as error:
                failures += 1
                outcome = f"FAILED: {error}"
            print(f"{a:>4} -> {b:<4}{outcome}", flush=True)
    count = len(ranks) * (len(ranks) - 1) // 2
    print(f"\n{count - failures} of {size * (size - 1) // 2} pairs work.", flush=True)
    return not failures and not absent


def _await_ranks(size: int, timeout: float) -> dict[int, _RankReport]:
    """Twice the timeout of the others, so that one that cannot connect gets to say so."""
    ranks: dict[int, _RankReport] = {}
    deadline = time.monotonic() + 2 * timeout
    while len(ranks) < size:
        try:
            ranks.update([_reports.get(timeout=max(deadline - time.monotonic(), 0))])
        except queue.Empty:
            break
    return ranks


def rounds(ranks: Sequence[int]) -> Iterator[list[Pair]]:
    """Every pair once, in lists that name no rank twice."""
    count = len(ranks)
    if count <= _MOST_IN_TURN:
        yield from ([pair] for pair in itertools.combinations(ranks, 2))
        return
    for total in range(count):
        partners = ((i, (total - i) % count) for i in range(count))
        yield [(ranks[i], ranks[j]) for i, j in partners if i < j]


def _test_pair(peer: int, here: _RankReport, there: _RankReport, options: rpc.Options) -> str:
    measurement = measure(peer, options)
    if not measurement.kind.startswith("shm"):
        timeout = options.failure_timeout
        _try_connect(here, there, timeout)
        rpc.rpc_sync(peer, _try_connect, (there, here, timeout), timeout=0)
    return str(measurement)


def _try_connect(here: _RankReport, there: _RankReport, timeout: float) -> None:
    host = there.probe_address[0] or here.master
    try:
        socket.create_connection((host, there.probe_address[1]), timeout).close()
    except OSError as error:
        raise RuntimeError(
            f"it works one way only, since rank {rpc.get_worker_info().id} cannot open a "
            f"connection to {host} ({error.strerror or error})"
        ) from None

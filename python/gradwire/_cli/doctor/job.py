"""The doctor on every rank of a job. Rank 0 has each pair tested, and prints the report."""

import dataclasses
import itertools
import queue
import socket
import sys
import time
from collections.abc import Iterator, Sequence

from gradwire import rpc
from gradwire._cli.doctor.environment import Facts, gather
from gradwire._cli.doctor.links import measure
from gradwire._extension import native

Pair = tuple[int, int]

# With more ranks than this, pairs that share none are tested at the same time.
_MOST_IN_TURN = 8


@dataclasses.dataclass
class _Rank:
    facts: Facts
    # The master's address as this rank sees it.
    master: str
    # Takes connections at the worker's address. A link shows only that one end can dial the other.
    door: tuple[str, int]


_arrivals: queue.SimpleQueue[tuple[int, _Rank]] = queue.SimpleQueue()


def examine_job(options: rpc.Options) -> bool:
    """Returns whether all is well, as far as this rank knows."""
    point = native.MeetingPoint(options.init_method, None, None)
    if point.world_size is None:
        raise RuntimeError("a rank is given, but no world size. Set WORLD_SIZE too")
    facts = gather(point)
    if not facts.problems:
        try:
            return _take_part(point, point.world_size, facts, options)
        except (RuntimeError, OSError) as error:
            facts.problems.append(str(error))
    sys.stderr.write("\n".join([f"Rank {point.rank} of {point.world_size}", *facts.lines(), "\n"]))
    return False


def _take_part(point: native.MeetingPoint, size: int, facts: Facts, options: rpc.Options) -> bool:
    own = point.own_address()
    with _listen(own.host) as door:
        here = _Rank(facts, own.master, (own.host, door.getsockname()[1]))
        rpc.init_rpc("rank{rank}", rpc_backend_options=options)
        rpc.rpc_sync(0, _arrive, (point.rank, here))
        healthy = point.rank != 0 or _lead(size, options)
        rpc.shutdown()
    return healthy


def _listen(host: str) -> socket.socket:
    everywhere = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in host else socket.AF_INET
    address = socket.getaddrinfo(host or None, 0, family, flags=socket.AI_PASSIVE)[0][4]
    return socket.create_server(
        address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=everywhere
    )


def _arrive(rank: int, details: _Rank) -> None:
    _arrivals.put((rank, details))


def _lead(size: int, options: rpc.Options) -> bool:
    ranks = _await_ranks(size, options.failure_timeout)
    print(f"A job of {size}, found by {native.launcher() or 'the init method'}")
    for facts, group in itertools.groupby(sorted(ranks), lambda rank: ranks[rank].facts):
        members = list(group)
        print(f"\n{'Rank' if len(members) == 1 else 'Ranks':<12}{', '.join(map(str, members))}")
        print(*facts.lines(), sep="\n")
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


def _await_ranks(size: int, patience: float) -> dict[int, _Rank]:
    """Twice the patience of the others, so that one that cannot connect gets to say so."""
    ranks: dict[int, _Rank] = {}
    deadline = time.monotonic() + 2 * patience
    while len(ranks) < size:
        try:
            ranks.update([_arrivals.get(timeout=max(deadline - time.monotonic(), 0))])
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


def _test_pair(peer: int, here: _Rank, there: _Rank, options: rpc.Options) -> str:
    measurement = measure(peer, options)
    if not measurement.kind.startswith("shm"):
        patience = options.failure_timeout
        _knock(here, there, patience)
        rpc.rpc_sync(peer, _knock, (there, here, patience), timeout=0)
    return str(measurement)


def _knock(here: _Rank, there: _Rank, patience: float) -> None:
    host = there.door[0] or here.master
    try:
        socket.create_connection((host, there.door[1]), patience).close()
    except OSError as error:
        raise RuntimeError(
            f"it works one way only, since rank {rpc.get_worker_info().id} cannot open a "
            f"connection to {host} ({error.strerror or error})"
        ) from None

"""Random programs give what they give in one process.

GRADWIRE_SEEDS=START:STOP chooses the seeds. A failure names its seed.
"""

import contextlib
import math
import os
import random
import signal

import pytest
import torch
from random_passes import Trial, describe

from background import in_background
from gradwire import rpc
from jobs import LIMIT, run_job

SEEDS = range(*map(int, os.environ.get("GRADWIRE_SEEDS", "0:400").split(":")))
JOBS = [(2, "auto"), (3, "auto"), (3, "tcp"), (4, "auto"), (5, "auto")]


def stalling(seed, pids):
    """Freezes one peer after another, so that its messages come late and in another order."""
    choices = random.Random(seed)

    def stall(done):
        while not done.is_set():
            pid = choices.choice(pids)
            os.kill(pid, signal.SIGSTOP)
            done.wait(choices.uniform(0, 0.003))
            os.kill(pid, signal.SIGCONT)
            done.wait(choices.uniform(0, 0.001))

    return in_background(stall)


@contextlib.contextmanager
def deterministic(on):
    torch._C._set_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def differences(actual, expected):
    def same(a, b):
        pairs = zip(a, b, strict=True)
        return all(math.isclose(x, y, rel_tol=1e-9, abs_tol=1e-11) for x, y in pairs)

    return {
        key: {"actual": actual.get(key), "expected": expected.get(key)}
        for key in actual.keys() | expected.keys()
        if key not in actual or key not in expected or not same(actual[key], expected[key])
    }


def check(seed, workers, pids):
    choices = random.Random(seed)
    model = None
    for kind in ("plain", "context"):
        local = describe(seed, workers, kind)
        if model is None or model.used_inputs or model.run.checkpoints != local.checkpoints:
            model = Trial(seed, local, kind)
            model.observe()
        distributed = local._replace(distributed=True, delayed=choices.random() < 0.25)
        with (
            stalling(seed, pids) if choices.random() < 0.25 else contextlib.nullcontext(),
            deterministic(choices.random() < 0.2),
        ):
            seen = Trial(seed, distributed, kind).observe()
        wrong = differences(seen, model.seen)
        assert not wrong, f"{kind} backward: {wrong}"


@pytest.mark.parametrize(("workers", "transport"), JOBS)
def test_a_random_program_equals_one_process(workers, transport):
    seeds = [seed for seed in SEEDS if JOBS[seed % len(JOBS)] == (workers, transport)]

    def driver():
        pids = [rpc.rpc_sync(peer, os.getpid) for peer in range(1, workers)]
        for seed in seeds:
            try:
                check(seed, workers, pids)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error

    run_job(driver, workers, limit=LIMIT + len(seeds), transport=transport)

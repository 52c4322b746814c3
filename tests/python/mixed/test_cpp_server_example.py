"""The example of a C++ parameter server: Python trainers train it as one process would."""

import re
import shutil

import pytest
import torch
from mixed_jobs import running

from folders import BUILD, EXAMPLES
from fresh_python import python
from gradwire import rpc
from jobs import free_port, run_processes
from trainers import STEPS, TRAINERS, batch, train

SCRIPT = EXAMPLES / "cpp_server" / "trainers.py"
SERVER = BUILD / "examples" / "cpp_server"


def weights():
    return [rref.to_here() for rref in rpc.rpc_sync("server", "parameters")]


def train_in_one_process(parameters):
    """Returns the losses on the first trainer's part."""
    table, weight, bias = parameters
    optimizer = torch.optim.AdamW(parameters, lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for step in range(STEPS):
        words, labels = batch(step)
        scores = torch.nn.functional.linear(table[words].mean(1).tanh(), weight, bias)
        each = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
        each.mean().backward()
        losses.append(each.chunk(len(TRAINERS))[0].mean().item())
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return losses


def test_it_gives_the_losses_and_weights_of_one_process():
    port = free_port()
    options = rpc.Options(init_method=f"tcp://127.0.0.1:{port}")

    def body(rank):
        rpc.init_rpc(TRAINERS[rank], None, rank, 3, options)
        local = weights()
        losses = train(rank)
        if rank == 0:
            assert losses == pytest.approx(train_in_one_process(local), abs=1e-4)
            assert losses[-1] < losses[0] / 4
            torch.testing.assert_close(weights(), local, rtol=1e-3, atol=1e-4)
        rpc.shutdown()

    with running([SERVER], MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=2, WORLD_SIZE=3):
        run_processes(2, body)


def test_it_runs_as_its_first_lines_say():
    output, errors = python(SCRIPT, SERVER)
    assert errors == ""
    changes = re.findall(r"the loss went from ([\d.]+) to ([\d.]+)", output)
    assert [float(after) < float(before) for before, after in changes] == [True, True]


def test_it_does_not_wait_for_a_server_that_has_failed():
    python(SCRIPT, shutil.which("false"), status=1)

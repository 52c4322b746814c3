"""The demo's split RNN: it trains as the same model does in one process."""

import re
import subprocess
import sys

import pytest
import torch

from gradwire import _worker
from gradwire._demo.model import LanguageModel, SplitLanguageModel, train_step, word_loss
from gradwire.optim import DistributedOptimizer
from jobs import LIMIT, job

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def run_demo(*arguments):
    command = [sys.executable, "-m", "gradwire", "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT, check=False)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@job()
def test_fifty_steps_give_the_losses_and_weights_of_one_process(transport):
    torch.manual_seed(0)
    whole = LanguageModel(vocabulary_size=50, width=16)
    split = SplitLanguageModel(whole, server="w1")
    local = torch.optim.Adam(whole.parameters(), lr=0.01)
    distributed = DistributedOptimizer(torch.optim.Adam, split.parameter_rrefs(), lr=0.01)
    expected, losses = [], []
    for starts in torch.randint(50, (50, 8)):
        batch = (starts + torch.arange(13)[:, None]) % 50
        local.zero_grad()
        loss = word_loss(whole(batch[:-1])[0], batch[1:])
        loss.backward()
        local.step()
        expected.append(loss.item())
        losses.append(train_step(split, distributed, batch[:-1], batch[1:]))

    assert (_worker.worker().link_kind("w1") == "shm") == (transport == "auto")
    assert losses == pytest.approx(expected, rel=1e-5)
    assert losses[-1] < losses[0] / 2
    weights = [rref.to_here() for rref in split.parameter_rrefs()]
    torch.testing.assert_close(weights, list(whole.parameters()))


def test_a_short_run_lowers_the_perplexity_and_prints_no_warning():
    done = run_demo("--seconds", "1")
    assert done.returncode == 0, done.stderr
    before, after = re.findall(r"perplexity \w+: +([\d.]+)", done.stdout.replace(",", ""))
    assert float(after) < float(before)
    assert done.stdout.partition("Sample:")[2].split()
    assert [line for line in done.stderr.splitlines() if line and "Training" not in line] == []


@pytest.mark.parametrize(("exists", "cause"), [(False, "does not exist"), (True, "empty")])
def test_a_missing_or_empty_text_is_a_clear_error(tmp_path, exists, cause):
    path = tmp_path / "book.txt"
    if exists:
        path.touch()
    done = run_demo("--text", path)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert str(path) in done.stderr
    assert cause in done.stderr.replace(str(path), "").lower()

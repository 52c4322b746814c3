"""The example that loses its parameter server."""

import pytest
import torch
from torch import nn

from folders import EXAMPLES
from fresh_python import python

EXAMPLE = EXAMPLES / "recovery" / "recover.py"


def loss_in_one_process(steps):
    torch.manual_seed(1)
    first = nn.Linear(4, 32)
    torch.manual_seed(0)
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(step))
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def test_training_resumes_and_ends_as_if_nothing_had_happened(cluster):
    expected = cluster.process().begin(loss_in_one_process, 60)
    lines = python(EXAMPLE, "--steps", "60", "--kill-at", "30")[0].splitlines()
    assert lines[1] == "Killing the server at step 30"
    assert lines[2].startswith("Lost worker 'server'")
    assert lines[3] == "Resuming from the checkpoint of step 20"
    assert lines[-1].startswith("Step 60: loss ")
    assert float(lines[-1].split()[-1]) == pytest.approx(expected.finish(), abs=1e-5)

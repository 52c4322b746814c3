"""Trains the demo's model in one process and split over workers, side by side."""

import pytest
import torch

from gradwire._cli.demo.model import LanguageModel, train_step, word_loss
from gradwire.optim import DistributedOptimizer


def assert_trains_as_one_process(split_up):
    """`split_up(whole)` gives a SplitLanguageModel."""
    torch.manual_seed(0)
    whole = LanguageModel(vocabulary_size=50, width=16)
    split = split_up(whole)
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
    assert losses == pytest.approx(expected, rel=1e-5), (losses, expected)
    assert losses[-1] < losses[0] / 2, losses
    weights = [rref.to_here() for rref in split.parameter_rrefs()]
    torch.testing.assert_close(weights, list(whole.parameters()))

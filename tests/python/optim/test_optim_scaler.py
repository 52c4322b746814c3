"""Loss scaling, against torch's in one process."""

import math

import pytest
import torch
from torch import nn

from gradwire import autograd
from gradwire.nn import parameter_rrefs
from gradwire.optim import DistributedOptimizer, GradScaler
from jobs import job
from placements import exactly, spread, whole_model

pytestmark = pytest.mark.usefixtures("optimizers_imported")


@pytest.mark.parametrize("per_context", [False, True])
@job(workers=3)
def test_scaled_training_has_the_bits_of_one_process_and_skips_the_same_steps(per_context):
    whole = whole_model()
    split = spread(whole)
    plain = torch.optim.Adam(whole.parameters(), lr=0.1)
    optimizer = DistributedOptimizer(torch.optim.Adam, parameter_rrefs(split), lr=0.1)
    stock, scaler = (
        k("cpu", 1000.0, growth_interval=2) for k in (torch.amp.GradScaler, GradScaler)
    )
    for step in range(7):
        batch, clips = torch.randn(4, 3), step % 2
        if step in (2, 3):
            batch[0, 0] = math.inf  # tanh saturates, so only the first layer's gradient overflows
        plain.zero_grad()
        stock.scale(whole(batch).square().sum()).backward()
        if clips:
            stock.unscale_(plain)
            nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        stock.step(plain)
        stock.update()

        optimizer.zero_grad()
        with autograd.context() as context:
            where = context if per_context else None
            loss = scaler.scale(split(batch).square().sum())
            autograd.backward(context, [loss]) if per_context else loss.backward()
            if clips:
                scaler.unscale_(optimizer, where)
                optimizer.clip_grad_norm_(0.1, where)
            scaler.step(optimizer, where)
        scaler.update()
        assert scaler.get_scale() == stock.get_scale()
        exactly(split.state_dict(), whole.state_dict())
    assert optimizer.state_dict()["state"][7]["step"] == 5

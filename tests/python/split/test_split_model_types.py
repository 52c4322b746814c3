"""Hugging Face's model types train split as they do in one process, bit for bit.

A sample runs by default, and `make test-models` runs all that are installed.
"""

import os

import pytest
import torch
from split_models import assert_same
from tiny_transformers import TASKS, batch_for, tiny_model

from jobs import run_job

pytestmark = pytest.mark.usefixtures("optimizers_imported")

EVERY_TYPE = os.getenv("GRADWIRE_TEST_MODELS") == "all"
SAMPLE = {
    "causal": ["gpt2", "mamba", "mixtral"],
    "masked": ["bert"],
    "seq2seq": ["t5"],
    "image": ["vit"],
}


def two_steps(task, model):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(model(**batch_for(task, model)).loss)
        losses[-1].backward()
        optimizer.step()
    return losses


@pytest.mark.parametrize(
    ("task", "kind"),
    [(task, kind) for task in TASKS for kind in (TASKS[task][0] if EVERY_TYPE else SAMPLE[task])],
)
def test_two_steps_of_adamw(task, kind):
    try:
        assert all(each.isfinite() for each in two_steps(task, tiny_model(task, kind)))
    except Exception as error:
        if not EVERY_TYPE:
            raise
        pytest.skip(f"does not train in one process: {type(error).__name__}")
    run_job(lambda: assert_same(lambda: tiny_model(task, kind), lambda m: two_steps(task, m)), 3)

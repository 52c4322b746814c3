"""Stock optimizers and their companions run unchanged on a split model."""

import functools

import pytest
import torch
from split_models import OWNERS, assert_same, backward_once, blocks, local, train
from torch import optim

import gradwire
from jobs import job

pytestmark = pytest.mark.usefixtures("optimizers_imported")

OPTIMIZERS = [
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    functools.partial(optim.AdamW, amsgrad=True),
    *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
]


@pytest.mark.parametrize("foreach", [False, True])
@job(workers=3)
def test_every_optimizer(foreach):
    for make in OPTIMIZERS:
        assert_same(blocks, lambda m, make=make: train(m, make(m.parameters(), foreach=foreach)))


@pytest.mark.parametrize("workers", [OWNERS, {"0": "w2", "2": "w1"}])
@job(workers=3)
def test_fused_optimizers(workers):
    for make in (*OPTIMIZERS[:2], optim.Adam, optim.Adagrad):
        assert_same(
            blocks, lambda m, make=make: train(m, make(m.parameters(), fused=True)), workers
        )


@job(workers=3)
def test_lbfgs():
    def scenario(model):
        x = torch.randn(5, 8)
        optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)]

    assert_same(blocks, scenario)


@pytest.mark.parametrize("foreach", [None, True])
@job(workers=3)
def test_clipping_and_a_schedule(foreach):
    def scenario(model):
        optimizer = optim.AdamW(model.parameters())
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        norms = []
        for _ in range(3):
            backward_once(model)
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach))
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
            optimizer.step()
            schedule.step()
        return norms

    model = assert_same(blocks, scenario)
    assert all(gradwire.owner(each.grad) == gradwire.owner(each) for each in model.parameters())


@pytest.mark.parametrize("fused", [False, True])
@job(workers=3)
def test_autocast_and_a_scaler_that_skips_steps(fused):
    def scenario(model):
        optimizer = optim.Adam(model.parameters(), fused=fused)
        scaler, scales = torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=0.1), []
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(5, 8)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales[1] < scales[0] and scales[-1] == scales[-2]
        return scales

    assert_same(blocks, scenario)


@job(workers=3)
def test_the_state_lies_with_the_parameters():
    model = gradwire.split(blocks(), OWNERS)
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer)
    for parameter, state in optimizer.state.items():
        assert gradwire.owner(state["exp_avg"]) == gradwire.owner(parameter)


@job(workers=3)
def test_an_optimizer_from_before_the_split_goes_on():
    outcomes = []
    for workers in ({}, OWNERS):
        torch.manual_seed(0)
        model = blocks()
        optimizer = optim.Adam(model.parameters())
        train(model, optimizer)
        gradwire.split(model, workers)
        optimizer.step()
        outcomes.append([train(model, optimizer), local(model.state_dict())])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)

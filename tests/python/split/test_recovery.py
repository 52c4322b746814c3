"""`recovery` against a run that nothing disturbs."""

import contextlib
import functools
import itertools
import os
import random
import signal
from types import SimpleNamespace

import pytest
import torch
from split_models import blocks, local
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradwire
from gradwire import _worker, rpc
from gradwire._split import resources
from jobs import eventually, joiner, run_processes
from placements import exactly

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def run_with_victims(count, victims, driver):
    """`driver` gets the workers' names, and a function that kills the next victim."""
    join = joiner(count + 1)

    def body(rank):
        join(rank)
        if rank == 0:
            pids = iter([rpc.rpc_sync(each, os.getpid) for each in victims])
            names = [f"w{each + 1}" for each in range(count)]
            driver(names, lambda: os.kill(next(pids), signal.SIGKILL))
        rpc.shutdown()

    run_processes(count + 1, body, killed=victims)


def train(workers, before_step=lambda number: None, outside=False, in_items=contextlib.nullcontext):
    torch.manual_seed(0)
    random.seed(0)
    model = gradwire.split(nn.Sequential(*blocks(dropout=0.3), nn.BatchNorm1d(8)), workers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def learn(part):
        with in_items():
            loss = (model(part) - part).square().mean()
            loss.backward()
            return loss.item()

    def step(batch, updates):
        losses = list(gradwire.pipeline(learn, batch.mul_(random.random()).chunk(3)))
        if updates:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            if not outside:
                schedule.step()
        return losses

    losses = []
    with gradwire.recovery(model, optimizer, schedule, every=3) as run:
        for number in range(8):
            before_step(number)
            losses.append(run(step, torch.randn(9, 8), updates=number % 2 == 1))
            if outside and number == 1:
                schedule.step()
    return losses, local(model.state_dict()), schedule.get_last_lr(), torch.rand(1)


class AtOperators(TorchDispatchMode):
    """Calls `action` before the operators with these numbers."""

    def __init__(self, numbers, action, counter):
        super().__init__()
        self.numbers, self.action, self.counter = numbers, action, counter

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if next(self.counter) in self.numbers:
            self.action()
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADWIRE_TEST_KILLS", 8))))
def test_kills_at_random_operators_change_no_bit(seed):
    """They fall into passes, steps and snapshots. The second comes in the first's recovery."""
    chance = random.Random(seed)
    victims = chance.choice([[1], [2], [4], [1, 3], [4, 2]])

    def driver(workers, kill):
        moments, marks, counter = set(), [], itertools.count()
        counting = functools.partial(AtOperators, moments, kill, counter)
        with counting():
            expected = train(workers, lambda _: marks.append(next(counter)), in_items=counting)
        total = next(counter)
        first = total + chance.randrange(marks[0] + 10, total - 300)
        moments.update([first, first + chance.randrange(1, 150)][: len(victims)])
        with counting():
            actual = train(workers, in_items=counting)
        exactly(actual, expected)

    run_with_victims(4, victims, driver)


def test_workers_may_be_lost_one_after_another_down_to_one():
    def driver(workers, kill):
        expected = train(workers)
        exactly(train(workers, lambda number: number in (2, 5) and kill()), expected)

    run_with_victims(3, [1, 2], driver)


def test_a_change_between_steps_is_not_lost():
    def driver(workers, kill):
        expected = train(workers, outside=True)
        exactly(train(workers, lambda it: it == 3 and kill(), outside=True), expected)

    run_with_victims(3, [2], driver)


@pytest.mark.parametrize("change", ["", "model[1].negative_slope = 0.9", "bias.data.clamp_(max=0)"])
def test_a_replay_has_the_inputs_and_the_settings_of_the_first_time(change):
    def train_with_scaler(workers, kills):
        torch.manual_seed(0)
        model = gradwire.split(nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(), *blocks()), workers)
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
        noise, losses = torch.Generator().manual_seed(1), []

        def step(state, generator):
            state.optimizer.zero_grad()
            loss = state.model(batch + torch.rand(8, generator=generator)).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if number == 4 and kills:
                kills.pop()()
                eventually(lambda: not _worker.current.is_alive("w2"))
                [each.sum().item() for each in model.parameters()]
            scaler.step(optimizer)
            scaler.update()
            return {"loss": loss}

        with gradwire.recovery(model, optimizer, scaler) as run:
            for number in range(6):
                batch = torch.randn(4, 8)
                losses.append(run(step, SimpleNamespace(model=model, optimizer=optimizer), noise))
                if number == 1:
                    exec(change, {"model": model, "bias": model[0].bias})
        return [each["loss"].item() for each in losses], local(model.state_dict())

    def driver(workers, kill):
        expected = train_with_scaler(workers, [])
        exactly(train_with_scaler(workers, [kill]), expected)

    run_with_victims(3, [2], driver)


def test_it_says_when_the_snapshot_is_lost_too():
    def driver(workers, kill):
        with pytest.raises(gradwire.WorkerLost, match="snapshot is lost too.*'w1' and 'w2'"):
            train(workers, lambda number: number == 1 and (kill(), kill()))

    run_with_victims(3, [1, 2], driver)


def test_it_says_when_the_survivors_have_no_room():
    def driver(workers, kill):
        def starve(number):
            if number == 2:
                resources.free_bytes_of = lambda names: dict.fromkeys(names, 0)
                kill()

        with pytest.raises(gradwire.WorkerLost, match="surviving workers w2, w3 have room for"):
            train(workers, starve)

    run_with_victims(3, [1], driver)


def test_other_errors_pass_and_bad_arguments_are_refused():
    def driver(workers, _):
        with pytest.raises(ValueError, match="needs a split model"), gradwire.recovery(blocks()):
            pass
        model = gradwire.split(blocks(), workers)
        with pytest.raises(TypeError, match="not a list"):
            gradwire.recovery(model, [])
        with gradwire.recovery(model) as run:
            with pytest.raises(RuntimeError, match="normalized_shape"):
                run(model, torch.ones(3))
            with pytest.raises(TypeError, match="must copy a step's arguments"):
                run(list, (each for each in ()))
            assert run(model, torch.ones(8)).shape == (8,)
        with pytest.raises(RuntimeError, match="inside the block"):
            run(model, torch.ones(8))

    run_with_victims(2, [], driver)

"""A model that is split over accelerators and CPUs, for a driver that has none."""

import functools
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import devices
import gradwire
from devices import FIRST, SECOND
from gradwire import rpc
from gradwire._split import resources
from jobs import joiner, run_processes

pytestmark = pytest.mark.usefixtures("optimizers_imported")

LAYOUTS = {"one": [FIRST, FIRST], "two": [FIRST, SECOND], "mixed": [FIRST, "cpu"]}
# Another kind of processor rounds in other ways.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def run_on(layout, driver, killed=()):
    join = joiner(len(layout) + 1)

    def body(rank):
        if rank > 0 and layout[rank - 1] != "cpu":
            devices.start()
            resources.choose_device(layout[rank - 1])
        join(rank)
        if rank == 0:
            driver([f"w{each + 1}" for each in range(len(layout))])
        rpc.shutdown()

    run_processes(len(layout) + 1, body, killed=killed)


class Layer(nn.Module):
    """Has attention with shared keys, which a driver without a GPU gives a CPU's kernel."""

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.project, self.drop = nn.LayerNorm(8), nn.Linear(8, 16), nn.Dropout(dropout)

    def forward(self, x):
        heads = self.project(self.norm(x)).unflatten(-1, (4, 4)).transpose(1, 2)
        mask = torch.arange(x.size(1), device=x.device)[:, None] > torch.arange(x.size(1))
        attend = functools.partial(
            nn.functional.scaled_dot_product_attention, *heads.split([2, 1, 1], 1), enable_gqa=True
        )
        mixed = attend(is_causal=True) + attend(attn_mask=mask, scale=0.3)
        return x + self.drop(mixed.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(11, 8)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(2))
        self.memory = nn.LSTM(8, 8, batch_first=True)

    def forward(self, tokens, run=lambda layer, x: layer(x)):
        x = self.words(tokens)
        for layer in self.layers:
            x = run(layer, x)
        logits = self.memory(x.float())[0] @ self.words.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def make(workers=None, **options):
    torch.manual_seed(0)
    model = Model(**options)
    if workers:
        gradwire.split(model, {"": workers[0], "layers.1": workers[-1]})
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, fused=True)


def values(model):
    return [torch.empty(each.shape).copy_(each.detach()) for each in model.parameters()]


def step(model, optimizer, each=map, **options):
    def learn(tokens):
        (loss := model(tokens, **options)).backward()
        return loss.item()

    optimizer.zero_grad()
    losses = list(each(learn, [torch.randint(11, (2, length)) for length in (3, 5, 4)]))
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return losses


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_saving_and_loading_match_one_process(layout, tmp_path):
    def driver(workers):
        whole = make()
        expected = [step(*whole) for _ in range(3)], values(whole[0])
        first = make(workers)
        losses = [step(*first), step(*first, gradwire.pipeline)]
        gradwire.save(tmp_path, *first, torch.default_generator)
        gradwire.load(tmp_path, *(second := make(workers[::-1])), torch.default_generator)
        assert_close(([*losses, step(*second)], values(second[0])), expected)

    run_on(LAYOUTS[layout], driver)


def test_autocast_and_a_scaler_work():
    def train(workers):
        model, optimizer = make(workers)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                hidden = model.layers[1](model.layers[0](model.words(torch.tensor([[1, 2, 3]]))))
            scaler.scale(hidden.square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), values(model)

    def driver(workers):
        torch.testing.assert_close(train(workers), train(None), rtol=0, atol=5e-3)

    run_on(LAYOUTS["two"], driver)


def test_norms_take_what_autocast_and_channels_last_give_them():
    def gradients(workers):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.Linear(4, 4), nn.LayerNorm(4))
        model[0].register_forward_hook(lambda *given: given[-1].permute(0, 3, 1, 2))
        if workers:
            gradwire.split(model, workers)
        with torch.autocast("cpu", torch.float16):
            output = model(torch.randn(2, 4, 4, 4))
        output.float().sin().sum().backward()
        return [torch.empty(each.shape).copy_(each.grad) for each in model.parameters()]

    def driver(workers):
        torch.testing.assert_close(gradients(workers), gradients(None), rtol=0.02, atol=0.1)

    run_on(LAYOUTS["two"], driver)


@pytest.mark.parametrize("run", [map, gradwire.pipeline])
def test_seeded_dropout_repeats_and_checkpoints_replay_it(run):
    def train(workers, **options):
        model, optimizer = make(workers, dropout=0.5)
        return [step(model, optimizer, run, **options) for _ in range(2)], values(model)

    def driver(workers):
        expected = train(workers)
        assert expected[0][0] != step(*make(workers))
        assert_close(
            train(workers, run=functools.partial(checkpoint, use_reentrant=False)), expected
        )

    run_on(LAYOUTS["two"], driver)


def test_recovery_moves_the_model_to_the_other_devices():
    def train(workers, victim):
        model, optimizer = make(workers, dropout=0.5)
        with gradwire.recovery(model, optimizer, every=2) as run:
            for number in range(4):
                if victim and number == 3:
                    os.kill(victim, signal.SIGKILL)
                run(step, model, optimizer, gradwire.pipeline)
        return values(model)

    def driver(workers):
        expected = train(workers, None)
        assert_close(train(workers, rpc.rpc_sync("w1", os.getpid)), expected)

    run_on(LAYOUTS["two"], driver, killed=[1])


@devices.simulated_only
def test_nobody_waits_for_a_device_until_a_value_is_wanted():
    def driver(workers):
        model, optimizer = make(workers, dropout=0.5)

        def learn():
            hidden = model.layers[1](model.layers[0](model.words(torch.tensor([[1, 2, 3]]))))
            (loss := hidden.sum()).backward()
            optimizer.step()
            return loss

        for _ in range(2):  # the first use of each shape waits for its owner
            learn().item()
        rpc.rpc_sync("w1", devices.hold, (FIRST,))
        losses = [learn() for _ in range(2)]
        rpc.rpc_sync("w1", devices.release)
        assert all(each.isfinite() for each in losses)

    run_on(LAYOUTS["two"], driver)


@devices.simulated_only
def test_a_split_follows_the_devices_free_memory():
    def driver(workers):
        model = gradwire.split(nn.Sequential(*(nn.Linear(4, 4) for _ in range(10))), workers)
        assert [gradwire.owner(each.weight) for each in model] == ["w1"] * 2 + ["w2"] * 8

    run_on(LAYOUTS["two"], driver)


def test_each_worker_takes_a_device_of_its_own():
    def choose(_):
        devices.start()
        chosen = []
        for rank in range(devices.COUNT + 1):
            resources.choose_device(local_rank=rank)
            chosen.append(resources.local_resources().device)
        assert chosen == [f"{devices.TYPE}:{each}" for each in (*range(devices.COUNT), 0)]
        with pytest.raises(ValueError, match="this machine has no device"):
            resources.choose_device(devices.ABSENT)

    run_processes(1, choose)

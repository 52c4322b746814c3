"""`pipeline` against the plain loop."""

import functools
import itertools
import json
import logging
import os
import signal
import threading

import pytest
import torch
from split_models import OWNERS, Block, blocks, gradients, local
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire import _worker, rpc
from gradwire._split import pipelining
from jobs import job, joiner, run_processes
from placements import exactly

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def batches(count=7):
    return [torch.randn(2 + each % 4, 8) for each in range(count)]


def learn(model, batch):
    loss = model(batch).square().mean()
    loss.backward()
    return loss.item()


def assert_as_loop(make, function=learn, items=batches, workers=OWNERS, **options):
    outcomes = []
    for is_split in (False, True):
        torch.manual_seed(0)
        model = gradwire.split(make(), workers) if is_split else make()
        run = functools.partial(gradwire.pipeline, **options) if is_split else map
        optimizer = torch.optim.AdamW(model.parameters())
        results = []
        for _ in range(2):
            optimizer.zero_grad()
            results += local(list(run(functools.partial(function, model), items())))
            optimizer.step()
        outcomes.append([results, local(model.state_dict()), gradients(model), torch.rand(1)])
    exactly(outcomes[1], outcomes[0])


class Tangled(nn.Module):
    """Has a skip connection, tied weights, and experts that the data choose."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = blocks()
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        start = self.first(x)
        hidden = self.blocks(start)
        hidden = self.experts[int(hidden.sum().abs().item() * 10) % 3](hidden)
        return nn.functional.linear(hidden + start, self.first.weight)


class Remembering(Block):
    """Keeps a loss and a count in attributes, and a moving average in a buffer that it replaces."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        self.calls += 1
        self.average = 0.5 * self.average + x.detach().mean(0)
        self.aux = x.abs().mean() * self.calls
        return super().forward(x + self.average)


def normalized():
    shared = nn.BatchNorm1d(8, momentum=None)
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    return nn.Sequential(spectral, shared, Block(), nn.BatchNorm1d(8), Block(), shared)


@pytest.mark.parametrize("in_flight", [None, 1, 5])
@pytest.mark.parametrize("make", [blocks, Tangled, normalized])
@job(workers=3)
def test_results_gradients_and_buffers_are_those_of_the_loop(make, in_flight):
    assert_as_loop(make, in_flight=in_flight)


@job(workers=3)
def test_layers_on_the_driver_keep_the_order_too():
    assert_as_loop(normalized, workers={"2": "w1", "4": "w2"}, in_flight=4)
    assert_as_loop(Tangled, workers={"blocks": "w1"}, in_flight=4)


@job(workers=3)
def test_modules_may_change_their_attributes():
    def learn_with_aux(model, batch):
        loss = model(batch).square().mean() + sum(block.aux for block in model)
        loss.backward()
        return loss.item()

    assert_as_loop(lambda: nn.Sequential(*(Remembering() for _ in range(4))), learn_with_aux)


@job(workers=3)
def test_results_may_be_remote_and_items_may_share_an_accumulator():
    totals = {}

    def function(model, batch):
        loss = model(batch).square().mean()
        loss.backward()
        total = totals.setdefault(id(model), torch.zeros_like(loss))
        return loss.detach(), total.add_(loss.detach()).clone()

    assert_as_loop(blocks, function)


@job(workers=3)
def test_a_function_that_seeds_itself_draws_the_numbers_of_one_process():
    def seeded(model, batch):
        with torch.random.fork_rng():
            torch.manual_seed(len(batch))
            return learn(model, batch + torch.rand(8))

    assert_as_loop(lambda: blocks(dropout=0.5), seeded)


@pytest.mark.parametrize("reentrant", [False, True])
@job(workers=3)
def test_a_seeded_run_repeats_whatever_the_timing_and_checkpoints_replay_their_draws(reentrant):
    def run(in_flight, checkpoints):
        torch.manual_seed(0)
        model = gradwire.split(blocks(dropout=0.5), OWNERS)

        def noisy(block, x):
            return block(x * torch.rand(8))

        def function(x):
            x = x.clone().requires_grad_()
            for block in model:
                call = functools.partial(noisy, block)
                x = checkpoint(call, x, use_reentrant=reentrant) if checkpoints else call(x)
            x.square().mean().backward()
            return x.sum().item()

        same = [torch.ones(4, 8)] * 6
        sums = [list(gradwire.pipeline(function, same, in_flight=in_flight)) for _ in range(2)]
        assert len({*sums[0], *sums[1]}) == 12
        return sums, gradients(model), torch.rand(1)

    expected = run(1, checkpoints=False)
    for in_flight in (2, 3, 6):
        exactly(run(in_flight, checkpoints=True), expected)


@job(workers=3)
def test_the_callers_modes_hold():
    model = gradwire.split(blocks(), OWNERS)

    def modes(batch):
        output = model[0].linear(batch)
        return output.dtype, output.requires_grad, output.is_inference()

    for mode in (torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")):
        with mode():
            assert list(gradwire.pipeline(modes, batches(4))) == list(map(modes, batches(4)))


@job(workers=3)
def test_items_overlap_and_an_endless_iterator_is_read_no_further_than_the_bound():
    model = gradwire.split(blocks(), OWNERS)
    pulled, together = [], threading.Barrier(3, timeout=60)

    def function(number):
        if number in (1, 2, 3):
            together.wait()
        return learn(model, torch.ones(2, 8)) and number

    items = (pulled.append(number) or number for number in itertools.count())
    for taken, result in enumerate(gradwire.pipeline(function, items, in_flight=3)):
        assert (result, len(pulled)) == (taken, taken + 3)
        if taken == 9:
            break


def count_storages():
    return _worker.worker().counts()["remote_storages"]


@job(workers=3)
def test_an_owners_memory_does_not_grow_with_the_number_of_items():
    model = gradwire.split(blocks(), OWNERS)
    at_rest = rpc.rpc_sync("w1", count_storages)
    loss = model(torch.ones(64, 8)).sum()
    _worker.worker().synchronize_tensors()
    for_one = rpc.rpc_sync("w1", count_storages) - at_rest
    del loss

    def without_waiting(batch):
        model(batch).sum().backward()

    results = gradwire.pipeline(without_waiting, [torch.ones(64, 8)] * 100, in_flight=2)
    most = max(rpc.rpc_sync("w1", count_storages) for _ in results)
    assert most <= 2 * at_rest + 2 * 4 * for_one


@job(workers=3)
def test_an_error_comes_at_its_place_and_later_items_leave_no_gradient():
    torch.manual_seed(0)
    whole, items = blocks(), batches()
    torch.manual_seed(0)
    model = gradwire.split(blocks(), OWNERS)
    items[3] = torch.ones(2, 7)
    running, results = [], []

    def function(batch):
        running.append(None)
        try:
            return learn(model, batch)
        finally:
            running.pop()

    with pytest.raises(RuntimeError, match="normalized_shape"):
        for result in gradwire.pipeline(function, items):
            results.append(result)
    assert not running
    assert results == [learn(whole, each) for each in items[:3]]
    exactly(gradients(model), gradients(whole))


@job(workers=3)
def test_an_error_of_the_iterator_comes_at_its_place():
    model = gradwire.split(blocks(), OWNERS)

    def items():
        yield from batches(2)
        raise OSError("no more")

    results = gradwire.pipeline(functools.partial(learn, model), items())
    assert len(list(itertools.islice(results, 2))) == 2
    with pytest.raises(OSError, match="no more"):
        next(results)


@pytest.mark.parametrize("closes", [False, True])
@job(workers=3)
def test_leaving_early_leaves_the_gradients_of_the_results_taken(closes):
    outcomes = []
    for run in (map, gradwire.pipeline):
        torch.manual_seed(0)
        model = blocks() if run is map else gradwire.split(blocks(), OWNERS)
        results = run(functools.partial(learn, model), batches())
        next(results), next(results)
        if closes:
            del results
            assert "__wrapped__" not in vars(nn.Module.__setattr__)
        torch.optim.SGD(model.parameters(), lr=1).step()
        outcomes.append([learn(model, torch.ones(2, 8)), gradients(model)])
    exactly(outcomes[1], outcomes[0])


def change_after_a_later_item_has_read(model, change):
    has_read = threading.Event()

    def function(number):
        loss = model(torch.ones(2, 8)).sum()
        if number == 1:
            has_read.set()
        loss.backward()

    for _ in gradwire.pipeline(function, range(4)):
        assert has_read.wait(60)
        change()


@job(workers=3)
def test_a_step_that_later_items_have_missed_raises_unless_one_is_in_flight():
    model = gradwire.split(blocks(), OWNERS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(RuntimeError, match=r"after its item 0, because a tensor.*in_flight=1"):
        change_after_a_later_item_has_read(model, optimizer.step)

    def stepping(model, batch):
        loss = learn(model, batch)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss

    assert_as_loop(blocks, stepping, in_flight=1)


@job(workers=3)
def test_items_may_clear_and_read_gradients():
    def norm_of_gradient(model, batch):
        model.zero_grad()
        learn(model, batch)
        return model[0].linear.weight.grad.norm().item()

    assert_as_loop(blocks, norm_of_gradient)
    assert "grad" not in vars(nn.Parameter)


def step_bias(model):
    torch.optim.SGD([model[0].linear.bias], lr=0.1).step()


def halve(model):
    model[1].linear.weight.data = model[1].linear.weight.data * 0.5


@pytest.mark.parametrize(
    "change", [step_bias, halve, lambda model: model.register_buffer("scale", torch.ones(1))]
)
@job(workers=3)
def test_other_changes_that_later_items_have_missed_raise(change):
    model = gradwire.split(blocks(), {"0.norm": "w1", "1": "w1", "2": "w2"})
    with pytest.raises(RuntimeError, match="a pipeline cannot go on after its item 0"):
        change_after_a_later_item_has_read(model, lambda: change(model))


@job(workers=3)
def test_the_loop_may_train_a_model_of_its_own_on_the_results():
    model, head = gradwire.split(blocks(), OWNERS).requires_grad_(False), nn.Linear(8, 1)
    optimizer, before = torch.optim.SGD(head.parameters(), lr=0.1), head.bias.item()
    for features in gradwire.pipeline(model, batches(5)):
        head(features).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert head.bias.item() == pytest.approx(before - 0.5, abs=1e-5)


@job(workers=3)
def test_a_draw_from_bad_values_fails_its_own_item():
    model, results = gradwire.split(blocks(), OWNERS).requires_grad_(False), []

    def function(number):
        chances = model(torch.ones(2, 8)).softmax(-1) * (-1 if number == 3 else 1)
        return chances.bernoulli().sum().item()

    with pytest.raises(RuntimeError, match="p_in >= 0") as raised:
        for result in gradwire.pipeline(function, range(6)):
            results.append(result)
    assert len(results) == 3 and "had not waited" not in str(raised.value)


def test_chained_pipelines_draw_different_numbers():
    def draw(earlier):
        return (*earlier, torch.rand(()).item())

    pairs = gradwire.pipeline(draw, gradwire.pipeline(draw, [()] * 4))
    assert len(set(itertools.chain(*pairs))) == 8


def test_a_stalled_item_is_reported(monkeypatch):
    monkeypatch.setattr(pipelining, "_STALL_SECONDS", 0.01)
    warned = threading.Event()
    monkeypatch.setattr(logging.getLogger("gradwire"), "warning", lambda *_: warned.set())
    assert all(gradwire.pipeline(warned.wait, [60, 60], in_flight=2))


@job(workers=3)
def test_an_attribute_that_changes_too_late_raises():
    model = gradwire.split(blocks(), OWNERS)

    def function(batch):
        model.last = learn(model, batch)

    with pytest.raises(RuntimeError, match="the attribute 'last' of a Sequential was changed"):
        list(gradwire.pipeline(function, batches()))


@job(workers=3)
def test_a_lock_may_be_held_across_a_wait_and_pipelines_nest():
    model = gradwire.split(blocks(), OWNERS).requires_grad_(False)
    lock, items = threading.Lock(), batches()

    def total(batch):
        with lock:
            return model(batch).sum().item()

    def twice(batch):
        return list(gradwire.pipeline(total, [batch, batch]))

    expected = list(map(total, items))
    assert list(gradwire.pipeline(twice, items)) == [[each, each] for each in expected]
    hidden = gradwire.pipeline(model[:2], items)
    assert list(gradwire.pipeline(lambda x: model[2:](x).sum().item(), hidden)) == expected


@job(workers=3)
def test_ctrl_c_ends_all_items_while_an_owner_is_stuck():
    model = gradwire.split(blocks(), OWNERS)
    x = torch.randn(5, 8)
    expected = local(model(x))
    stopped = rpc.rpc_sync("w2", os.getpid)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    os.kill(stopped, signal.SIGSTOP)
    try:
        signal.alarm(1)
        with pytest.raises(KeyboardInterrupt):
            list(gradwire.pipeline(functools.partial(learn, model), itertools.repeat(x)))
    finally:
        os.kill(stopped, signal.SIGCONT)
    assert torch.equal(model(x), expected)


def test_a_lost_owner_raises_worker_lost():
    join = joiner(3)

    def body(rank):
        join(rank)
        if rank == 0:
            model = gradwire.split(blocks(), OWNERS)
            victim = rpc.rpc_sync("w1", os.getpid)
            results = gradwire.pipeline(functools.partial(learn, model), itertools.cycle(batches()))
            with pytest.raises(gradwire.WorkerLost, match="'w1'"):
                for taken, _ in enumerate(results):
                    if taken == 5:
                        os.kill(victim, signal.SIGKILL)
        rpc.shutdown()

    run_processes(3, body, killed=[1])


def test_bad_arguments_raise_at_once_and_no_job_is_needed():
    assert list(gradwire.pipeline(abs, [-1, 2, -3], in_flight=2)) == [1, 2, 3]
    assert list(gradwire.pipeline(abs, [])) == []
    for error, arguments, options in [
        (TypeError, ([1], abs), {}),
        (TypeError, (abs, 1), {}),
        (ValueError, (abs, [1]), {"in_flight": 0}),
    ]:
        with pytest.raises(error):
            gradwire.pipeline(*arguments, **options)


@job(workers=3)
def test_a_trace_shows_each_items_two_phases_on_each_owner(tmp_path):
    model = gradwire.split(blocks(), OWNERS)
    with gradwire.trace(tmp_path / "trace.json"), gradwire.utilization():
        list(gradwire.pipeline(functools.partial(learn, model), batches(3)))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = {(each["pid"], each["name"]) for each in events if each.get("cat") == "pipeline"}
    names = [f"{phase} {item}" for phase in ("forward", "backward") for item in range(3)]
    owners = {pid for pid, _ in slices}
    assert len(owners) == 2 and slices == set(itertools.product(owners, names))


class Repeating(Block):
    def __init__(self, times):
        super().__init__()
        self.times = times

    def forward(self, x):
        for _ in range(self.times):
            x = super().forward(x)
        return x


@job(workers=3)
def test_a_sample_balances_work_and_utilization_shows_it():
    model = nn.Sequential(*map(Repeating, (40, 1, 1, 1)), nn.BatchNorm1d(8))
    before = local(model.state_dict()), torch.get_rng_state()
    gradwire.split(model, OWNERS, sample=torch.ones(64, 8))
    assert [gradwire.owner(each.linear.weight) for each in model[:4]] == ["w1", "w2", "w2", "w2"]
    assert model.training
    exactly((local(model.state_dict()), torch.get_rng_state()), before)
    with gradwire.utilization() as shares:
        list(gradwire.pipeline(functools.partial(learn, model), batches()))
    assert list(shares) == OWNERS
    assert all(0 < each <= 1 for each in shares.values())


@job(workers=3, transport="tcp")
def test_activations_that_are_large_enough_to_be_overtaken():
    assert_as_loop(blocks, items=lambda: [torch.randn(rows, 8) for rows in (70_000, 3, 40_000, 5)])

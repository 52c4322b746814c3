"""Several trainers on one set of parameters, as with a parameter server."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwire import autograd, rpc
from gradwire._extension import native
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import eventually, held, job
from latches import Latch
from reference_model import backward, both_kinds, numbers

X = numbers("x", 5, 4)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Net(nn.Module):
    """Saves a view of a weight, a weight itself, one in place, and one in a custom Function."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.part = nn.Parameter(torch.rand(2))
        self.scale = nn.Parameter(torch.rand(4))
        self.double()

    def forward(self, x):
        y = self.norm(self.linear(x).tanh()).clone()
        y[:, :2].mul_(self.part)
        return Scale.apply(y, self.scale)


def step(kind, optimizer, context):
    optimizer.step(context if kind == "context" else None)


class DataSGD(torch.optim.SGD):
    """Updates through `.data`, which leaves the parameters' versions as they are."""

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.sub_(parameter.grad, alpha=group["lr"])


def train(model, kind="context", steps=1, inputs=X, algorithm=torch.optim.SGD):
    optimizer = DistributedOptimizer(algorithm, parameter_rrefs(model), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        with autograd.context() as context:
            backward(kind, context, [model(inputs).tanh().square().sum()])
            optimizer.clip_grad_norm_(5.0, context if kind == "context" else None)
            step(kind, optimizer, context)


def call_outside_context(worker, function, *arguments, **options):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(rpc.rpc_sync, worker, function, arguments, options).result()


def train_on(worker, model, **options):
    call_outside_context(worker, train, model, **options)


def local_copy_of(model):
    duplicate = Net()
    duplicate.load_state_dict(model.state_dict())
    return duplicate


def input_gradient(kind, context, loss, x):
    backward(kind, context, [loss])
    return autograd.get_gradients(context)[x] if kind == "context" else x.grad


def by_call(model, x):
    return model(x)


def by_remote_value(model, x):
    """Leaves on the owner a graph that no Send leads to, until `to_here`."""
    value = model.get_module_rref().remote().forward(x)
    rpc.rpc_sync(value.owner(), await_value, (value,))
    return value


def await_value(value):
    value.local_value()


def fetched(value):
    return value.to_here() if isinstance(value, rpc.RRef) else value


def stashed_on(worker):
    return rpc.rpc_sync(worker, count_stashed)


def count_stashed():
    return native.stashed_weights()


@both_kinds
@pytest.mark.parametrize("forward", [by_call, by_remote_value])
@pytest.mark.parametrize("algorithm", [torch.optim.SGD, DataSGD])
@job(workers=3)
def test_each_call_of_a_pass_uses_the_weights_that_it_saw(kind, forward, algorithm):
    model = RemoteModule("w1", Net)
    x = X.clone().requires_grad_()
    duplicates, results = [], []
    with autograd.context() as context:
        for _ in range(3):
            duplicates.append(local_copy_of(model))
            results.append(forward(model, x))
            train_on("w2", model, algorithm=algorithm)
        assert stashed_on("w1") > 0
        loss = sum(fetched(each).sin().sum() for each in results)
        got = input_gradient(kind, context, loss, x)
    assert not duplicates[0].scale.equal(duplicates[2].scale)
    same = X.clone().requires_grad_()
    sum(duplicate(same).sin().sum() for duplicate in duplicates).backward()
    assert_close(got, same.grad, rtol=1e-12, atol=1e-12)
    del loss, results
    eventually(lambda: stashed_on("w1") == 0)


@both_kinds
@job()
def test_an_owner_that_trains_too_uses_the_weights_that_it_saw(kind):
    local = Net()
    duplicate = copy.deepcopy(local)
    handle = RemoteModule.init_from_module_rref("w0", rpc.RRef(local))
    x, same = X.clone().requires_grad_(), X.clone().requires_grad_()
    with autograd.context() as context:
        loss = local(x).sin().sum()
        train_on("w1", handle, steps=2)
        got = input_gradient(kind, context, loss, x)
    assert not local.scale.equal(duplicate.scale)
    duplicate(same).sin().sum().backward()
    assert_close(got, same.grad, rtol=1e-12, atol=1e-12)


@job(workers=3)
def test_a_load_by_another_trainer_leaves_a_pass_its_weights():
    model, x, same = RemoteModule("w1", Net), X.clone().requires_grad_(), X.clone().requires_grad_()
    zeros = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    with autograd.context() as context:
        loss = model(x).sin().sum()
        call_outside_context("w2", nn.Module.load_state_dict, model, zeros)
        got = input_gradient("context", context, loss, x)
    assert_close(model.state_dict(), zeros)
    Net()(same).sin().sum().backward()
    assert_close(got, same.grad, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("other_steps_first", [False, True])
@job(workers=3)
def test_a_trainers_own_stale_graph_raises(other_steps_first):
    model = RemoteModule("w1", Net)
    optimizer = DistributedOptimizer(torch.optim.SGD, parameter_rrefs(model), lr=0.05)
    with autograd.context() as context:
        stale = model(X).sum()
        if other_steps_first:
            train_on("w2", model)
        autograd.backward(context, [model(X).square().sum()])
        optimizer.step(context)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            autograd.backward(context, [stale])


@pytest.mark.parametrize("forward", [by_call, by_remote_value])
@job(workers=3)
def test_a_weight_that_no_other_graph_saved_is_not_copied(forward):
    table, net = RemoteModule("w1", nn.Embedding, (9, 4)), RemoteModule("w1", Net)
    words = torch.tensor([1, 2])
    with autograd.context() as context:
        rows = forward(table, words)
        train_on("w2", table, inputs=words, steps=2)
        train_on("w2", net, steps=2)
        assert stashed_on("w1") == 0
        autograd.backward(context, [fetched(rows).sum()])


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@job(workers=3)
def test_a_checkpoint_does_not_recompute_with_another_trainers_weights(reentrant):
    model = RemoteModule("w1", Checkpointed, (reentrant,))
    with autograd.context():
        loss = model(X).sum()
        train_on("w2", model, kind="plain")
        with pytest.raises(RuntimeError, match="another trainer updated a shared parameter"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@job(workers=3)
def test_nor_does_one_in_a_value_that_has_not_been_fetched(reentrant):
    model = RemoteModule("w1", Checkpointed, (reentrant,))
    with autograd.context():
        output = model.get_module_rref().remote().forward(X)
        rpc.rpc_sync("w1", await_value, (output,))
        train_on("w2", model, kind="plain")
        with pytest.raises(RuntimeError, match="another trainer updated a shared parameter"):
            output.to_here().sum().backward()


class Remembering(Checkpointed):
    def forward(self, x, mode=None):
        if mode is None:
            return super().forward(x)
        if mode == "keep":
            self.kept = super().forward(x)
        return self.kept * 1


@job(workers=3)
def test_nor_does_one_that_outlives_the_first_result_that_led_to_it():
    model = RemoteModule("w1", Remembering, (True,))
    first, second = model(X, "keep"), model(X, "again")
    train_on("w2", model, kind="plain")
    eventually(lambda: rpc.rpc_sync("w1", held)["contexts"] == 2)
    del first
    eventually(lambda: rpc.rpc_sync("w1", held)["contexts"] == 1)
    with pytest.raises(RuntimeError, match="another trainer updated a shared parameter"):
        second.sum().backward()


@job(workers=3)
def test_a_step_does_not_wait_for_a_function_that_waits_for_it():
    model, started, stepped = RemoteModule("w1", Net), Latch(), Latch()
    with autograd.context():
        waiting = rpc.rpc_async("w1", open_then_wait, (started, stepped))
        started.wait()
        train_on("w2", model)
        stepped.open()
        waiting.wait()
    assert not local_copy_of(model).scale.equal(Net().scale)


def open_then_wait(opened, awaited):
    opened.open()
    awaited.wait()


def save_and_load(model, times):
    for _ in range(times):
        model.load_state_dict(model.state_dict())
        model.zero_grad()


@both_kinds
@job(workers=5)
def test_asynchronous_trainers_all_finish(kind):
    model = RemoteModule("w0", Net)
    work = [rpc.rpc_async(rank, train, (model, kind, 60)) for rank in (1, 2, 3)]
    torch.futures.wait_all([*work, rpc.rpc_async(4, save_and_load, (model, 40))])
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert not local_copy_of(model).scale.equal(Net().scale)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(200_000)) for _ in range(2))

    def forward(self, _):
        if not torch.is_grad_enabled():
            return self.first.clone(), self.second.clone()
        return (self.first + self.second).sum() * 1e-6 + 0.5


@job(workers=3)
def test_a_state_dict_a_fetch_and_an_evaluation_see_no_part_of_a_step():
    model = RemoteModule("w1", Pair)
    training = rpc.rpc_async("w2", train, (model, "context", 60))
    while not training.done():
        state = model.state_dict()
        assert state["first"].equal(state["second"])
        assert state["first"][0] == state["first"][-1]
        copied = model.get_module_rref().to_here()
        assert copied.first.equal(copied.second)
        with torch.no_grad():
            assert torch.equal(*model(X))
    training.wait()

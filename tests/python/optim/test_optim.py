"""The distributed optimizer, against local ones."""

import copy
import threading
import weakref

import pytest
import torch
from torch import nn

from callees import parameters_of
from gradwire import _worker, autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import assert_nothing_left, job

pytestmark = pytest.mark.usefixtures("optimizers_imported")


class Broken(torch.optim.SGD):
    def step(self):
        raise ArithmeticError("cannot step")


class Cautious(torch.optim.SGD):
    def step(self):
        if self.param_groups[0]["lr"] > 1:
            raise ArithmeticError("too fast")
        super().step()


class WaitsForOtherOwner(torch.optim.SGD):
    def step(self):
        rpc.barrier()
        super().step()


def grad_of(rref):
    return rpc.rpc_sync(rref.owner(), lambda: rref.local_value().grad)


def ones(owner):
    return rpc.remote(owner, nn.Parameter, (torch.ones(2),))


def step_on_sum(optimizer, rrefs):
    with autograd.context() as context:
        autograd.backward(context, [sum(rref.to_here().sum() for rref in rrefs)])
        optimizer.step(context)


def train(rref, steps):
    optimizer = DistributedOptimizer(torch.optim.SGD, [rref], lr=1)
    for _ in range(steps):
        step_on_sum(optimizer, [rref])


@pytest.mark.parametrize(
    ("kind", "args", "kwargs"),
    [
        (torch.optim.SGD, (0.1,), {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.AdamW, (), {"lr": 0.1, "foreach": True}),
        (torch.optim.Adagrad, (), {}),
        (lambda parameters: torch.optim.RMSprop(parameters, lr=0.02), (), {}),
    ],
)
@job(workers=3)
def test_steps_on_three_owners_match_a_local_optimizer(kind, args, kwargs):
    whole = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    layers = [rpc.remote(rank, copy.deepcopy, (layer,)) for rank, layer in enumerate(whole)]
    rrefs = [p for layer in layers for p in rpc.rpc_sync(layer.owner(), parameters_of, (layer,))]
    local = kind(whole.parameters(), *args, **kwargs)
    distributed = DistributedOptimizer(kind, iter(rrefs), *args, **kwargs)
    for x in torch.randn(5, 4, 3):
        local.zero_grad()
        whole(x).square().mean().backward()
        local.step()
        with autograd.context() as context:
            for layer in layers:
                x = layer.rpc_sync().forward(x)
            autograd.backward(context, [x.square().mean()])
            distributed.step(context)
    torch.testing.assert_close([rref.to_here() for rref in rrefs], list(whole.parameters()))


@job()
def test_sparse_gradients_reach_a_sparse_optimizer():
    local, words = nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3, 1])
    remote = rpc.remote("w1", copy.deepcopy, (local,))
    rrefs = rpc.rpc_sync("w1", parameters_of, (remote,))
    with autograd.context() as context:
        autograd.backward(context, [remote.rpc_sync().forward(words).sum()])
        DistributedOptimizer(torch.optim.SparseAdam, rrefs).step(context)
    local(words).sum().backward()
    torch.optim.SparseAdam(local.parameters()).step()
    torch.testing.assert_close(rrefs[0].to_here(), local.weight)


@job(workers=3)
def test_parameters_and_owners_without_gradients_are_skipped():
    used, unused, idle = ones("w1"), ones("w1"), ones("w2")
    optimizer = DistributedOptimizer(torch.optim.SGD, [used, unused, idle], lr=1, weight_decay=1)
    step_on_sum(optimizer, [used, unused])
    step_on_sum(optimizer, [used])
    assert [each.to_here().tolist() for each in (used, unused, idle)] == [[-1, -1]] * 2 + [[1, 1]]


@job()
def test_a_tied_weight_is_stepped_once():
    first = ones("w1")
    second = rpc.rpc_sync("w1", lambda rref: rpc.RRef(rref.local_value()), (first,))
    optimizer = DistributedOptimizer(torch.optim.SGD, [first, second, first], lr=1)
    step_on_sum(optimizer, [first, second])
    assert first.to_here().tolist() == [-1, -1]


@job()
def test_a_step_neither_uses_nor_changes_grad():
    parameter = nn.Parameter(torch.ones(2))
    before = parameter.grad = torch.full((2,), 100.0)
    train(rpc.RRef(parameter), 1)
    assert parameter.tolist() == [0, 0]
    assert parameter.grad is before
    assert before.tolist() == [100, 100]


@job(workers=4, num_worker_threads=2)
def test_no_step_of_several_trainers_is_lost():
    shared = ones("w1")
    torch.futures.wait_all([rpc.rpc_async(rank, train, (shared, 25)) for rank in [0, 1, 2, 3] * 2])
    assert shared.to_here().tolist() == [-199, -199]


@pytest.mark.parametrize("owner", ["w0", "w1"])
@job()
def test_errors_of_the_optimizer_reach_the_trainer(owner):
    rref = ones(owner)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(torch.optim.SGD, [rref], lr=-1)
    with pytest.raises(ArithmeticError, match="cannot step"):
        step_on_sum(DistributedOptimizer(Broken, [rref]), [rref])
    assert rpc.rpc_sync(owner, lambda: rref.local_value().grad) is None
    train(rref, 1)
    assert rref.to_here().tolist() == [0, 0]


@pytest.mark.parametrize("meanwhile", ["a state dict", "a failed step"])
@job()
def test_an_option_that_is_changed_back_applies_again(meanwhile):
    rref = ones("w1")
    optimizer = DistributedOptimizer(Cautious, [rref], lr=1)
    optimizer.param_groups[0]["lr"] = 2
    if meanwhile == "a state dict":
        assert optimizer.state_dict()["param_groups"][0]["lr"] == 2
    else:
        with pytest.raises(ArithmeticError, match="too fast"):
            optimizer.step()
    optimizer.param_groups[0]["lr"] = 1
    step_on_sum(optimizer, [rref])
    assert rref.to_here().tolist() == [0, 0]


@job(workers=3)
def test_a_plain_step_applies_grad_and_zero_grad_reaches_every_owner():
    local, far, other = nn.Parameter(torch.ones(2)), ones("w1"), ones("w2")
    optimizer = DistributedOptimizer(torch.optim.SGD, [local, far, other], lr=1)
    assert isinstance(optimizer, torch.optim.Optimizer)
    with autograd.context():
        for _ in range(2):
            (local + far.to_here() + other.to_here()).sum().backward()
        optimizer.step()
    assert [local.tolist(), far.to_here().tolist(), other.to_here().tolist()] == [[-1, -1]] * 3
    optimizer.zero_grad(set_to_none=False)
    assert [local.grad.tolist(), grad_of(far).tolist(), grad_of(other).tolist()] == [[0, 0]] * 3
    optimizer.zero_grad()
    assert [local.grad, grad_of(far), grad_of(other)] == [None] * 3


@job()
def test_zero_grad_in_a_context_clears_its_gradients():
    local, far = nn.Parameter(torch.ones(2)), ones("w1")
    optimizer = DistributedOptimizer(torch.optim.SGD, [local, far], lr=1)
    with autograd.context() as context:
        for _ in range(3):
            autograd.backward(context, [(local + far.to_here()).sum()])
            optimizer.step(context)
            optimizer.zero_grad()
        assert autograd.get_gradients(context) == {}
        optimizer.step(context)
    assert local.tolist() == far.to_here().tolist() == [-2, -2]


@job()
def test_a_step_leaves_the_contexts_gradients_to_a_second_optimizer():
    local, far = nn.Parameter(torch.ones(2)), ones("w1")
    optimizers = [DistributedOptimizer(torch.optim.SGD, [local, far], lr=lr) for lr in (1, 10)]
    with autograd.context() as context:
        autograd.backward(context, [(local + far.to_here()).sum()])
        for optimizer in optimizers:
            optimizer.step(context)
        assert autograd.get_gradients(context)[local].tolist() == [1, 1]
    assert local.tolist() == far.to_here().tolist() == [-10, -10]


@job()
def test_a_later_context_does_not_apply_an_old_gradient_again():
    busy, idle = ones("w1"), ones("w1")
    optimizer = DistributedOptimizer(torch.optim.SGD, [busy, idle], lr=1, momentum=1)
    step_on_sum(optimizer, [busy, idle])
    step_on_sum(optimizer, [busy])
    optimizer.step()
    assert [busy.to_here().tolist(), idle.to_here().tolist()] == [[-2, -2], [0, 0]]


@job()
def test_lbfgs_and_a_grad_scaler_fail_before_any_weight_moves():
    local, far = nn.Parameter(torch.ones(2)), ones("w1")
    with pytest.raises(TypeError, match="cannot run LBFGS, whose step must call the closure"):
        DistributedOptimizer(torch.optim.LBFGS, [far])
    optimizer = DistributedOptimizer(torch.optim.SGD, [local, far], lr=1)
    scaler = torch.amp.GradScaler("cpu")
    with autograd.context():
        scaler.scale((local + far.to_here()).sum()).backward()
    with pytest.raises(TypeError, match="use gradwire.optim.GradScaler"):
        scaler.step(optimizer)
    assert local.tolist() == far.to_here().tolist() == [1, 1]


@job()
def test_a_closure_and_the_hooks_run_once_on_the_trainer():
    far, events = ones("w1"), []
    optimizer = DistributedOptimizer(torch.optim.SGD, [far], lr=1)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        optimizer.zero_grad()
        with autograd.context():
            (loss := far.to_here().sum()).backward()
        return loss

    with torch.no_grad():
        assert [optimizer.step(closure), optimizer.step(closure=closure)] == [2, 0]
    assert events == ["before", "closure", "after"] * 2


@job(workers=3)
def test_owners_step_at_the_same_time():
    rrefs = [ones(owner) for owner in ("w0", "w1", "w2")]
    step_on_sum(DistributedOptimizer(WaitsForOtherOwner, rrefs, lr=1), rrefs)
    assert [rref.to_here().tolist() for rref in rrefs] == [[0, 0]] * 3


@job(workers=3)
def test_a_step_sends_one_message_to_each_owner_also_under_a_schedule():
    rrefs = [ones(owner) for owner in ("w1", "w2") * 5]
    optimizer = DistributedOptimizer(torch.optim.SGD, [{"params": rref} for rref in rrefs])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def sent():
        return {link["peer"]: link["messages_sent"] for link in _worker.worker().links()}

    before = sent()
    for _ in range(50):
        optimizer.step()
        schedule.step()
    # Heartbeats and batched releases may fall in between, but none comes with each step.
    assert [(sent()[owner] - before[owner]) // 50 for owner in ("w1", "w2")] == [1, 1]


@job(workers=3)
def test_an_optimizer_sent_in_a_call_shares_the_state():
    rref = ones("w1")
    optimizer = DistributedOptimizer(torch.optim.SGD, [rref], lr=1, momentum=1)
    for trainer in ("w0", "w1", "w2"):
        rpc.rpc_sync(trainer, step_on_sum, (optimizer, [rref]))
    assert rref.to_here().tolist() == [1 - 1 - 2 - 3] * 2
    with pytest.raises(RuntimeError, match="cannot copy"):
        copy.deepcopy(optimizer)


@job()
def test_an_optimizer_whose_factory_refers_to_its_holder_is_freed():
    class Trainer:
        def build(self, parameters):
            return torch.optim.SGD(parameters, lr=1)

    trainer = Trainer()
    trainer.optimizer = DistributedOptimizer(trainer.build, [ones("w0"), ones("w1")])
    freed = weakref.ref(trainer)
    del trainer
    assert_nothing_left(["w0", "w1"])
    assert freed() is None


@job()
def test_bad_input_is_refused_with_its_cause():
    with pytest.raises(TypeError, match="a parameter or an RRef to one, not a Linear"):
        DistributedOptimizer(torch.optim.SGD, [nn.Linear(1, 1)])
    with pytest.raises(TypeError, match="not just one"):
        DistributedOptimizer(torch.optim.SGD, ones("w1"))
    with pytest.raises(TypeError, match="a set has another order"):
        DistributedOptimizer(torch.optim.SGD, {ones("w1")})
    with pytest.raises(TypeError, match="an optimizer class, not a list"):
        DistributedOptimizer([ones("w1")], torch.optim.SGD)
    with pytest.raises(ValueError, match="non-leaf"):
        DistributedOptimizer(torch.optim.SGD, [torch.ones(1, requires_grad=True) * 2])
    with pytest.raises(ValueError, match="empty"):
        DistributedOptimizer(torch.optim.SGD, [])
    with pytest.raises(TypeError, match="only optimize Tensors.*lock"):
        DistributedOptimizer(torch.optim.SGD, [rpc.remote("w1", threading.Lock)])
    optimizer = DistributedOptimizer(torch.optim.SGD, [ones("w1")])
    with autograd.context() as released:
        pass
    with pytest.raises(RuntimeError, match=f"context.*{released}"):
        optimizer.step(released)

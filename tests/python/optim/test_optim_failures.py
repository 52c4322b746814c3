"""An operation that fails on only some owners stops the optimizer until a load."""

import inspect
import signal
import threading

import pytest
import torch
from torch import nn

from gradwire import CallTimeout, _worker, rpc
from gradwire.optim import DistributedOptimizer
from jobs import job
from latches import Latch

pytestmark = pytest.mark.usefixtures("optimizers_imported")


class Faulty(torch.optim.SGD):
    """Does what `faults` says for an operation, in the process where that is set."""

    faults = {}  # noqa: RUF012

    def step(self):
        self.faults.pop("step", int)()
        super().step()

    def load_state_dict(self, state):
        self.faults.pop("load", int)()
        super().load_state_dict(state)

    def add_param_group(self, group):
        if (
            group["params"][0].grad is not None
        ):  # and so no sample parameter of the trial for coupling
            self.faults.pop("add", int)()
        super().add_param_group(group)


def fail():
    raise ArithmeticError("on purpose")


def next_time(owner, operation, action=fail):
    rpc.rpc_sync(owner, lambda: Faulty.faults.update({operation: action}))


def weight_with_gradient():
    weight = nn.Parameter(torch.zeros(()))
    weight.grad = torch.tensor(-1.0)
    return weight


def counters():
    """Each step adds 1 to each."""
    rrefs = [rpc.remote(owner, weight_with_gradient) for owner in ("w0", "w1", "w2")]
    return rrefs, DistributedOptimizer(Faulty, rrefs, lr=1)


def values(rrefs):
    return [rref.to_here().item() for rref in rrefs]


def step(optimizer):
    optimizer.step()


@pytest.mark.parametrize("owner", [0, 1])
@job(workers=3)
def test_no_step_follows_one_that_failed_on_one_owner_until_a_load(owner):
    rrefs, optimizer = counters()
    checkpoint = optimizer.state_dict()
    next_time(owner, "step")
    with pytest.raises(ArithmeticError, match="on purpose"):
        optimizer.step()
    torn = [int(rank != owner) for rank in range(3)]
    for attempt in (optimizer.step, lambda: rpc.rpc_sync("w2", step, (optimizer,))):
        with pytest.raises(
            RuntimeError, match=f"step of this optimizer failed on 'w{owner}'.*load"
        ):
            attempt()
    assert values(rrefs) == torn
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert values(rrefs) == [each + 1 for each in torn]


@job(workers=3)
def test_steps_go_on_after_one_that_failed_on_every_owner():
    rrefs, optimizer = counters()
    for owner in range(3):
        next_time(owner, "step")
    with pytest.raises(ArithmeticError):
        optimizer.step()
    optimizer.step()
    assert values(rrefs) == [1, 1, 1]


@job(workers=3)
def test_no_step_follows_a_load_that_failed_on_one_owner():
    rrefs, optimizer = counters()
    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][0]["lr"] = 5
    next_time("w1", "load")
    with pytest.raises(ArithmeticError):
        optimizer.load_state_dict(checkpoint)
    with pytest.raises(RuntimeError, match="load of this optimizer failed on 'w1'"):
        optimizer.step()
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert values(rrefs) == [5, 5, 5]


@job(workers=3)
def test_no_step_follows_a_group_that_only_some_owners_took():
    rrefs, optimizer = counters()
    checkpoint = optimizer.state_dict()
    next_time("w1", "add")
    with pytest.raises(ArithmeticError):
        optimizer.add_param_group({"params": [rpc.remote(r, weight_with_gradient) for r in (1, 2)]})
    with pytest.raises(RuntimeError, match="'w2' has 2 parameters, not 1"):
        optimizer.clip_grad_norm_(1)
    with pytest.raises(ValueError, match="has 2 parameter groups, not 1"):
        optimizer.load_state_dict(checkpoint)
    with pytest.raises(RuntimeError, match="addition of a group.*failed on 'w1'"):
        optimizer.step()
    assert values(rrefs) == [0, 0, 0]


@job(workers=3)
def test_no_step_follows_one_that_timed_out_on_one_owner():
    latch, (_, optimizer) = Latch(), counters()
    next_time("w1", "step", latch.wait)
    worker = _worker.worker()
    usual = worker.get_timeout()
    worker.set_timeout(0.2)
    with pytest.raises(CallTimeout):
        optimizer.step()
    worker.set_timeout(usual)
    latch.open()
    with pytest.raises(RuntimeError, match="step of this optimizer failed on"):
        optimizer.step()


def interrupt_a_step(rrefs, optimizer, stall):
    waiting = inspect.unwrap(DistributedOptimizer.step).__code__

    def interrupt_the_wait(_, frame):
        """Once the local owner has stepped, the innermost frame is that of the wait."""
        if frame.f_code is waiting and rrefs[0].local_value() == 1:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    next_time("w1", "step", stall)
    signal.signal(signal.SIGALRM, interrupt_the_wait)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)


@pytest.mark.parametrize("then_fails", [False, True])
@job(workers=3)
def test_an_interrupted_step_counts_as_what_it_turns_out_to_be(then_fails):
    latch, (rrefs, optimizer) = Latch(), counters()

    def stall():
        latch.wait()
        if then_fails:
            fail()

    interrupt_a_step(rrefs, optimizer, stall)
    latch.open()
    if then_fails:
        with pytest.raises(RuntimeError, match="step of this optimizer failed on 'w1'"):
            optimizer.step()
    else:
        optimizer.step()
    assert values(rrefs) == ([1, 0, 1] if then_fails else [2, 2, 2])


def has_gradient(rref):
    return rref.local_value().grad is not None


@job(workers=3)
def test_zero_grad_reaches_no_owner_before_an_interrupted_step_has_ended():
    latch, (rrefs, optimizer) = Latch(), counters()
    interrupt_a_step(rrefs, optimizer, latch.wait)
    clearing = threading.Thread(target=optimizer.zero_grad)
    clearing.start()
    clearing.join(0.2)
    assert rpc.rpc_sync("w2", has_gradient, (rrefs[2],))
    latch.open()
    clearing.join()
    assert values(rrefs) == [1, 1, 1]
    assert not rpc.rpc_sync("w2", has_gradient, (rrefs[2],))

"""Errors name their cause, and leave the model as it was."""

import os
import signal
import threading

import pytest
import torch
from split_models import OWNERS, backward_once, blocks, local
from torch import nn

import gradwire
from gradwire import _worker, rpc
from jobs import job, joiner, run_processes
from procfs import leave_address_space

pytestmark = pytest.mark.usefixtures("optimizers_imported")


@job(workers=3)
def test_an_operator_raises_its_own_error_with_its_module():
    model = gradwire.split(nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 3)), OWNERS)
    model(torch.tensor([4]))
    with pytest.raises(IndexError, match=r"aten::embedding of the module '0' on worker 'w1'"):
        model(torch.tensor([5]))
    with pytest.raises(RuntimeError, match=r"cannot be multiplied(.|\n)*module '1'"):
        model[1](torch.ones(2, 7))
    with pytest.raises(IndexError):
        model[0].weight[5]
    assert model(torch.tensor([4])).shape == (1, 3)


def fail_unawaited(tensor):
    """The value is no part of the signature, which is known from the first line."""
    tensor.masked_fill(tensor > 0, 1.0)
    mask = tensor > 0
    return tensor.masked_fill(mask, 1e300)


@job(workers=3)
def test_a_failure_that_nobody_waited_for_stops_what_follows_from_it():
    model = gradwire.split(blocks(), OWNERS)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=1)

    def step(middle):
        optimizer.zero_grad()
        loss = model[2:](middle(model[:2](torch.ones(5, 8)))).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    step(torch.clone)
    before = local(model.state_dict())
    with pytest.raises(RuntimeError, match=r"overflow(.|\n)*masked_fill on worker 'w1'"):
        step(fail_unawaited)
    torch.testing.assert_close(local(model.state_dict()), before, rtol=0, atol=0)
    step(torch.clone)


@job(workers=3)
def test_a_tensor_that_was_never_computed_says_so():
    model = gradwire.split(blocks(), OWNERS)
    missing = fail_unawaited(model(torch.ones(5, 8)))
    with pytest.raises(RuntimeError, match="overflow"):
        _worker.worker().synchronize_tensors()
    with pytest.raises(RuntimeError, match="never computed"):
        missing.tolist()


@job(workers=3)
def test_threads_share_a_model():
    model = gradwire.split(blocks(), OWNERS).requires_grad_(False)
    inputs = [torch.randn(size, 8) for size in range(1, 5)]
    expected, same = [local(model(x)) for x in inputs], []

    def infer(index):
        same.extend(torch.equal(model(inputs[index]), expected[index]) for _ in range(25))

    threads = [threading.Thread(target=infer, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 100


@job(workers=3, rpc_timeout=0.5)
def test_ctrl_c_ends_a_wait_that_no_timeout_does():
    model = gradwire.split(blocks(), OWNERS)
    x = torch.randn(5, 8)
    expected = local(model(x))
    stopped = rpc.rpc_sync("w1", os.getpid, timeout=0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    os.kill(stopped, signal.SIGSTOP)
    try:
        signal.alarm(1)
        with pytest.raises(KeyboardInterrupt):
            backward_once(model, 6, 8).tolist()
    finally:
        os.kill(stopped, signal.SIGCONT)
    assert torch.equal(model(x), expected)
    _worker.worker().set_timeout(60)


@pytest.mark.parametrize("victim", [1, 2])
def test_a_lost_owner_raises_worker_lost(victim):
    join = joiner(3)

    def body(rank):
        join(rank)
        if rank == 0:
            model = gradwire.split(blocks(), OWNERS)
            backward_once(model)
            os.kill(rpc.rpc_sync(victim, os.getpid), signal.SIGKILL)
            for _ in range(2):
                with pytest.raises(gradwire.WorkerLost) as caught:
                    backward_once(model).tolist()
                assert caught.value.worker == f"w{victim}"
        rpc.shutdown()

    run_processes(3, body, killed=[victim])


@job(workers=3)
def test_a_forked_process_neither_uses_nor_frees_the_tensors():
    model = gradwire.split(blocks(), OWNERS)

    def child(_):
        with pytest.raises(RuntimeError, match="forked process"):
            backward_once(model)
        del model[:]

    run_processes(1, child)
    assert backward_once(model).isfinite().all()


@pytest.mark.parametrize("owner", ["w0", "w1"])
@job(workers=2)
def test_a_local_tensor_that_cannot_be_sent_raises_and_loses_nothing(owner):
    weight = gradwire.split(nn.Linear(4, 4), [owner]).weight.detach()
    before = local(weight)
    for freed in (torch.ones(4, 4), torch.ones(4, 8)[:, ::2]):
        freed.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="freed or shrunk|out of bounds"):
            weight.copy_(freed)
    assert torch.equal(local(weight), before)


def test_a_driver_that_has_no_memory_for_its_own_instructions_does_not_hang():
    join = joiner(1)

    def body(rank):
        join(rank)
        weight = gradwire.split(nn.Linear(8192, 4096), ["w0"]).weight.detach()
        ones = torch.ones(weight.shape)
        weight[0, 0].item()
        leave_address_space(64 << 20)
        with pytest.raises(gradwire.WorkerLost, match="instructions could not be sent"):
            weight.add_(ones)[0, 0].item()
        rpc.shutdown()

    run_processes(1, body)

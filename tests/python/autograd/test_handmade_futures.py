"""Callbacks on a user's own torch futures keep the context that they were added in."""

import threading

import pytest
import torch

from gradwire import autograd, rpc
from jobs import job


def complete_in_another_context(future):
    with autograd.context():
        future.set_result(None)


@job()
@pytest.mark.parametrize(
    "complete", [lambda future: future.set_result(None), complete_in_another_context]
)
def test_whichever_thread_completes_the_future(complete):
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        start = torch.futures.Future()
        tripled = start.then(lambda _: rpc.rpc_sync("w1", torch.mul, (x, 3)))
        doubled = tripled.then(lambda done: rpc.rpc_sync("w1", torch.mul, (done.value(), 2)))
        thread = threading.Thread(target=complete, args=(start,))
        thread.start()
        thread.join()
        autograd.backward(context, [doubled.wait().sum() + x.sum()])
        assert autograd.get_gradients(context)[x].tolist() == [7, 7]

"""What cannot cross workers gets an error, not a wrong gradient."""

import pytest
import torch
from torch.autograd import forward_ad

from gradwire import autograd, rpc
from jobs import job


def remote_sine(x):
    return rpc.rpc_sync(1, torch.sin, (x,))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@job()
def test_a_forward_mode_tangent_is_refused():
    with autograd.context(), forward_ad.dual_level():
        with pytest.raises(RuntimeError, match="forward-mode gradients do not cross"):
            remote_sine(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


@job()
def test_batched_gradients_are_refused():
    leaf = torch.ones(2, requires_grad=True)
    with autograd.context(), pytest.raises(RuntimeError, match="batched gradients"):
        torch.autograd.grad(remote_sine(leaf), leaf, torch.eye(2), is_grads_batched=True)


@job()
def test_a_function_transform_is_refused():
    with autograd.context(), pytest.raises(RuntimeError, match="torch.func"):
        torch.func.grad(lambda x: remote_sine(x).sum())(torch.ones(2))


@job()
def test_a_subclass_with_torch_dispatch_is_refused_if_it_needs_a_gradient():
    nested = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged, requires_grad=True)
    with autograd.context(), pytest.raises(RuntimeError, match="__torch_dispatch__"):
        remote_sine(nested)


@job()
def test_a_multi_grad_hook_on_a_leaf_needs_a_plain_backward():
    leaf, seen = torch.zeros(2, requires_grad=True), []
    torch.autograd.graph.register_multi_grad_hook([leaf], seen.extend)
    with autograd.context() as context:
        with pytest.raises(RuntimeError, match="A leaf node was passed"):
            autograd.backward(context, [remote_sine(leaf).sum()])
        remote_sine(leaf).sum().backward()
    assert [gradient.tolist() for gradient in seen] == [[1, 1]]

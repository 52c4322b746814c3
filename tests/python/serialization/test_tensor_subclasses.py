"""Tensor subclasses with their own way of pickling, and those of tensor parallelism."""

import copyreg

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from callees import echo
from gradwire import autograd, rpc
from jobs import free_url, job, joiner, run_processes


class InFile(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def open(cls, path):
        tensor = torch.from_file(path, shared=True, size=4).as_subclass(cls)
        tensor.path = path
        return tensor


class ByReduceEx(InFile):
    def __reduce_ex__(self, protocol):
        return self.open, (self.path,)


class ByReduce(InFile):
    def __reduce__(self):
        return self.open, (self.path,)


class ByRegistry(InFile):
    pass


copyreg.pickle(ByRegistry, lambda tensor: (tensor.open, (tensor.path,)))


class AsList(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return list, (self.tolist(),)


class Rewrapped(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch.Tensor.as_subclass, (self.as_subclass(torch.Tensor), Rewrapped)


@job()
def test_a_subclass_travels_by_its_own_reduction(tmp_path):
    for kind in (ByReduceEx, ByReduce, ByRegistry):
        tensor = kind.open(str(tmp_path / kind.__name__))
        rpc.rpc_sync("w1", lambda arrived: arrived.fill_(3).numel(), (tensor,))
        assert tensor.tolist() == [3] * 4


@job()
def test_gradients_reach_a_subclass_with_its_own_reduction(tmp_path):
    def fill_and_square(tensor):
        tensor.detach().fill_(3)
        return tensor.square().sum(), type(tensor), tensor.path

    tensor = ByReduceEx.open(str(tmp_path / "file")).requires_grad_()
    plain = torch.ones(2, requires_grad=True)
    with autograd.context():
        loss, kind, path = rpc.rpc_sync("w1", fill_and_square, (tensor,))
        loss.backward()
        rpc.rpc_sync("w1", torch.sum, (plain.as_subclass(Rewrapped),)).backward()
        with pytest.raises(RuntimeError, match="cannot record the gradient of a AsList"):
            rpc.rpc_sync("w1", echo, (plain.as_subclass(AsList),))
    assert (kind, path) == (ByReduceEx, tensor.path)
    assert (tensor.tolist(), tensor.grad.tolist()) == ([3] * 4, [6] * 4)
    assert plain.grad.tolist() == [1, 1]


class Delegating(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


def new_delegating_leaf():
    return torch.ones(2).as_subclass(Delegating).requires_grad_()


@job()
def test_gradients_reach_a_subclass_whose_reduction_is_torchs():
    here, there = new_delegating_leaf(), rpc.remote("w1", new_delegating_leaf)
    with autograd.context():
        rpc.rpc_sync("w1", torch.dot, (here, here)).backward()
        there.to_here().square().sum().backward()
    assert here.grad.tolist() == [2, 2]
    assert rpc.rpc_sync("w1", lambda: there.local_value().grad.tolist()) == [2, 2]


def seeded_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


_parallel = []


def forward_in_parallel(x):
    return _parallel[0](x)


def test_tensor_parallel_layers_take_and_give_tensors_of_calls():
    """w0 and w1 hold the halves of the layers, and w2 and w3 are their partners."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    join, init_method = joiner(4), free_url()
    x = torch.linspace(-1, 1, 8).reshape(2, 4).requires_grad_()
    want = seeded_layers()(x).sin()
    (want_gradient,) = torch.autograd.grad(want.sum(), x)

    def check(compute):
        with autograd.context() as context:
            got = compute()
            autograd.backward(context, [got.sum()])
            assert type(got) is torch.Tensor
            assert_close(got, want)
            assert_close(autograd.get_gradients(context)[x] + 0, want_gradient)

    def body(rank):
        partner = f"w{(rank + 2) % 4}"
        rpc.define("sine", torch.sin)
        if rank < 2:
            dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            mesh = init_device_mesh("cpu", (2,))
            _parallel.append(parallel.parallelize_module(seeded_layers(), mesh, plan))
        join(rank)
        if rank < 2:
            assert type(forward_in_parallel(x)) is AsyncCollectiveTensor
            for sine in (torch.sin, "sine"):
                check(lambda f=sine: rpc.rpc_sync(partner, f, (forward_in_parallel(x),)))
            with pytest.raises(RuntimeError, match=r"cannot send a DTensor.*full_tensor\(\)"):
                rpc.rpc_sync(partner, echo, (_parallel[0][0].weight.detach(),))
        rpc.barrier()
        if rank >= 2:
            check(lambda: rpc.rpc_sync(partner, forward_in_parallel, (x,)).sin())
        rpc.shutdown()

    run_processes(4, body)

"""Clipping of gradients that are DTensors, against the whole model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gradwire import rpc
from gradwire.optim import DistributedOptimizer
from jobs import joiner, run_processes

pytestmark = pytest.mark.usefixtures("optimizers_imported")

kept = []


def with_fsdp(model, mesh):
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def own_parameters():
    return [rpc.RRef(each) for each in kept[0].parameters()]


@pytest.mark.parametrize("shard", [with_fsdp, tensor_parallel])
def test_the_norm_is_that_of_the_whole_tensors(shard, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    join = joiner(2)

    def body(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        kept.append(model := shard(copy.deepcopy(whole), init_device_mesh("cpu", (2,))))
        join(rank)
        plain = torch.optim.SGD(whole.parameters(), lr=0.5)
        of_each_rank = DistributedOptimizer(torch.optim.SGD, model.parameters(), lr=0.5)
        rrefs = [each for owner in (0, 1) for each in rpc.rpc_sync(owner, own_parameters)]
        of_both_ranks = DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.5)
        for optimizer in (of_each_rank, of_both_ranks):
            for norm_type in (2, 1, torch.inf):
                batch = torch.randn(5, 4)
                for each in (whole, model):
                    each.zero_grad()
                    each(batch).square().sum().backward()
                expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.1, norm_type)
                plain.step()
                rpc.barrier()
                if optimizer is of_each_rank or rank == 0:
                    norm = optimizer.clip_grad_norm_(0.1, norm_type=norm_type)
                    torch.testing.assert_close(norm, expected)
                    optimizer.step()
                rpc.barrier()
                gathered = [each.full_tensor() for each in model.parameters()]
                torch.testing.assert_close(gathered, list(whole.parameters()))
        rpc.shutdown()
        dist.destroy_process_group()

    run_processes(2, body)

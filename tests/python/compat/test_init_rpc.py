"""Joining as programs for PyTorch's RPC do."""

import os

import pytest
import torch
import torch.distributed as dist

from gradwire._compat import rpc
from jobs import free_port, run_processes


def set_master_port(port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def assert_calls_work(rank):
    assert rpc.rpc_sync(1 - rank, rpc.get_worker_info).id == 1 - rank


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_a_job_can_start_again_at_the_same_place(scheme, tmp_path):
    place = f"127.0.0.1:{free_port()}" if scheme == "tcp" else tmp_path / "store"
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"{scheme}://{place}")

    def body(rank):
        for generation in range(3):
            rpc.init_rpc(f"g{generation}w{rank}", None, rank, 2, options)
            assert_calls_work(rank)
            assert rpc.api._all_gather(rank) == {f"g{generation}w0": 0, f"g{generation}w1": 1}
            rpc.shutdown()
            assert not rpc._is_current_rpc_agent_set()

    run_processes(2, body)


@pytest.mark.parametrize("first", ["rpc", "process group"])
def test_one_port_serves_rpc_and_a_process_group(first):
    port = free_port()

    def body(rank):
        set_master_port(port)
        if first == "rpc":
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
        dist.init_process_group("gloo", rank=rank, world_size=2)
        if first != "rpc":
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
        assert_calls_work(rank)
        rpc.shutdown()
        total = torch.tensor(rank + 1)
        dist.all_reduce(total, group=dist.new_group([0, 1]))  # a new group needs the store
        assert total == 3
        dist.barrier()
        dist.destroy_process_group()

    run_processes(2, body)


def test_a_missing_setting_is_a_value_error():
    def body(rank):
        with pytest.raises(ValueError, match="MASTER_ADDR expected"):
            rpc.init_rpc("w0", rank=0, world_size=1)

    run_processes(1, body)

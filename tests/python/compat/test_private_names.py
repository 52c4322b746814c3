"""The private names of `torch.distributed.rpc` that libraries use."""

import pytest
import torch
import torch.distributed as dist

import gradwire
from gradwire._compat import rpc
from jobs import free_url, job, run_processes


@rpc.api._require_initialized
def own_name(suffix):
    return rpc.get_worker_info().name + suffix


def test_they_refuse_before_init_rpc():
    assert not rpc._is_current_rpc_agent_set()
    for function in (lambda: own_name(""), rpc._get_current_rpc_agent, rpc.get_rpc_timeout):
        with pytest.raises(RuntimeError, match="RPC has not been initialized"):
            function()


@job(workers=3)
def test_the_agent_describes_the_group():
    agent = rpc._get_current_rpc_agent()
    assert rpc._is_current_rpc_agent_set() and agent.is_static_group
    assert agent.get_worker_infos() == [rpc.WorkerInfo(f"w{rank}", rank) for rank in range(3)]
    assert (agent.get_worker_info().name, agent.get_worker_info(2).name) == ("w0", "w2")
    assert rpc.rpc_sync("w1", own_name, ("!",)) == "w1!"
    assert isinstance(rpc.remote("w1", int), rpc.PyRRef)


@job(workers=3)
def test_all_gather_takes_tensors_references_and_none():
    values = {"w1": torch.arange(3), "w2": rpc.RRef("kept on w0")}
    others = [rpc.rpc_async(name, rpc.api._all_gather, (value,)) for name, value in values.items()]
    for gathered in (rpc.api._all_gather(None), *(other.wait() for other in others)):
        assert list(gathered) == ["w0", "w1", "w2"]
        assert gathered["w0"] is None and gathered["w1"].tolist() == [0, 1, 2]
        assert gathered["w2"].to_here() == "kept on w0"


@job()
def test_a_value_that_cannot_be_sent_fails_the_gather_everywhere():
    other = rpc.rpc_async("w1", lambda: rpc.api._all_gather(n for n in ()))
    with pytest.raises(RuntimeError, match="'w1' gave up.*generator"):
        rpc.api._all_gather(0)
    with pytest.raises(Exception, match="generator"):
        other.wait()


@job()
def test_the_helpers_that_pytorch_exports_work():
    assert isinstance(rpc._get_current_rpc_agent(), rpc.TensorPipeAgent)
    rref = rpc.remote("w1", str, ("a",))
    assert rpc.rref_proxy.RRefProxy(rref, rpc.rpc_async).upper().wait() == "A"
    assert rpc.method_factory("owner_name", "")(rref) == "w1"
    data, tensors = rpc.internal.serialize({"x": torch.ones(2)})
    assert rpc.internal.deserialize(data, tensors)["x"] is tensors[0]
    with pytest.raises(RuntimeError, match="only be sent in a call"):
        rpc.internal.serialize(rref)
    with pytest.raises(RuntimeError, match="call init_rpc"):
        rpc.init_backend(rpc.BackendType.TENSORPIPE)


def test_all_gather_states_start_empty():
    states = rpc.api.AllGatherStates()
    assert states.gathered_objects == {} and not states.proceed_signal.is_set()


def test_torchs_sharded_tensor_finds_its_remote_shards():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    init_method = free_url()

    def body(rank):
        gradwire.install()
        options = rpc.TensorPipeRpcBackendOptions(init_method=init_method)
        dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        spec = sharding_spec.ChunkShardingSpec(dim=0, placements=["rank:0/cpu", "rank:1/cpu"])
        tensor = sharded_tensor.ones(spec, 4, 3, init_rrefs=True)
        (shard,) = tensor.remote_shards()[1 - rank]
        assert shard.to_here().metadata.shard_offsets == [2 * (1 - rank), 0]
        rpc.shutdown()

    run_processes(2, body)

"""PyTorch's class of options."""

import copy
import datetime
import pickle

import pytest
import torch

from callees import link_kind
from gradwire import rpc
from gradwire._compat import rpc as torch_rpc
from gradwire.rpc import TensorPipeRpcBackendOptions
from jobs import free_url, run_processes


def cuda(index):
    return torch.device("cuda", index)


def test_the_defaults_are_pytorchs():
    options = TensorPipeRpcBackendOptions()
    assert isinstance(options, rpc.Options) and isinstance(options, torch_rpc.RpcBackendOptions)
    assert (options.init_method, options.rpc_timeout) == ("env://", 60)
    assert (options.num_worker_threads, options.device_maps, options.devices) == (16, {}, [])
    assert options._transports is None and options._channels is None


def test_every_field_survives_pickling_and_copying():
    options = TensorPipeRpcBackendOptions(
        rpc_timeout=5,
        failure_timeout=7,
        device_maps={"w1": {0: "cuda:1"}},
        devices=[0],
        _transports=["uv"],
        _channels=["basic"],
    )
    for duplicate in (pickle.loads(pickle.dumps(options)), copy.deepcopy(options)):
        assert (duplicate.rpc_timeout, duplicate.failure_timeout, duplicate.transport) == (
            5,
            7,
            "tcp",
        )
        assert (duplicate.device_maps, duplicate.devices) == ({"w1": {cuda(0): cuda(1)}}, [cuda(0)])
        assert (duplicate._transports, duplicate._channels) == (["uv"], ["basic"])


def test_a_device_map_grows_but_stays_one_to_one():
    options = TensorPipeRpcBackendOptions()
    options.set_device_map("w1", {0: 1})
    options.set_device_map("w1", {0: 1, 1: 0})
    for conflict in ({0: 2}, {2: 1}, {2: 3, 4: 3}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("w1", conflict)
    assert options.device_maps == {"w1": {cuda(0): cuda(1), cuda(1): cuda(0)}}


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"rpc_timeout": datetime.timedelta(1)}, TypeError, "rpc_timeout must be a number"),
        ({"num_send_recv_threads": 4}, TypeError, "num_send_recv_threads"),
        ({"_transports": ["pigeon"]}, ValueError, "unknown transport 'pigeon'"),
        ({"_channels": ["english"]}, ValueError, "unknown channel 'english'"),
        ({"devices": ["cpu"]}, ValueError, "CUDA devices"),
    ],
)
def test_a_bad_field_is_named(fields, kind, text):
    with pytest.raises(kind, match=text):
        TensorPipeRpcBackendOptions(**fields)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"devices": [99]}, "has devices with invalid indices"),
        ({"devices": [0, 0]}, "duplicated devices"),
        ({"device_maps": {"w0": {99: 0}}}, "source devices with invalid indices"),
        ({"device_maps": {"w0": {1: 0}}, "devices": [0]}, "unexpected source devices"),
        ({"device_maps": {"nobody": {"cpu": "cpu"}}}, "invalid target node names.*nobody"),
    ],
)
def test_joining_checks_the_devices(fields, text):
    options = TensorPipeRpcBackendOptions(init_method=free_url(), **fields)

    def body(rank):
        with pytest.raises(ValueError, match=text):
            torch_rpc.init_rpc("w0", rank=0, world_size=1, rpc_backend_options=options)
        assert not torch_rpc._is_current_rpc_agent_set()

    run_processes(1, body)


@pytest.mark.parametrize(("transports", "shared"), [(["uv"], False), (["shm", "uv"], True)])
def test_transports_choose_the_link(transports, shared):
    options = TensorPipeRpcBackendOptions(init_method=free_url())
    options._transports = transports

    def body(rank):
        torch_rpc.init_rpc(f"w{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
        assert rpc.rpc_sync(1 - rank, abs, (-1,)) == 1
        assert (link_kind(1 - rank) == "shm") == shared
        rpc.shutdown()

    run_processes(2, body)

"""Device maps: where tensors of every kind arrive, and which maps are refused."""

import collections
import re

import pytest
import torch

import devices
from callees import echo
from devices import ABSENT, FIRST, SECOND, SWAP, assert_is, job, late, needs_two
from gradwire import _worker, rpc
from gradwire._compat import rpc as torch_rpc
from jobs import MIB, eventually, free_url, run_processes
from latches import Latch
from ucx_jobs import OPTIONS, await_ucx, use_ucx

VALUES = torch.arange(6.0)
Pair = collections.namedtuple("Pair", "first second")


def place_and_double(tensor):
    return str(tensor.device), tensor * 2


def make_on(device):
    return late(VALUES, device)


@pytest.mark.parametrize(("here", "there"), [(FIRST, SECOND), (SECOND, "cpu"), ("cpu", FIRST)])
def test_a_request_takes_the_map_and_its_reply_the_inverse(here, there):
    def driver():
        place, doubled = rpc.rpc_sync("w1", place_and_double, (VALUES.to(here),))
        assert place == there
        assert_is(doubled, VALUES * 2, here)
        assert_is(rpc.remote("w1", make_on, (there,)).to_here(), VALUES, here)

    devices.run_job(driver, maps={"w0": {"w1": {here: there}}})


@job(maps={"w0": {"w1": {FIRST: FIRST}}, "w1": {"w0": {FIRST: "cpu"}}})
def test_each_direction_has_the_map_of_its_caller():
    assert rpc.rpc_sync("w1", call_back) == ("cpu", FIRST)
    assert_is(rpc.rpc_sync("w1", make_on, (FIRST,)), VALUES, FIRST)


def call_back():
    place, doubled = rpc.rpc_sync("w0", place_and_double, (make_on(FIRST),))
    return place, str(doubled.device)


@job()
def test_one_message_may_mix_devices_and_kinds_of_value():
    model = torch.nn.Linear(2, 2).to(FIRST)
    sent = {"pair": Pair(late(VALUES, SECOND), VALUES), "model": model, "text": "x" * MIB}
    back = rpc.rpc_sync("w1", echo, (sent,))
    assert_is(back["pair"].first, VALUES, SECOND)
    assert_is(back["pair"].second, VALUES, "cpu")
    assert_is(back["model"].weight, model.weight.detach().cpu(), FIRST)
    assert isinstance(back["model"].weight, torch.nn.Parameter) and back["text"] == sent["text"]


@job()
def test_every_size_around_each_threshold_arrives(transport):
    for size in (0, 1, 32 * 1024, 128 * 1024, MIB - 1, MIB, MIB + 1, 2 * MIB, 7 * MIB + 3):
        values = torch.randint(256, (size,), dtype=torch.uint8)
        back = rpc.rpc_sync("w1", echo, ([late(values), values, late(values, SECOND)],))
        assert [str(each.device) for each in back] == [FIRST, "cpu", SECOND]
        assert all(torch.equal(each.cpu(), values) for each in back), size


def test_large_tensors_arrive_by_ucx_too(monkeypatch):
    def driver():
        await_ucx("w1")
        rpc.rpc_sync("w1", await_ucx, ("w0",))
        values = torch.randn(MIB + 1)
        back = rpc.rpc_sync("w1", echo, ([late(values.round()), values],))
        assert_is(back[0], values.round(), FIRST)
        assert_is(back[1], values, "cpu")

    use_ucx(monkeypatch, "tcp")
    devices.run_job(driver, **OPTIONS)


@job()
def test_dtypes_and_views_arrive_as_they_are():
    cube = torch.arange(24.0).view(2, 3, 4)
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64):
        assert_is(rpc.rpc_sync("w1", echo, (cube.to(dtype).to(FIRST),)), cube.to(dtype), FIRST)
    views = [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1],
        lambda x: x[:, ::2, 1:],
        lambda x: x[1, 2, 3],
        lambda x: x[:0],
        lambda x: x[0, 1].expand(5, 4),
        lambda x: torch.view_as_complex(x.view(12, 2)).conj(),
    ]
    for view in views:
        assert_is(rpc.rpc_sync("w1", echo, (view(late(cube)),)), view(cube), FIRST)
    assert rpc.rpc_sync("w1", echo, (late(cube).permute(2, 0, 1),)).stride() == (1, 12, 4)


@job()
def test_a_sparse_tensor_arrives():
    indices = torch.tensor([[0, 2, 2, 5, 7, 8]])
    sparse = torch.ops.aten._sparse_coo_tensor_unsafe(
        late(indices), late(VALUES), (9,), dtype=VALUES.dtype, layout=torch.sparse_coo, device=FIRST
    )
    back = rpc.rpc_sync("w1", echo, (sparse,))
    assert back.is_sparse and back.shape == (9,)
    assert_is(back._indices(), indices, FIRST)
    assert_is(back._values(), VALUES, FIRST)


def parts_of(sparse):
    if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    return sparse.ccol_indices(), sparse.row_indices(), sparse.values()


@job()
def test_compressed_sparse_tensors_arrive():
    dense = torch.arange(16.0).view(4, 4).triu(1)
    rows, columns = dense.to_sparse_csr(), dense.to_sparse_csc()
    for sparse in (rows, columns, dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))):
        parts = [late(part.contiguous()) for part in parts_of(sparse)]
        sent = torch.ops.aten._sparse_compressed_tensor_unsafe(
            *parts, sparse.shape, dtype=sparse.dtype, layout=sparse.layout, device=FIRST
        )
        back = rpc.rpc_sync("w1", echo, (sent,))
        assert (back.layout, back.shape) == (sparse.layout, sparse.shape)
        for found, expected in zip(parts_of(back), parts_of(sparse), strict=True):
            assert_is(found, expected, FIRST)


def place_and_echo(tensor):
    return str(tensor.device), tensor


@job()
def test_a_quantized_tensor_arrives():
    quantized = torch.quantize_per_tensor(VALUES, 0.5, 1, torch.quint8)
    place, back = rpc.rpc_sync("w1", place_and_echo, (quantized.to(FIRST),))
    assert (place, str(back.device), back.dtype) == (SECOND, FIRST, torch.quint8)
    assert_is(back.cpu().dequantize(), VALUES)


@job()
def test_a_nested_tensor_arrives():
    nested = torch.nested.nested_tensor([VALUES, VALUES[:2]])
    place, back = rpc.rpc_sync("w1", place_and_echo, (nested.to(FIRST),))
    assert (place, str(back.device)) == (SECOND, FIRST)
    assert [part.tolist() for part in back.cpu().unbind()] == [VALUES.tolist(), [0, 1]]


@job()
def test_a_received_tensor_is_an_ordinary_one():
    with torch.inference_mode():
        back = rpc.rpc_sync("w1", echo, (late(VALUES),))
    assert not back.is_inference() and back._version == 0
    assert_is(back.resize_(1000)[:6].add_(1), VALUES + 1, FIRST)


@job(maps={})
def test_a_worker_calls_itself_without_a_map():
    place, doubled = rpc.rpc_sync("w0", place_and_double, (late(VALUES, SECOND),))
    assert place == SECOND
    assert_is(doubled, VALUES * 2, SECOND)


@job(maps={"w1": {"w0": SWAP}})
def test_a_device_without_a_map_is_an_error_that_gives_the_line():
    line = re.escape(f"""'w0' joins, add: options.set_device_map("w1", {{"{FIRST}": "{FIRST}"}})""")
    for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
        with pytest.raises(RuntimeError, match=f"has no map.*{line}"):
            call("w1", echo, ((rpc.RRef(1), VALUES.to(FIRST)),))
    with pytest.raises(RuntimeError, match=f"inverse of the caller's map.*{line}"):
        rpc.rpc_sync("w1", make_on, (FIRST,))
    with pytest.raises(RuntimeError, match=f"inverse of the caller's map.*{line}"):
        rpc.remote("w1", make_on, (FIRST,)).to_here()
    assert_is(rpc.rpc_sync("w1", echo, (VALUES,)), VALUES, "cpu")


@needs_two
@job(maps={"w0": {"w1": {FIRST: SECOND}}})
def test_a_map_covers_only_its_own_devices():
    with pytest.raises(RuntimeError, match=f"tensor on {SECOND} to worker 'w1'"):
        rpc.rpc_sync("w1", echo, (VALUES.to(SECOND),))
    with pytest.raises(RuntimeError, match=f"tensor on {FIRST} back to worker 'w0'"):
        rpc.rpc_sync("w1", make_on, (FIRST,))


@job(maps={"w0": {"w1": {FIRST: ABSENT}}})
def test_a_target_that_the_callee_lacks_fails_the_call():
    with pytest.raises(RuntimeError, match=f"puts a tensor on {ABSENT}, which .* does not have"):
        rpc.rpc_sync("w1", echo, (VALUES.to(FIRST),))


@pytest.mark.parametrize(
    ("callee", "device_map", "text"),
    [
        ("w0", {ABSENT: "cpu"}, f"starts from {ABSENT}, which this process does not have"),
        ("nobody", {FIRST: FIRST}, "invalid target node names.*nobody"),
    ],
)
def test_joining_checks_the_maps(callee, device_map, text):
    def body(rank):
        devices.start()
        options = rpc.Options(init_method=free_url())
        options.set_device_map(callee, device_map)
        with pytest.raises(RuntimeError, match=text):
            rpc.init_rpc("w0", rank=0, world_size=1, rpc_backend_options=options)
        assert _worker.current is None

    run_processes(1, body)


@pytest.mark.parametrize(
    ("device_map", "kind", "text"),
    [
        ({"cuda": "cuda:0"}, ValueError, "needs an index"),
        ({"meta": "cpu"}, ValueError, "neither the CPU nor an accelerator"),
        ({"gpu:0": "cpu"}, ValueError, "'gpu:0' in a device map is no device"),
        ({"cuda:0": "cpu", "cuda:1": "cpu"}, ValueError, "cuda:0 and cuda:1 would both go to cpu"),
        ({1.5: "cpu"}, TypeError, "not 1.5"),
        (["cuda:0"], TypeError, "must be a dict"),
    ],
)
def test_a_bad_map_is_refused_at_once(device_map, kind, text):
    options = rpc.Options()
    with pytest.raises(kind, match=text):
        options.set_device_map("w1", device_map)
    assert options.device_maps == {}
    with pytest.raises(kind, match=text):
        rpc.Options(device_maps={"w1": device_map})


@pytest.mark.parametrize("world_size", [2, None])
def test_pytorchs_options_place_tensors_in_fixed_and_dynamic_groups(world_size):
    init_method = free_url()

    def body(rank):
        devices.start()
        options = torch_rpc.TensorPipeRpcBackendOptions(init_method=init_method)
        if rank == 1:
            options.set_device_map("w0", {0: devices.COUNT - 1})
        torch_rpc.init_rpc(f"w{rank}", None, rank, world_size, options)
        if rank == 1:
            eventually(lambda: len(_worker.worker().members()) == 2)
            place, doubled = rpc.rpc_sync("w0", place_and_double, (late(VALUES),))
            assert place == f"{devices.TYPE}:{devices.COUNT - 1}"
            assert_is(doubled, VALUES * 2, FIRST)
            done.open()
        done.wait()
        rpc.shutdown()

    done = Latch()
    run_processes(2, body)

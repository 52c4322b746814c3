"""Tensors of every kind, on their way between workers."""

import os
import warnings

import pytest
import torch
from torch import nn

import gradwire
from callees import arguments, die, echo
from gradwire import rpc
from jobs import job, joiner, run_processes
from latches import Latch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# In float32 elements. They reach each of the ways in which a link carries bytes.
SIZES = [1, 1000, 30_000, 300_000, 5_000_000]
QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]


def echoed(*values):
    """All are arguments of one call."""
    return rpc.rpc_sync("w1", echo if len(values) == 1 else arguments, values)


def describe(tensor):
    return type(tensor), tensor.dtype, tensor.layout, tensor.shape, tensor.device


def stored_bytes(tensor):
    return tensor.untyped_storage().nbytes()


class Tagged(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


@job()
def test_every_dtype_keeps_its_bits(transport):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    assert len(dtypes) > 30
    for dtype in dtypes - set(QUANTIZED):
        bits = torch.randint(2 if dtype is torch.bool else 256, (6, dtype.itemsize)).byte()
        for rows in (slice(None), slice(None, None, 2)):
            back = echoed(bits.view(dtype)[rows])
            assert back.dtype == dtype
            assert back.view(torch.uint8).equal(bits[rows]), dtype


@job()
def test_strided_tensors_keep_their_values(transport):
    x, z = torch.randn(4, 6, 8), torch.randn(3, 3, dtype=torch.complex64)
    views = [x[1], x[..., 1], x[::2, 1:, ::3], x[0, 0, 0], x.unfold(2, 4, 1), x[0].diagonal()]
    empty = [torch.empty(0), torch.empty(3, 0, 2), x[:0], x[:, 6:], torch.empty(0, 1).expand(0, 5)]
    lazy = [z.conj(), z.conj().imag, z.mH, z.real, torch._efficientzerotensor(3)]
    with torch.inference_mode():
        inference = torch.ones(3)
    for tensor in [*views, *empty, *lazy, inference, torch.randn(600, 1200)[:, ::2]]:
        back = echoed(tensor)
        assert describe(back) == describe(tensor)
        assert back.tolist() == (tensor.resolve_conj().resolve_neg() + 0).tolist()


@job()
def test_memory_formats_and_expansion_are_kept(transport):
    x = torch.randn(2, 3, 4, 5)
    for tensor in (x.to(memory_format=torch.channels_last), x.mT, x[0, 0, :1].expand(1000, 5)):
        back = echoed(tensor)
        assert back.stride() == tensor.stride()
        assert back.equal(tensor)


@job()
def test_sparse_tensors_keep_their_layout(transport):
    x = torch.randn(4, 6).relu()
    repeated = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (3,))
    coordinates = [x.to_sparse(), x.to_sparse(1), (x * 0).to_sparse(), repeated]
    compressed = [x.to_sparse_csr(), x.to_sparse_csc(), x.to_sparse_bsr(2), x.to_sparse_bsc(2)]
    batched = torch.ones(2, 3, 3).to_sparse_csr()
    for tensor in [*coordinates, *compressed, batched, (x * 0).to_sparse_csr()]:
        back = echoed(tensor)
        assert describe(back) == describe(tensor)
        assert back.to_dense().equal(tensor.to_dense())
    assert [echoed(each).is_coalesced() for each in coordinates] == [True, True, True, False]


@job()
def test_quantized_tensors_keep_their_scales(transport):
    x = torch.rand(4, 8)
    tensors = [torch.quantize_per_tensor(x, 0.1, 1, dtype) for dtype in QUANTIZED]
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4])
    for zero_points in (torch.arange(4), torch.arange(4.0)):
        tensors.append(torch.quantize_per_channel(x, scales, zero_points, 0, torch.quint8))
    for tensor in [*tensors, tensors[0].T, tensors[0][1:], tensors[0][:0], tensors[5][1:3]]:
        back = echoed(tensor)
        assert (describe(back), back.qscheme()) == (describe(tensor), tensor.qscheme())
        assert back.dequantize().equal(tensor.dequantize())


@job()
def test_meta_nested_and_mkldnn_tensors_arrive(transport):
    meta = torch.empty(10**6, 10**6, dtype=torch.half, device="meta").T
    assert (describe(echoed(meta)), echoed(meta).stride()) == (describe(meta), meta.stride())
    parts = [torch.randn(2, 3), torch.randn(4, 3)]
    for layout in (torch.strided, torch.jagged):
        back = echoed(torch.nested.nested_tensor(parts, layout=layout))
        assert (back.is_nested, back.layout) == (True, layout)
        assert [part.tolist() for part in back.unbind()] == [part.tolist() for part in parts]
    if torch.backends.mkldnn.is_available():
        back = echoed(parts[0].to_mkldnn())
        assert back.is_mkldnn
        assert back.to_dense().equal(parts[0])


@job()
def test_a_sparse_meta_tensor_arrives():
    x = torch.eye(4)
    for tensor in (x.to_sparse().to("meta"), x.to_sparse_csr().to("meta")):
        assert describe(echoed(tensor)) == describe(tensor)


@job()
def test_a_view_sends_only_its_own_elements(transport):
    x = torch.zeros(1000, 1000)
    for view, elements in [(x[5], 1000), (x[:, 5], 1000), (x[5, 5], 1), (x[0].expand_as(x), 1000)]:
        assert rpc.rpc_sync("w1", stored_bytes, (view,)) == 4 * elements
        assert rpc.rpc_sync("w1", lambda each: stored_bytes(each.pop()), ({view},)) == 4 * elements


@job()
def test_one_tensor_passed_twice_arrives_as_one(transport):
    for tensor in (torch.ones(2), torch.ones(SIZES[-2]), nn.Parameter(torch.ones(2))):
        for extra in (None, {"needs pickle"}):
            first, inner, duplicate, _ = echoed(tensor, {"again": [tensor]}, tensor.clone(), extra)
            assert first is inner["again"][0]
            assert first is not duplicate


@job()
def test_the_callee_gets_the_value_as_of_the_call(transport):
    for size in SIZES:
        tensor, futures = torch.zeros(size), []
        for _ in range(6):
            futures.append(rpc.rpc_async("w1", torch.aminmax, (tensor,)))
            tensor += 1
        rref = rpc.remote("w1", torch.aminmax, (tensor,))
        tensor += 1
        results = [*(future.wait() for future in futures), rref.to_here()]
        assert [(low.item(), high.item()) for low, high in results] == [(i, i) for i in range(7)]


@job()
def test_live_weights_can_be_fetched_while_they_change(transport):
    weights = rpc.remote("w1", torch.zeros, (SIZES[-2],))
    updates = []
    for _ in range(20):
        updates.append(weights.rpc_async().add_(1))
        assert weights.to_here().shape == (SIZES[-2],)
    assert all(update.wait().max() >= 1 for update in updates)


@job()
def test_a_received_tensor_is_private_and_ordinary(transport):
    for size in [0, *SIZES]:
        rref = rpc.remote("w1", torch.ones, (size,))
        first, second = rref.to_here(), rref.to_here()
        first.add_(1)
        assert second.sum() == rref.to_here().sum() == size
        first.resize_(2 * size + 1)[size:] = 0
        assert first.sum() == 2 * size
        assert not second.is_shared()
        assert second.share_memory_().sum() == size


@job()
def test_a_forked_child_keeps_the_received_tensors_that_it_inherits():
    tensor, latch = echoed(torch.ones(SIZES[-2])), Latch()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if child == 0:
        latch.wait()
        os._exit(int(tensor.sum() != SIZES[-2]))
    del tensor
    for _ in range(20):
        echoed(torch.zeros(SIZES[-2]))
    latch.open()
    assert os.waitpid(child, 0)[1] == 0


def test_a_received_tensor_outlives_its_sender_and_the_job(transport):
    join = joiner(2, transport=transport)

    def body(rank):
        join(rank)
        if rank == 1:
            rpc.shutdown()
        tensors = [rpc.rpc_sync("w1", torch.ones, (size,)) for size in SIZES]
        with pytest.raises(gradwire.WorkerLost):
            rpc.rpc_sync("w1", die)
        rpc.shutdown()
        assert [tensor.add_(1).sum().item() for tensor in tensors] == [2 * n for n in SIZES]

    run_processes(2, body, killed=[1])


@job()
def test_thousands_of_large_tensors_can_be_held(transport):
    descriptors = len(os.listdir("/proc/self/fd"))
    held = [rpc.rpc_sync("w1", torch.full, ((70_000,), float(i))) for i in range(2000)]
    assert [(each[0].item(), each[-1].item()) for each in held] == [(i, i) for i in range(2000)]
    assert len(os.listdir("/proc/self/fd")) < descriptors + 100


@job()
def test_outside_a_context_a_tensor_arrives_as_a_fresh_leaf():
    leaf = torch.ones(2, requires_grad=True)
    for back in echoed(leaf, leaf * 2):
        assert (back.is_leaf, back.requires_grad, back.grad) == (True, True, None)
    assert not echoed(leaf.detach()).requires_grad


@job()
def test_parameters_and_subclasses_keep_their_type_and_attributes():
    x = torch.arange(3.0)
    frozen = nn.Parameter(x, requires_grad=False)
    for tensor in (nn.Parameter(x), frozen, x.as_subclass(Tagged), x.as_subclass(Slotted)):
        tensor.unit = "metre"
        back = echoed(tensor)
        assert (describe(back), back.unit) == (describe(tensor), "metre")
        assert (back.tolist(), back.requires_grad) == ([0, 1, 2], tensor.requires_grad)


@job()
def test_a_tensor_without_its_memory_is_refused():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        echoed(tensor)


@job()
def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(RuntimeError, match="inside a torch.func transform"):
        torch.vmap(echoed)(torch.ones(2, 2))

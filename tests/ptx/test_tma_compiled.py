"""Triton's own TMA code is right on a GPU, so it must be here: that ties the swizzles to `wgmma` and `ldmatrix`."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from tests import ptx
from tests.ptx import compiler
from tests.ptx.snippets import EXECUTORS

start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@pytest.fixture(params=EXECUTORS)
def launch(request, monkeypatch):
    monkeypatch.setattr(compiler, "execute", request.param)
    return ptx.launch


@triton.jit
def product(a, b, c, steps):
    row, total = tl.program_id(0) * 64, tl.zeros((64, 32), tl.float32)
    for k in range(steps):
        total = tl.dot(a.load([row, k * 64]), b.load([k * 64, 0]), total)
    c.atomic_add([row, 0], total)


def test_a_pipelined_product_with_ragged_edges(launch):
    a, b, c = torch.randint(-3, 4, (100, 296)).half(), torch.randint(-3, 4, (296, 24)).half(), torch.ones(100, 24)
    tensors = map(TensorDescriptor.from_tensor, (a, b, c), ([64, 64], [64, 32], [64, 32]))
    text = launch(product, 2, *tensors, 5).asm["ptx"]
    assert "cp.reduce.async.bulk.tensor" in text and "wgmma.wait_group.sync.aligned 1" in text
    assert torch.equal(c, a.float() @ b.float() + 1)


@gluon.jit
def successors(x, y, WAITS: gl.constexpr):
    held: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 4, 8], [1, 4, 1], [2, 1, 0])
    tile = gl.allocate_shared_memory(x.dtype, x.block_type.shape, x.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, x.block_type.nbytes)
    start_load(x, [1, -3, 16], full, tile)
    mbarrier.wait(full, 0, pred=WAITS)
    tile.store(tile.load(held) + 1)
    fence_async_shared()
    start_store(y, [0, 0, 0], tile)
    tma.store_wait(0)


def described(tensors, swizzle):
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensors[0].element_size(), rank=3)
    return [hopper.TensorDescriptor.from_tensor(tensor, [2, 16, 64], layout) for tensor in tensors]


@pytest.mark.parametrize(
    "dtype, swizzle", [(torch.int8, 0), (torch.int8, 64), (torch.float16, 32), (torch.int32, 128)], ids=str
)
def test_gluon_loads_changes_and_stores_a_box(dtype, swizzle, launch):
    x, y = torch.randint(0, 100, (3, 9, 48)).to(dtype), torch.zeros(2, 16, 64, dtype=dtype)
    launch(successors, 1, *described([x, y], swizzle), True)
    assert torch.equal(y, torch.nn.functional.pad(x[1:, :, 16:], (0, 32, 3, 4)) + 1)


def test_gluon_that_does_not_wait():
    with pytest.raises(ptx.Race, match="TMA load"):
        ptx.launch(successors, 1, *described([torch.zeros(2, 16, 64)] * 2, 128), False)


@gluon.jit
def by_inline_ptx(x, y, PTX: gl.constexpr):
    i = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    tile = gl.allocate_shared_memory(gl.int32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    tile.store(gl.zeros([64], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    gl.store(y + i, gl.inline_asm_elementwise(PTX, "=r,r", [i], gl.int32, is_pure=False, pack=1))


@pytest.mark.parametrize("rank", [1, 5])
def test_a_descriptor_that_only_inline_ptx_uses(rank, launch):
    text = f"""{{ .reg .pred p, done; .reg .b64 map; .reg .b32 at; bar.sync 0; setp.eq.u32 p, $1, 0;
        mov.b64 map, by_inline_ptx_param_0; cvta.param.u64 map, map; mov.u32 at, global_smem;
        @p mbarrier.init.shared::cta.b64 [at+128], 1; fence.proxy.async; bar.sync 0;
        @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [at+128], 128;
        @p cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes
            [at], [map, {{4{", 0" * (rank - 1)}}}], [at+128];
        W: mbarrier.try_wait.parity.shared::cta.b64 done, [at+128], 0; @!done bra W;
        mad.lo.u32 at, $1, 4, at; ld.shared.b32 $0, [at]; }}"""
    ones, y = [1] * (rank - 1), torch.empty(32, dtype=torch.int32)
    x, layout = torch.arange(64, dtype=torch.int32).reshape(*ones, 64), gl.NVMMASharedLayout(0, 32, rank=rank)
    launch(by_inline_ptx, 1, hopper.TensorDescriptor.from_tensor(x, [*ones, 32], layout), y, text, num_warps=1)
    assert y.tolist() == [*range(4, 36)]

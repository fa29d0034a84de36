"""Triton's own `wgmma` code is right on a GPU, so it must be here: that fixes the meaning of the descriptors."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from tests.ptx import compiler
from tests.ptx.snippets import EXECUTORS

F16, BF16, F32, I8, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=EXECUTORS)
def with_wgmma(request, monkeypatch):
    monkeypatch.setattr(compiler, "execute", request.param)
    monkeypatch.setattr(compiler, "_is_avoided", lambda ttgir: False)


@triton.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr, FORM: tl.constexpr):
    """The bits of `FORM`: A is M-major, B is K-major, and A is computed, which keeps it in registers."""
    i, j, total = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.zeros((M, N), c.dtype.element_ty)
    for step in range(STEPS):
        k = step * K + tl.arange(0, K)
        x = tl.load(a + (i + k[None, :] * M if FORM & 1 else i * K * STEPS + k[None, :]))
        y = tl.load(b + (k[:, None] + j * K * STEPS if FORM & 2 else k[:, None] * N + j))
        if FORM & 4:
            x = (x.to(tl.float32) * 2).to(x.dtype)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(c + i * N + j, total)


def check(dtype, total, m, n, k, steps, form, warps):
    """Returns the PTX."""
    a, b, c = torch.randint(-3, 4, (m, k * steps)), torch.randint(-3, 4, (k * steps, n)), torch.empty(m, n, dtype=total)
    x, y = (a.T if form & 1 else a).contiguous().to(dtype), (b.T if form & 2 else b).contiguous().to(dtype)
    source, options, args = compiler.specialized(product, x, y, c, m, n, k, steps, form, num_warps=warps)
    compiled = compiler.Compiled(source, options, 90)
    compiled.launch(1, args)
    assert torch.equal(c.long(), a @ b * (2 if form & 4 else 1))
    return compiled.asm["ptx"]


@pytest.mark.parametrize(
    "dtype, total, m, n, k, steps, form, warps",
    [
        (F16, F32, 64, 16, 16, 1, 0, 4),
        (F16, F16, 64, 32, 32, 1, 0, 4),  # With more steps, ptxas drops some.
        (F16, F32, 64, 32, 32, 3, 0, 4),
        (BF16, F32, 128, 128, 64, 3, 1, 8),
        (F16, F32, 64, 32, 128, 1, 2, 4),
        (F16, F32, 64, 64, 32, 1, 4, 4),
        (F32, F32, 64, 16, 16, 1, 2, 4),
        (E4M3, F32, 64, 16, 64, 1, 2, 4),
        (E5M2, F32, 64, 16, 32, 1, 6, 4),
        (I8, I32, 64, 32, 128, 1, 2, 4),
    ],
    ids=str,
)
def test_a_product(dtype, total, m, n, k, steps, form, warps, with_wgmma):
    assert "wgmma.mma_async" in check(dtype, total, m, n, k, steps, form, warps)


@gluon.jit
def laid_out(a, b, c, SWIZZLE: gl.constexpr, TURNED: gl.constexpr):
    """A is 64 by 64, and B 64 by 128."""
    held: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    i, j = gl.arange(0, 64, gl.SliceLayout(1, held))[:, None], gl.arange(0, 128, gl.SliceLayout(0, held))[None, :]
    k = gl.arange(0, 64, gl.SliceLayout(0, held))[None, :]
    of_a: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16, rank=2, transposed=TURNED)
    of_b: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16, rank=2, transposed=not TURNED)
    x = gl.allocate_shared_memory(gl.float16, [64, 64], of_a, gl.load(a + i * 64 + k))
    y = gl.allocate_shared_memory(gl.float16, [64, 128], of_b, gl.load(b + i * 128 + j))
    hopper.fence_async_shared()
    gl.store(c + i * 128 + j, hopper.warpgroup_mma(x, y, gl.zeros([64, 128], gl.float32, held)))


@pytest.mark.parametrize("turned", [False, True], ids=["K-major", "MN-major"])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_each_layout(swizzle, turned, with_wgmma):
    a, b, c = torch.randint(-3, 4, (64, 64)), torch.randint(-3, 4, (64, 128)), torch.empty(64, 128)
    assert "wgmma.mma_async" in compiler.launch(laid_out, 1, a.half(), b.half(), c, swizzle, turned).asm["ptx"]
    assert torch.equal(c.long(), a @ b)

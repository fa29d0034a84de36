"""Types that Triton lacks convert as the number formats define, and 4-bit tensors stay packed."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.functional import pad

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tl2triton.hardware.target import TARGETS
from tl2triton.ir.stmt import Atomic
from tl2triton.passes.context import Facts
from tl2triton.passes.subbyte.unpack import unpack_subbyte
from tl2triton.runtime.kernel import Kernel

FLOATS = ["float4_e2m1fn", "float8_e8m0fnu", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"]


def packed(codes, dtype="int4"):
    pairs = (codes[..., ::2] & 15 | (codes[..., 1::2] & 15) << 4).to(torch.uint8)
    return pairs.view(torch.float4_e2m1fn_x2 if dtype == "float4_e2m1fn" else torch.int8)


def all_values(dtype):
    codes = np.arange(16 if dtype == "float4_e2m1fn" else 256, dtype=np.uint8)
    return torch.from_numpy(codes.view(getattr(ml_dtypes, dtype)).astype(np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_value_and_each_midpoint_rounds_as_the_format_does(dtype):
    exact = all_values(dtype)
    ordered = exact[exact.isfinite()].sort().values
    middle = ordered[1:] / 2 + ordered[:-1] / 2
    beside = [middle.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    x = torch.cat([exact, middle, *beside, torch.tensor([0, 1e-42, 3e38, -3e38, torch.inf, -torch.inf])])
    n = len(x)

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            held = T.alloc_fragment((n,), dtype)
            T.copy(X, held)
            T.copy(held, Y)

    y = torch.zeros(n)
    rewritten(unpack_subbyte, main, x, y, facts=Facts(TARGETS["sm_80"]), tolerance=0)
    torch.testing.assert_close(y[: len(exact)], exact, rtol=0, atol=0, equal_nan=True)


def test_e8m0_scales_are_read_and_written_as_exponents():
    @T.prim_func
    def main(X: T.Tensor((256,), "float8_e8m0fnu"), Y: T.Tensor((256,), "float8_e8m0fnu")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Y[i] = T.cast(X[i], "float32") * 0.75

    x, y = (codes.byte().view(torch.float8_e8m0fnu) for codes in (torch.arange(256), torch.zeros(256)))
    rewritten(unpack_subbyte, main, x, y)
    assert torch.equal(y.view(torch.uint8), x.view(torch.uint8))


def shifted_copy(dtype, rows, width, start, count):
    @T.prim_func
    def main(X: T.Tensor((rows, width), dtype), Y: T.Tensor((rows, width), dtype)):
        with T.Kernel(rows) as row:
            tile = T.alloc_shared((count,), dtype)
            T.copy(X[row, 2 * start], tile)
            T.copy(tile, Y[row, start])

    return main


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
@pytest.mark.parametrize("start, count, in_pairs", [(2, 16, True), (4, 24, True), (3, 16, False), (2, 7, False)])
def test_a_store_of_4_bit_elements_leaves_its_neighbours(dtype, start, count, in_pairs):
    x, y = torch.randint(0, 16, (2, 2, 24))
    result, expected = packed(y, dtype), y.clone()
    after = rewritten(unpack_subbyte, shifted_copy(dtype, 2, 24, start, count), packed(x, dtype), result)
    length = min(count, 24 - start)
    expected[:, start : start + length] = torch.cat([x, torch.zeros_like(x)], 1)[:, 2 * start :][:, :length]
    assert torch.equal(result.view(torch.int8), packed(expected))
    assert bool(after.all(Atomic)) != in_pairs


def test_rows_of_odd_length_and_a_safe_value():
    @T.prim_func
    def main(X: T.Tensor((4, 6), "int4"), Y: T.Tensor((4, 8), "int32"), Z: T.Tensor((8, 4), "int32")):
        with T.Kernel(1):
            T.annotate_safe_value({X: -3})
            odd = T.reshape(X, (8, 3))
            for i, j in T.Parallel(4, 8):
                Y[i, j] = X[i, j]
                Z[j, i] = odd[j, i]

    x, y, z = torch.randint(-8, 8, (4, 6)), torch.zeros(4, 8).int(), torch.zeros(8, 4).int()
    rewritten(unpack_subbyte, main, packed(x), y, z)
    assert torch.equal(y, pad(x, (0, 2), value=-3).int())
    assert torch.equal(z, pad(x.view(8, 3), (0, 1), value=-3).int())


def test_bytes_on_chip_viewed_as_4_bit_floats():
    @T.prim_func
    def main(X: T.Tensor((2, 16), "uint8"), Y: T.Tensor((2, 32), "float32"), Z: T.Tensor((2, 16), "uint8")):
        with T.Kernel(1):
            held = T.alloc_shared((2, 16), "uint8")
            codes = T.view(held, (2, 32), "float4_e2m1fn")
            T.copy(X, held)
            T.copy(codes, Y)
            codes[1, 3] = 6
            T.copy(held, Z)

    codes, y, z = torch.randint(0, 16, (2, 32)), torch.zeros(2, 32), torch.zeros(2, 16).byte()
    rewritten(unpack_subbyte, main, packed(codes).view(torch.uint8), y, z)
    assert torch.equal(y, all_values("float4_e2m1fn")[codes])
    codes[1, 3] = 7
    assert torch.equal(z, packed(codes).view(torch.uint8))


def test_a_product_of_8_bit_floats_on_a_device_without_them():
    @T.prim_func
    def main(A: T.Tensor((16, 32), "float8_e4m3fn"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((16, 32), "float8_e4m3fn"), T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, c = whole_numbers(16, 32) / 64, torch.zeros(16, 16)
    kernel = Kernel(main, target="sm_80")
    kernel(a.to(torch.float8_e4m3fn), c)
    assert torch.equal(c, a @ a.T)
    assert "mma" in kernel.build().instructions


def test_threads_write_whole_bytes():
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int4")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for e in T.vectorized(8):
                Y[t * 8 + e] = X[t * 8 + e]

    x, y = torch.randint(-8, 8, (256,)).int(), torch.zeros(128, dtype=torch.int8)
    assert not rewritten(unpack_subbyte, main, x, y).all(Atomic)
    assert torch.equal(y, packed(x))


def test_a_product_of_4_bit_integers():
    @T.prim_func
    def main(A: T.Tensor((16, 64), "int4"), B: T.Tensor((16, 64), "int4"), C: T.Tensor((16, 16), "int32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((16, 64), "int4"), T.alloc_shared((16, 64), "int4")
            c = T.alloc_fragment((16, 16), "int32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, b, c = *whole_numbers(2, 16, 64, dtype=torch.int32), torch.zeros(16, 16, dtype=torch.int32)
    rewritten(unpack_subbyte, main, packed(a), packed(b), c)
    assert torch.equal(c, a @ b.T)

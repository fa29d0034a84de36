"""Buffers are cut at constant slices and at powers of two, and what runs over them is split to match."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tl2triton.ir.stmt import Gemm, Parallel
from tl2triton.passes.buffers.split import split_buffers
from tl2triton.passes.canonicalize.trim import trim_loops

f16, f32 = "float16", "float32"


def cut(program, *args):
    return rewritten(split_buffers, program, *args)


@pytest.mark.parametrize(
    "shape, products",
    [
        ((16, 16, 576), [(16, 16, 512), (16, 16, 64)]),
        ((16, 96, 16), [(16, 64, 16), (16, 32, 16)]),
        ((192, 16, 75), [(128, 16, 64), (128, 16, 11), (64, 16, 64), (64, 16, 11)]),
        ((96, 112, 48), [(96, 112, 48)]),
    ],
)
def test_long_sides_of_a_product_become_powers_of_two(shape, products):
    m, n, k = shape

    @T.prim_func
    def main(A: T.Tensor((m, 2 * k), f16), B: T.Tensor((n, 2 * k), f16), C: T.Tensor((m, n), f32)):
        with T.Kernel(1):
            a, b, c = T.alloc_shared((m, k), f16), T.alloc_shared((n, k), f16), T.alloc_fragment((m, n), f32)
            for step in T.Pipelined(2):
                T.copy(A[0, step * k], a)
                T.copy(B[0, step * k], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=step == 0)
            T.copy(c, C)

    a, b, c = whole_numbers(m, 2 * k), whole_numbers(n, 2 * k), torch.zeros(m, n)
    result = cut(main, a.half(), b.half(), c)
    assert torch.equal(c, a @ b.T)
    assert [(*gemm.c.extents, gemm.a.extents[1]) for gemm in result.all(Gemm)] == products


def test_packed_weights_and_their_scales_follow_the_cut():
    @T.prim_func
    def main(A: T.Tensor((16, 192), f16), W: T.Tensor((16, 96), "uint8"), C: T.Tensor((16, 16), f32)):
        with T.Kernel(1):
            a, w = T.alloc_shared((16, 192), f16), T.alloc_fragment((16, 192), f16)
            packed, c = T.alloc_shared((16, 96), "uint8"), T.alloc_fragment((16, 16), f32)
            code = T.alloc_var("int32")
            T.copy(A, a)
            T.copy(W, packed)
            for i, j in T.Parallel(16, 192):
                if j != 130:
                    code = packed[i, j // 2] >> (j % 2 * 4)
                w[i, j] = T.if_then_else(j != 130, code & 15, 0)
            T.gemm(a, w, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    args = whole_numbers(16, 192).half(), torch.randint(0, 256, (16, 96)).byte(), torch.zeros(16, 16)
    tiles = cut(main, *args).tiles
    assert (tiles["packed_0"], tiles["packed_1"]) == ((16, 64), (16, 32))


def halves(use):
    @T.prim_func
    def main(X: T.Tensor((8, 96), f32), Y: T.Tensor((8, 96), f32), Z: T.Tensor((8,), f32)):
        with T.Kernel(1):
            x, z = T.alloc_shared((8, 96), f32), T.alloc_fragment((8,), f32)
            T.copy(X[:, 32:], x[:, :64])
            T.copy(X[:, :32], x[:, 64:])
            T.fill(z, 2)
            use(x, z)
            T.copy(x, Y)
            T.copy(z, Z)

    return cut(main, whole_numbers(8, 96), torch.zeros(8, 96), torch.zeros(8))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, z: T.reduce_sum(x, z),
        lambda x, z: T.reduce_sum(x, z, clear=False),
        lambda x, z: T.reduce_absmax(x, z),
        lambda x, z: T.cumsum(x, dim=0),
    ],
)
def test_reductions_and_scans_are_split(use):
    result = halves(use)
    assert result.tiles == {"x_0": (8, 64), "x_1": (8, 32), "z": (8,)}
    assert [note.decision for note in result.notes if note.subject == "x"] == ["pieces of 8 x (64 + 32)"]


@T.macro
def gathered(x, z):
    for i in T.Parallel(8):
        z[i] = x[i, i * 13]


@pytest.mark.parametrize("use", [gathered, lambda x, z: T.cumsum(x, dim=1)])
def test_what_runs_across_a_cut_keeps_the_buffer_whole(use):
    assert halves(use).tiles["x"] == (8, 96)


def test_a_slice_after_a_loop_does_not_split_its_product():
    @T.prim_func
    def main(A: T.Tensor((16, 32), f16), B: T.Tensor((32, 128), f16), C: T.Tensor((16, 64), f32)):
        with T.Kernel(1):
            a, b, c = T.alloc_shared((16, 16), f16), T.alloc_shared((16, 128), f16), T.alloc_fragment((16, 128), f32)
            T.clear(c)
            for k in T.Pipelined(2):
                T.copy(A[0, k * 16], a)
                T.copy(B[k * 16, 0], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(16, 64):
                C[i, j] = c[i, j] * c[i, j + 64]

    result = cut(main, whole_numbers(16, 32).half(), whole_numbers(32, 128).half(), torch.zeros(16, 64))
    assert len(result.all(Gemm)) == 1


@pytest.mark.parametrize("width, products", [(32, 1), (128, 2)])
def test_halves_of_a_result_do_not_make_products_narrow(width, products):
    @T.prim_func
    def main(A: T.Tensor((16, 16), f16), B: T.Tensor((16, width), f16), C: T.Tensor((16, width // 2), f32)):
        with T.Kernel(1):
            a, b = T.alloc_shared((16, 16), f16), T.alloc_shared((16, width), f16)
            c = T.alloc_fragment((16, width), f32)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            for i, j in T.Parallel(16, width // 2):
                C[i, j] = c[i, j] * c[i, j + width // 2]

    result = cut(main, whole_numbers(16, 16).half(), whole_numbers(16, width).half(), torch.zeros(16, width // 2))
    assert len(result.all(Gemm)) == products


def test_a_loop_ends_where_its_guard_does():
    @T.prim_func
    def main(X: T.Tensor((32, 40), f32), Y: T.Tensor((32, 40), f32), n: T.int32):
        with T.Kernel(1):
            for i, j in T.Parallel(32, 40):
                if 2 * i <= 12 and j < n:
                    Y[i, j] = X[i, j]

    y = torch.zeros(32, 40)
    (loop,) = rewritten(trim_loops, main, torch.ones(32, 40), y, 16).all(Parallel)
    assert [extent.value for extent in loop.extents] == [7, 40]
    assert y.sum() == y[:7, :16].sum() == 7 * 16


def test_a_wide_load_is_not_split_into_elements():
    @T.prim_func
    def main(X: T.Tensor((64, 4), f32), Y: T.Tensor((64,), f32)):
        with T.Kernel(1):
            x = T.alloc_fragment((64, 4), f32)
            T.copy(X, x)
            for i in T.Parallel(64):
                Y[i] = x[i, 0] * x[i, 1] - x[i, 2] * x[i, 3]

    assert cut(main, whole_numbers(64, 4), torch.zeros(64)).tiles == {"x": (64, 4)}

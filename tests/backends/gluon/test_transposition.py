"""Products of which wgmma can take only the transpose."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.gluon import calls, check
from tests.rewrites import whole_numbers


def product(M, N, dtype, threads=128):
    @T.prim_func
    def main(A: T.Tensor((M, 96), dtype), B: T.Tensor((96, N), dtype), C: T.Tensor((M, N), "float32")):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((M, 32), dtype), T.alloc_shared((32, N), dtype)
            sums, top = T.alloc_fragment((M, N), "float32"), T.alloc_fragment((M,), "float32")
            T.clear(sums)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, sums)
            T.reduce_max(sums, top, dim=1)
            for i, j in T.Parallel(M, N):
                C[i, j] = sums[i, j] - top[i] + j

    return main


@pytest.mark.parametrize(
    ("M", "N", "dtype", "is_transposed"),
    [(32, 128, "float16", True), (48, 64, "bfloat16", True), (64, 64, "float32", True), (16, 64, "float16", False)],
)
def test_a_short_product_or_one_with_the_wrong_major_axis_is_transposed(M, N, dtype, is_transposed):
    a, b = (whole_numbers(*shape, dtype=getattr(torch, dtype)) for shape in ((M, 96), (96, N)))
    kernel = check(product(M, N, dtype), a, b, out_idx=[2], ahead="last")
    assert ("its product is transposed" in kernel.explain()) == bool(calls(kernel, r"wgmma\w+")) == is_transposed

"""Files to translate, and their inputs."""

import math

import torch

from tests.support import DEVICE


def ramp(*shape):
    return (torch.arange(math.prod(shape), device=DEVICE) % 23 - 11.0).view(shape)


SCALE = """
@tilelang.jit(out_idx=[-1])
def scale(n, factor=2, block=32, negate=False, dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=32) as b:
            tile = T.alloc_fragment((block,), dtype)
            T.copy(X[b * block], tile)
            if negate:
                for i in T.Parallel(block):
                    tile[i] = -tile[i]
            for i in T.Parallel(block):
                Y[b * block + i] = tile[i] * factor

    return main
"""

MATMUL = """
@tilelang.jit(out_idx=[-1])
def matmul(M, N, K, block_M=32, block_N=32, block_K=16, num_stages=2):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            a, b = T.alloc_shared((block_M, block_K), "float16"), T.alloc_shared((block_K, block_N), "float16")
            acc = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=num_stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[by * block_M, bx * block_N])

    return main
"""

SOFTMAX = '''
ROWS = 4


@T.macro
def normalize(tile, total, width):
    """Makes each row sum to one."""
    T.reduce_sum(tile, total, dim=1)
    # No row is all zeros.
    for i, j in T.Parallel(ROWS, width):
        tile[i, j] /= total[i]


@tilelang.jit(out_idx=[-1])
def twice_kernel(height, width):
    """Normalizes, sharpens, and normalizes again."""
    sharpness = 1.5 / width

    @T.prim_func
    def kernel(X: T.Tensor((height, width), "float32"), Y: T.Tensor((height, width), "float32")):
        """A block has whole rows."""
        with T.Kernel(T.ceildiv(height, ROWS), threads=32) as b:
            # Registers for the rows.
            tile, total = T.alloc_fragment((ROWS, width), "float32"), T.alloc_fragment((ROWS,), "float32")
            T.copy(X[b * ROWS, 0], tile)  # read once  # noqa: E501
            normalize(tile, total, width)
            # T.fill(tile, 1)
            for i, j in T.Parallel(ROWS, width):
                tile[i, j] = T.exp(tile[i, j] * sharpness)
            normalize(tile, total, width)
            T.copy(tile, Y[b * ROWS, 0])

    return kernel
'''

COUNT = """
@tilelang.jit
def count(n, block=32):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Total: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=32) as b:
            for i in T.Parallel(block):
                Total[b * block + i] += X[b * block + i]

    return main
"""

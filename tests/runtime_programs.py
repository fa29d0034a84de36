"""Small programs for the tests of calling, launching and storing."""

import torch

import tl2triton.language as T
from tests.support import DEVICE


def numbers(*shape, dtype=torch.float32, device=DEVICE):
    """Small integers, whose sums and products are exact in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def instructions(built):
    """A build's PTX without its comments and directives, which name files."""
    lines = (line.partition("//")[0].strip() for line in built.ptx.splitlines())
    return [line for line in lines if line.endswith(";")]


def scale(factor=2, dtype="float32"):
    n = T.dynamic("n")

    @T.prim_func
    def scale(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 1024), threads=128) as block:
            for i in T.Parallel(1024):
                Y[block * 1024 + i] = X[block * 1024 + i] * factor

    return scale


def matmul(M=64, N=64, K=128, block_K=32, dtype="float16"):
    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=128) as (bx, by):
            a = T.alloc_shared((64, block_K), dtype)
            b = T.alloc_shared((block_K, 64), dtype)
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                T.copy(A[by * 64, k * block_K], a)
                T.copy(B[k * block_K, bx * 64], b)
                T.gemm(a, b, c)
            T.copy(c, C[by * 64, bx * 64])

    return matmul


def matmul_inputs(M=64, N=64, K=128, device=DEVICE):
    return numbers(M, K, dtype=torch.float16, device=device), numbers(K, N, dtype=torch.float16, device=device)


def product(a, b):
    return a.float() @ b.float()


def echo(dtype):
    """Stores its scalar argument."""

    @T.prim_func
    def echo(value: T.dtype(dtype), Y: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=32):
            Y[0] = value

    return echo


def shuffle_rows():
    """Scatters by exchanges in shared memory, which only scratch can hold."""
    n = T.dynamic("n")

    @T.prim_func
    def shuffle_rows(X: T.Tensor((n, 32), "float32"), Where: T.Tensor((32,), "int32"), Y: T.Tensor((n, 32), "float32")):
        with T.Kernel(n, threads=32) as row:
            held = T.alloc_shared((32,), "float32")
            for i in T.Parallel(32):
                T.atomic_store(held[Where[i]], X[row, i])
            T.copy(held, Y[row, :])

    return shuffle_rows


def rotate(n=4):
    @T.prim_func
    def rotate(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=32) as block:
            X[block] = block
            T.sync_grid()
            Y[block] = X[(block + 1) % n]

    return rotate

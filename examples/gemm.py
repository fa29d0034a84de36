"""Matrix product, C = A @ B. Sizes need not be multiples of the tile, and may be left to run time."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def gemm(M, N, K, block_M=128, block_N=128, block_K=32, stages=3, threads=128, dtype="float16"):
    """A size given as None is read from the tensors of each call."""
    M = T.dynamic("M") if M is None else M
    N = T.dynamic("N") if N is None else N
    K = T.dynamic("K") if K is None else K

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            c = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.use_swizzle(8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, acc)
            T.copy(acc, c)
            T.copy(c, C[by * block_M, bx * block_N])

    return matmul


def inputs(M, N, K, device, dtype="float16"):
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in ((M, K), (K, N))]


def reference(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kernel = gemm(None, 256, 128)
    for rows in (128, 77):
        a, b = inputs(rows, 256, 128, device)
        torch.testing.assert_close(kernel(a, b), reference(a, b), rtol=1e-2, atol=1e-2)
    print("gemm matches PyTorch")


if __name__ == "__main__":
    main()

"""Matrix product for a small output and a long K: several blocks share each output tile and add into it."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def gemm_split_k(M, N, K, splits=4, block_M=128, block_N=128, block_K=32, stages=3, threads=128, dtype="float16"):
    steps = tilelang.cdiv(K, splits * block_K)

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, 128), T.ceildiv(M, 32), threads=128) as (bx, by):
            for i, j in T.Parallel(32, 128):
                C[by * 32 + i, bx * 128 + j] = 0

        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=threads) as (bx, by, split):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[by * block_M, (split * steps + k) * block_K], a)
                T.copy(B[(split * steps + k) * block_K, bx * block_N], b)
                T.gemm(a, b, acc)
            T.atomic_add(C[by * block_M, bx * block_N], acc)

    return matmul


def inputs(M, N, K, device, dtype="float16"):
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in ((M, K), (K, N))]


def reference(a, b):
    return a.float() @ b.float()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = inputs(100, 128, 512, device)
    torch.testing.assert_close(gemm_split_k(100, 128, 512)(a, b), reference(a, b), rtol=1e-3, atol=1e-3)
    print("gemm_split_k matches PyTorch")


if __name__ == "__main__":
    main()

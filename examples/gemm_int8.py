"""Integer matrix product, C = A @ B.T, from int8 to int32. Tensor cores want K innermost in both operands."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def gemm_int8(M, N, K, block_M=128, block_N=128, block_K=64, stages=3, threads=128):
    @T.prim_func
    def matmul(A: T.Tensor((M, K), "int8"), B: T.Tensor((N, K), "int8"), C: T.Tensor((M, N), "int32")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "int8")
            b = T.alloc_shared((block_N, block_K), "int8")
            acc = T.alloc_fragment((block_M, block_N), "int32")

            T.use_swizzle(8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[by * block_M, bx * block_N])

    return matmul


def inputs(M, N, K, device):
    return [torch.randint(-128, 128, (rows, K), device=device, dtype=torch.int8) for rows in (M, N)]


def reference(a, b):
    return (a.double() @ b.double().T).int()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = inputs(200, 256, 192, device)
    torch.testing.assert_close(gemm_int8(200, 256, 192)(a, b), reference(a, b))
    print("gemm_int8 matches PyTorch")


if __name__ == "__main__":
    main()

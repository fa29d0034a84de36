"""fp8 matrix product with block scales, C = A @ B.T: one scale for 1x128 values of A, one for 128x128 of B."""

import tilelang
import tilelang.language as T
import torch

GROUP = 128


@tilelang.jit(out_idx=[-1])
def gemm_fp8(M, N, K, block_M=64, block_N=128, stages=4, threads=128):
    assert GROUP % block_N == 0, "a tile of B must have one scale"
    groups = tilelang.cdiv(K, GROUP)

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), "float8_e4m3fn"),
        B: T.Tensor((N, K), "float8_e4m3fn"),
        ScaleA: T.Tensor((M, groups), "float32"),
        ScaleB: T.Tensor((tilelang.cdiv(N, GROUP), groups), "float32"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, GROUP), "float8_e4m3fn")
            b = T.alloc_shared((block_N, GROUP), "float8_e4m3fn")
            c = T.alloc_shared((block_M, block_N), "bfloat16")
            part = T.alloc_fragment((block_M, block_N), "float32")
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.use_swizzle(10)
            T.clear(acc)
            for k in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * block_M, k * GROUP], a)
                T.copy(B[bx * block_N, k * GROUP], b)
                scale_b = ScaleB[bx * block_N // GROUP, k]
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    acc[i, j] += part[i, j] * (ScaleA[by * block_M + i, k] * scale_b)
            T.copy(acc, c)
            T.copy(c, C[by * block_M, bx * block_N])

    return matmul


def inputs(M, N, K, device):
    a, b = (torch.randn(rows, K, device=device).to(torch.float8_e4m3fn) for rows in (M, N))
    scales = [torch.rand(rows, tilelang.cdiv(K, GROUP), device=device) for rows in (M, tilelang.cdiv(N, GROUP))]
    return a, b, *scales


def reference(a, b, scale_a, scale_b):
    N, K = b.shape
    scale_a = scale_a.repeat_interleave(GROUP, 1)[:, :K]
    scale_b = scale_b.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:N, :K]
    return ((a.float() * scale_a) @ (b.float() * scale_b).T).bfloat16()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    args = inputs(100, 256, 256, device)
    torch.testing.assert_close(gemm_fp8(100, 256, 256)(*args), reference(*args), rtol=1e-2, atol=2e-2)
    print("gemm_fp8 matches PyTorch")


if __name__ == "__main__":
    main()

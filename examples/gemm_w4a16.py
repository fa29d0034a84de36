"""C = A @ W.T with 4-bit weights, two to a byte, each run of 128 along K sharing a scale.

The kernel computes the transposed tile, so that the unpacked weights are the left operand, which
tensor cores take straight from registers.
"""

import tilelang
import tilelang.language as T
import torch

GROUP = 128


@tilelang.jit(out_idx=[-1])
def gemm_w4a16(M, N, K, block_M=128, block_N=128, block_K=128, stages=2, threads=256, dtype="float16"):
    assert K % GROUP == 0 and GROUP % block_K == 0, "a step must have one scale for each row of W"

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K // 2), "uint8"),
        Scale: T.Tensor((K // GROUP, N), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            w_shared = T.alloc_shared((block_N, block_K // 2), "uint8")
            c = T.alloc_shared((block_M, block_N), dtype)
            packed = T.alloc_fragment((block_N, block_K // 2), "uint8")
            scale = T.alloc_fragment((block_N,), dtype)
            w = T.alloc_fragment((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_N, block_M), "float32")

            T.annotate_layout({w_shared: tilelang.layout.make_swizzled_layout(w_shared)})
            T.clear(acc)
            for k in T.Pipelined(K // block_K, num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(W[bx * block_N, k * (block_K // 2)], w_shared)
                T.copy(Scale[k * block_K // GROUP, bx * block_N], scale)
                T.copy(w_shared, packed)
                for i, j in T.Parallel(block_N, block_K):
                    nibble = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4)) & 15
                    w[i, j] = T.cast(nibble - 8, dtype) * scale[i]
                T.gemm(w, a, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(block_N, block_M):
                c[j, i] = acc[i, j]
            T.copy(c, C[by * block_M, bx * block_N])

    return matmul


def inputs(M, N, K, device, dtype="float16"):
    a = torch.randn(M, K, device=device, dtype=getattr(torch, dtype))
    w = torch.randint(0, 256, (N, K // 2), device=device, dtype=torch.uint8)
    return a, w, torch.rand(K // GROUP, N, device=device, dtype=a.dtype) / 8


def reference(a, w, scale):
    nibbles = torch.stack([w & 15, w >> 4], dim=-1).flatten(1)
    weights = (nibbles.to(a.dtype) - 8) * scale.T.repeat_interleave(GROUP, 1)
    return (a.float() @ weights.float().T).to(a.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    args = inputs(16, 128, 256, device)
    kernel = gemm_w4a16(16, 128, 256, block_M=16, block_N=64, threads=128)
    torch.testing.assert_close(kernel(*args), reference(*args), rtol=1e-2, atol=1e-2)
    print("gemm_w4a16 matches PyTorch")


if __name__ == "__main__":
    main()

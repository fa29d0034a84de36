"""Grouped matrix product, as in a mixture of experts: each run of rows of A meets its own matrix in B."""

import itertools

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def gemm_grouped(sizes, N, K, block_M=64, block_N=128, block_K=64, stages=2, threads=256, dtype="float16"):
    """(a, b, offsets) -> c. Group g has sizes[g] rows, which start at offsets[g]."""
    M, groups = sum(sizes), len(sizes)
    row_blocks = sum(tilelang.cdiv(size, block_M) for size in sizes)

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((groups, K, N), dtype),
        Offsets: T.Tensor((groups + 1,), "int32"),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(row_blocks, T.ceildiv(N, block_N), threads=threads) as (m, n):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            group = T.alloc_var("int32")
            row = T.alloc_var("int32")
            blocks_before = T.alloc_var("int32")

            # This block belongs to the last group that starts at or before it.
            group = 0
            row = 0
            blocks_before = 0
            for g in T.serial(groups):
                group = T.if_then_else(blocks_before <= m, g, group)
                row = T.if_then_else(blocks_before <= m, Offsets[g] + (m - blocks_before) * block_M, row)
                blocks_before += T.ceildiv(Offsets[g + 1] - Offsets[g], block_M)
            first, end = row, Offsets[group + 1]

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[first, k * block_K], a)
                T.copy(B[group, k * block_K, n * block_N], b)
                T.gemm(a, b, acc)
            for i, j in T.Parallel(block_M, block_N):
                if first + i < end:
                    C[first + i, n * block_N + j] = acc[i, j]

    return matmul


def inputs(sizes, N, K, device, dtype="float16"):
    a = torch.randn(sum(sizes), K, device=device, dtype=getattr(torch, dtype))
    b = torch.randn(len(sizes), K, N, device=device, dtype=a.dtype)
    return a, b, torch.tensor([0, *itertools.accumulate(sizes)], device=device, dtype=torch.int32)


def reference(a, b, offsets):
    runs = a.float().split(offsets.diff().tolist())
    return torch.cat([rows @ matrix.float() for rows, matrix in zip(runs, b, strict=True)]).to(a.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (70, 0, 64, 5)
    args = inputs(sizes, 128, 128, device)
    torch.testing.assert_close(gemm_grouped(sizes, 128, 128)(*args), reference(*args), rtol=1e-2, atol=1e-2)
    print("gemm_grouped matches PyTorch")


if __name__ == "__main__":
    main()

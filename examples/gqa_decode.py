"""One decoding step of grouped-query attention. The cache is cut into splits, which a second kernel merges."""

import math

import tilelang
import tilelang.language as T
import torch

PASS_CONFIGS = {
    tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True,
    tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True,
}


@tilelang.jit(out_idx=[3, 4, 5], pass_configs=PASS_CONFIGS)
def gqa_decode(
    batch, seq, heads, kv_heads, dim, splits=8, block_H=64, block_N=128, stages=2, threads=128, dtype="float16"
):
    """(q, k, v) -> (out, and two workspaces)."""
    group = heads // kv_heads
    assert group <= block_H, "the heads that share a cache must fit in one tile"
    steps = tilelang.cdiv(seq, splits * block_N)
    splits = tilelang.cdiv(seq, steps * block_N)  # so that none is empty
    scale = dim**-0.5 * math.log2(math.e)

    @T.prim_func
    def decode(
        Q: T.Tensor((batch, heads, dim), dtype),
        K: T.Tensor((batch, seq, kv_heads, dim), dtype),
        V: T.Tensor((batch, seq, kv_heads, dim), dtype),
        Out: T.Tensor((batch, heads, dim), dtype),
        Parts: T.Tensor((batch, heads, splits, dim), "float32"),
        Lse: T.Tensor((batch, heads, splits), "float32"),
    ):
        with T.Kernel(kv_heads, splits, batch, threads=threads) as (g, split, b):
            q = T.alloc_shared((block_H, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_H, block_N), "float32")
            weights = T.alloc_fragment((block_H, block_N), dtype)
            acc = T.alloc_fragment((block_H, dim), "float32")
            top = T.alloc_fragment((block_H,), "float32")
            old_top = T.alloc_fragment((block_H,), "float32")
            fade = T.alloc_fragment((block_H,), "float32")
            part = T.alloc_fragment((block_H,), "float32")
            total = T.alloc_fragment((block_H,), "float32")

            # Rows past the group only fill the tensor cores' tile; their results are dropped.
            T.copy(Q[b, g * group : g * group + block_H, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(top, -T.infinity("float32"))

            for n in T.Pipelined(steps, num_stages=stages):
                start = (split * steps + n) * block_N
                T.copy(K[b, start : start + block_N, g, :], k)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.if_then_else(start + j < seq, 0, -T.infinity("float32"))
                T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

                T.copy(top, old_top)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(block_H):
                    fade[i] = T.exp2(old_top[i] * scale - top[i] * scale)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(block_H):
                    total[i] = total[i] * fade[i] + part[i]
                T.copy(scores, weights)
                for i, d in T.Parallel(block_H, dim):
                    acc[i, d] *= fade[i]

                T.copy(V[b, start : start + block_N, g, :], v)
                T.gemm(weights, v, acc, policy=T.GemmWarpPolicy.FullRow)

            for i, d in T.Parallel(block_H, dim):
                if i < group:
                    Parts[b, g * group + i, split, d] = acc[i, d] / total[i]
            for i in T.Parallel(block_H):
                if i < group:
                    Lse[b, g * group + i, split] = T.log2(total[i]) + top[i] * scale

        with T.Kernel(heads, batch, threads=128) as (h, b):
            merged = T.alloc_fragment((dim,), "float32")
            peak = T.alloc_var("float32")
            mass = T.alloc_var("float32")

            peak = -T.infinity("float32")
            for s in T.serial(splits):
                peak = T.max(peak, Lse[b, h, s])
            mass = 0
            T.clear(merged)
            for s in T.serial(splits):
                share = T.exp2(Lse[b, h, s] - peak)
                mass += share
                for d in T.Parallel(dim):
                    merged[d] += share * Parts[b, h, s, d]
            for d in T.Parallel(dim):
                Out[b, h, d] = merged[d] / mass

    return decode


def inputs(batch, seq, heads, kv_heads, dim, device, dtype="float16"):
    shapes = (batch, heads, dim), (batch, seq, kv_heads, dim), (batch, seq, kv_heads, dim)
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in shapes]


def reference(q, k, v):
    grouped = q.float().unflatten(1, (k.shape[2], -1))
    scores = torch.einsum("bghd,bsgd->bghs", grouped, k.float()) * q.shape[-1] ** -0.5
    return torch.einsum("bghs,bsgd->bghd", scores.softmax(-1), v.float()).flatten(1, 2).to(q.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (1, 300, 8, 2, 64)
    args = inputs(*sizes, device)
    torch.testing.assert_close(gqa_decode(*sizes)(*args)[0], reference(*args), rtol=1e-2, atol=1e-3)
    print("gqa_decode matches PyTorch")


if __name__ == "__main__":
    main()

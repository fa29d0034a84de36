"""One decoding step of multi-head latent attention: all heads share one cache, which is both key and value.

Queries and keys have a second, short part that carries the rotary position.
"""

import math

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def mla_decode(batch, seq, heads, dim, rope_dim, block_H=64, block_N=64, stages=2, threads=256, dtype="float16"):
    scale = (dim + rope_dim) ** -0.5 * math.log2(math.e)

    @T.prim_func
    def decode(
        Q: T.Tensor((batch, heads, dim), dtype),
        QRope: T.Tensor((batch, heads, rope_dim), dtype),
        KV: T.Tensor((batch, seq, dim), dtype),
        KRope: T.Tensor((batch, seq, rope_dim), dtype),
        Out: T.Tensor((batch, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=threads) as (h, b):
            q = T.alloc_shared((block_H, dim), dtype)
            q_rope = T.alloc_shared((block_H, rope_dim), dtype)
            kv = T.alloc_shared((block_N, dim), dtype)
            k_rope = T.alloc_shared((block_N, rope_dim), dtype)
            weights = T.alloc_shared((block_H, block_N), dtype)
            out = T.alloc_shared((block_H, dim), dtype)
            scores = T.alloc_fragment((block_H, block_N), "float32")
            acc = T.alloc_fragment((block_H, dim), "float32")
            top = T.alloc_fragment((block_H,), "float32")
            old_top = T.alloc_fragment((block_H,), "float32")
            fade = T.alloc_fragment((block_H,), "float32")
            part = T.alloc_fragment((block_H,), "float32")
            total = T.alloc_fragment((block_H,), "float32")

            T.copy(Q[b, h * block_H, 0], q)
            T.copy(QRope[b, h * block_H, 0], q_rope)
            T.clear(acc)
            T.clear(total)
            T.fill(top, -T.infinity("float32"))

            # The accumulator is too wide for one warp group, so the groups divide the columns.
            for n in T.Pipelined(T.ceildiv(seq, block_N), num_stages=stages):
                T.copy(KV[b, n * block_N, 0], kv)
                T.copy(KRope[b, n * block_N, 0], k_rope)
                T.gemm(q, kv, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
                T.gemm(q_rope, k_rope, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
                if seq % block_N:
                    for i, j in T.Parallel(block_H, block_N):
                        scores[i, j] = T.if_then_else(n * block_N + j < seq, scores[i, j], -T.infinity("float32"))

                T.copy(top, old_top)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(block_H):
                    fade[i] = T.exp2(old_top[i] * scale - top[i] * scale)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                T.copy(scores, weights)
                for i in T.Parallel(block_H):
                    total[i] = total[i] * fade[i] + part[i]
                for i, d in T.Parallel(block_H, dim):
                    acc[i, d] *= fade[i]
                T.gemm(weights, kv, acc, policy=T.GemmWarpPolicy.FullCol)

            for i, d in T.Parallel(block_H, dim):
                acc[i, d] /= total[i]
            T.copy(acc, out)
            T.copy(out, Out[b, h * block_H, 0])

    return decode


def inputs(batch, seq, heads, dim, rope_dim, device, dtype="float16"):
    shapes = [(batch, rows, width) for rows in (heads, seq) for width in (dim, rope_dim)]
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in shapes]


def reference(q, q_rope, kv, k_rope):
    scores = q.float() @ kv.float().mT + q_rope.float() @ k_rope.float().mT
    scale = (q.shape[-1] + q_rope.shape[-1]) ** -0.5
    return ((scores * scale).softmax(-1) @ kv.float()).to(q.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (1, 150, 64, 512, 64)
    args = inputs(*sizes, device)
    torch.testing.assert_close(mla_decode(*sizes)(*args), reference(*args), rtol=1e-2, atol=1e-3)
    print("mla_decode matches PyTorch")


if __name__ == "__main__":
    main()

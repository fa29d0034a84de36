"""Causal linear attention in chunks: a chunk attends to itself directly, and to the past through a running state."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[3, 4], pass_configs={tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True})
def linear_attention(batch, seq, heads, dim, chunk=64, block_V=64, stages=2, threads=128, dtype="float16"):
    """(q, k, v) -> (out, final state). A block owns block_V columns of one head's state."""
    shape = (batch, seq, heads, dim)
    scale = dim**-0.5

    @T.prim_func
    def forward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        State: T.Tensor((batch, heads, dim, dim), "float32"),
    ):
        with T.Kernel(T.ceildiv(dim, block_V), heads, batch, threads=threads) as (n, h, b):
            q = T.alloc_shared((chunk, dim), dtype)
            k = T.alloc_shared((chunk, dim), dtype)
            v = T.alloc_shared((chunk, block_V), dtype)
            past = T.alloc_shared((dim, block_V), dtype)
            weights = T.alloc_shared((chunk, chunk), dtype)
            out = T.alloc_shared((chunk, block_V), dtype)
            scores = T.alloc_fragment((chunk, chunk), "float32")
            acc = T.alloc_fragment((chunk, block_V), "float32")
            state = T.alloc_fragment((dim, block_V), "float32")

            T.clear(state)
            for c in T.Pipelined(T.ceildiv(seq, chunk), num_stages=stages):
                T.copy(Q[b, c * chunk : (c + 1) * chunk, h, :], q)
                T.copy(K[b, c * chunk : (c + 1) * chunk, h, :], k)
                T.copy(V[b, c * chunk : (c + 1) * chunk, h, n * block_V : (n + 1) * block_V], v)

                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weights[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.copy(state, past)
                T.gemm(weights, v, acc, clear_accum=True)
                T.gemm(q, past, acc)
                T.gemm(k, v, state, transpose_A=True)

                for i, j in T.Parallel(chunk, block_V):
                    acc[i, j] *= scale
                T.copy(acc, out)
                T.copy(out, Out[b, c * chunk : (c + 1) * chunk, h, n * block_V : (n + 1) * block_V])
            T.copy(state, State[b, h, 0, n * block_V])

    return forward


def inputs(batch, seq, heads, dim, device, dtype="float16"):
    q, k, v = (torch.randn(batch, seq, heads, dim, device=device, dtype=getattr(torch, dtype)) for _ in "qkv")
    return q, k * dim**-0.5, v


def reference(q, k, v):
    outs = []
    for queries, keys, values in zip(q.float(), k.float(), v.float(), strict=True):  # scores are large
        scores = torch.einsum("qhd,khd->hqk", queries * q.shape[-1] ** -0.5, keys).tril()
        outs.append(torch.einsum("hqk,khd->qhd", scores, values))
    return torch.stack(outs).to(q.dtype), torch.einsum("bshk,bshv->bhkv", k.float(), v.float())


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (1, 200, 2, 64)
    args = inputs(*sizes, device)
    torch.testing.assert_close(linear_attention(*sizes)(*args), reference(*args), rtol=1e-2, atol=1e-2)
    print("linear_attention matches PyTorch")


if __name__ == "__main__":
    main()

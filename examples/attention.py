"""Flash attention, forward and backward, on [batch, seq, heads, dim] tensors of any sequence length.

The forward kernel also returns each row's log-sum-exp, in base 2, from which the backward kernel
recomputes the probabilities.
"""

import math

import tilelang
import tilelang.language as T
import torch

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = math.log2(math.e)


@tilelang.jit(out_idx=[3, 4], pass_configs=FAST_MATH)
def attention(batch, seq, heads, dim, causal=False, block_M=128, block_N=128, stages=2, threads=256, dtype="float16"):
    """(q, k, v) -> (out, lse). A block holds block_M queries and visits the keys block_N at a time."""
    shape = (batch, seq, heads, dim)
    scale = dim**-0.5 * LOG2_E

    @T.prim_func
    def forward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        Lse: T.Tensor((batch, heads, seq), "float32"),
    ):
        with T.Kernel(T.ceildiv(seq, block_M), heads, batch, threads=threads) as (m, h, b):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            out = T.alloc_shared((block_M, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            top = T.alloc_fragment((block_M,), "float32")
            old_top = T.alloc_fragment((block_M,), "float32")
            fade = T.alloc_fragment((block_M,), "float32")
            part = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(Q[b, m * block_M : (m + 1) * block_M, h, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(top, -T.infinity("float32"))

            keys = T.min(seq, (m + 1) * block_M) if causal else seq
            for n in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(K[b, n * block_N : (n + 1) * block_N, h, :], k)
                for i, j in T.Parallel(block_M, block_N):
                    last_key = m * block_M + i if causal else seq - 1
                    scores[i, j] = T.if_then_else(n * block_N + j <= last_key, 0, -T.infinity("float32"))
                T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

                # Online softmax: what was summed under the old maximum fades to the new one.
                T.copy(top, old_top)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    fade[i] = T.exp2(old_top[i] * scale - top[i] * scale)
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * fade[i] + part[i]
                T.copy(scores, weights)
                for i, d in T.Parallel(block_M, dim):
                    acc[i, d] *= fade[i]

                T.copy(V[b, n * block_N : (n + 1) * block_N, h, :], v)
                T.gemm(weights, v, acc, policy=T.GemmWarpPolicy.FullRow)

            for i, d in T.Parallel(block_M, dim):
                acc[i, d] /= total[i]
            T.copy(acc, out)
            T.copy(out, Out[b, m * block_M : (m + 1) * block_M, h, :])
            for i in T.Parallel(block_M):
                total[i] = T.log2(total[i]) + top[i] * scale
            T.copy(total, Lse[b, h, m * block_M : (m + 1) * block_M])

    return forward


@tilelang.jit(out_idx=[6, 7, 8, 9, 10], pass_configs=FAST_MATH)
def attention_backward(
    batch, seq, heads, dim, causal=False, block_M=64, block_N=64, stages=2, threads=128, dtype="float16"
):
    """(q, k, v, out, lse, d_out) -> (dq, dk, dv, and two workspaces).

    A block holds block_N keys and visits the queries block_M at a time, so its scores are transposed.
    """
    shape = (batch, seq, heads, dim)
    scale = dim**-0.5
    rows = 32

    @T.prim_func
    def backward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        Lse: T.Tensor((batch, heads, seq), "float32"),
        dOut: T.Tensor(shape, dtype),
        dQ: T.Tensor(shape, dtype),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
        Delta: T.Tensor((batch, heads, seq), "float32"),
        dQSum: T.Tensor(shape, "float32"),
    ):
        # Delta = sum(Out * dOut) for each query, and dQSum = 0.
        with T.Kernel(heads, T.ceildiv(seq, rows), batch, threads=128) as (h, r, b):
            products = T.alloc_fragment((rows, dim), "float32")
            sums = T.alloc_fragment((rows,), "float32")
            for i, d in T.Parallel(rows, dim):
                row = r * rows + i
                products[i, d] = T.cast(Out[b, row, h, d], "float32") * T.cast(dOut[b, row, h, d], "float32")
                dQSum[b, row, h, d] = 0
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, Delta[b, h, r * rows : (r + 1) * rows])

        with T.Kernel(heads, T.ceildiv(seq, block_N), batch, threads=threads) as (h, n, b):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            d_out = T.alloc_shared((block_M, dim), dtype)
            lse = T.alloc_shared((block_M,), "float32")
            delta = T.alloc_shared((block_M,), "float32")
            ds_shared = T.alloc_shared((block_N, block_M), dtype)
            dk_shared = T.alloc_shared((block_N, dim), dtype)
            dv_shared = T.alloc_shared((block_N, dim), dtype)
            p = T.alloc_fragment((block_N, block_M), "float32")
            dp = T.alloc_fragment((block_N, block_M), "float32")
            weights = T.alloc_fragment((block_N, block_M), dtype)
            ds = T.alloc_fragment((block_N, block_M), dtype)
            dq = T.alloc_fragment((block_M, dim), "float32")
            dk = T.alloc_fragment((block_N, dim), "float32")
            dv = T.alloc_fragment((block_N, dim), "float32")

            T.copy(K[b, n * block_N : (n + 1) * block_N, h, :], k)
            T.copy(V[b, n * block_N : (n + 1) * block_N, h, :], v)
            T.clear(dk)
            T.clear(dv)

            first = n * block_N // block_M if causal else 0
            for m in T.Pipelined(first, T.ceildiv(seq, block_M), num_stages=stages):
                T.copy(Q[b, m * block_M : (m + 1) * block_M, h, :], q)
                T.gemm(k, q, p, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(Lse[b, h, m * block_M : (m + 1) * block_M], lse)
                for j, i in T.Parallel(block_N, block_M):
                    last_key = m * block_M + i if causal else seq - 1
                    p[j, i] = T.if_then_else(
                        n * block_N + j <= last_key, T.exp2(p[j, i] * (scale * LOG2_E) - lse[i]), 0
                    )

                T.copy(dOut[b, m * block_M : (m + 1) * block_M, h, :], d_out)
                T.gemm(v, d_out, dp, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(p, weights)
                T.gemm(weights, d_out, dv, policy=T.GemmWarpPolicy.FullRow)

                T.copy(Delta[b, h, m * block_M : (m + 1) * block_M], delta)
                for j, i in T.Parallel(block_N, block_M):
                    ds[j, i] = p[j, i] * (dp[j, i] - delta[i]) * scale
                T.gemm(ds, q, dk, policy=T.GemmWarpPolicy.FullRow)

                T.copy(ds, ds_shared)
                T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(dQSum[b, m * block_M : (m + 1) * block_M, h, :], dq)

            T.copy(dk, dk_shared)
            T.copy(dv, dv_shared)
            T.copy(dk_shared, dK[b, n * block_N : (n + 1) * block_N, h, :])
            T.copy(dv_shared, dV[b, n * block_N : (n + 1) * block_N, h, :])

        with T.Kernel(heads, T.ceildiv(seq, rows), batch, threads=128) as (h, r, b):
            for i, d in T.Parallel(rows, dim):
                dQ[b, r * rows + i, h, d] = dQSum[b, r * rows + i, h, d]

    return backward


def inputs(batch, seq, heads, dim, device, dtype="float16"):
    return [torch.randn(batch, seq, heads, dim, device=device, dtype=getattr(torch, dtype)) for _ in "qkv"]


def reference(q, k, v, causal=False):
    seq, dim = q.shape[1], q.shape[3]
    future = torch.ones(seq, seq, dtype=torch.bool, device=q.device).triu(1)
    outs, lses = [], []
    for queries, keys, values in zip(q.float(), k.float(), v.float(), strict=True):  # scores are large
        scores = torch.einsum("qhd,khd->hqk", queries * dim**-0.5, keys)
        if causal:
            scores = scores.masked_fill(future, -math.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        lses.append(scores.logsumexp(-1) * LOG2_E)
    return torch.stack(outs).to(q.dtype), torch.stack(lses)


def backward_inputs(batch, seq, heads, dim, device, causal=False, dtype="float16"):
    q, k, v = inputs(batch, seq, heads, dim, device, dtype)
    return q, k, v, *reference(q, k, v, causal), torch.randn_like(q)


def backward_reference(q, k, v, out, lse, d_out, causal=False):
    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    grads = torch.autograd.grad(reference(*leaves, causal)[0], leaves, d_out.float())
    return [grad.to(q.dtype) for grad in grads]


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (1, 200, 2, 64)
    q, k, v = inputs(*sizes, device)
    out, lse = attention(*sizes, causal=True)(q, k, v)
    torch.testing.assert_close((out, lse), reference(q, k, v, causal=True), rtol=1e-2, atol=1e-2)

    saved = (q, k, v, out, lse, torch.randn_like(out))
    grads = attention_backward(*sizes, causal=True)(*saved)[:3]
    torch.testing.assert_close(grads, backward_reference(*saved, causal=True), rtol=1e-2, atol=1e-2)
    print("attention and its gradients match PyTorch")


if __name__ == "__main__":
    main()

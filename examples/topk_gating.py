"""Routing in a mixture of experts: each token's k best experts, and a softmax over their logits."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[1, 2])
def topk_gating(tokens, experts, top_k, block_M=64, threads=128):
    """logits -> (gates, choices), best first. Of equal logits, the first wins."""

    @T.prim_func
    def route(
        Logits: T.Tensor((tokens, experts), "float32"),
        Gates: T.Tensor((tokens, top_k), "float32"),
        Choices: T.Tensor((tokens, top_k), "int32"),
    ):
        with T.Kernel(T.ceildiv(tokens, block_M), threads=threads) as m:
            logits = T.alloc_fragment((block_M, experts), "float32")
            tied = T.alloc_fragment((block_M, experts), "int32")
            top = T.alloc_fragment((block_M,), "float32")
            best = T.alloc_fragment((block_M,), "float32")
            choice = T.alloc_fragment((block_M,), "int32")
            total = T.alloc_fragment((block_M,), "float32")
            gates = T.alloc_shared((block_M, top_k), "float32")

            T.copy(Logits[m * block_M, 0], logits)
            T.reduce_max(logits, top, dim=1)
            T.clear(total)
            for k in T.serial(top_k):
                T.reduce_max(logits, best, dim=1)
                for i, e in T.Parallel(block_M, experts):
                    tied[i, e] = T.if_then_else(logits[i, e] == best[i], e, experts)
                T.reduce_min(tied, choice, dim=1)
                for i, e in T.Parallel(block_M, experts):
                    logits[i, e] = T.if_then_else(e == choice[i], -T.infinity("float32"), logits[i, e])
                for i in T.Parallel(block_M):
                    best[i] = T.exp(best[i] - top[i])
                    total[i] += best[i]
                for i in T.Parallel(block_M):
                    gates[i, k] = best[i]
                    Choices[m * block_M + i, k] = choice[i]
            for i, k in T.Parallel(block_M, top_k):
                Gates[m * block_M + i, k] = gates[i, k] / total[i]

    return route


def inputs(tokens, experts, device):
    return [torch.randn(tokens, experts, device=device)]


def reference(logits, top_k):
    best, choices = logits.sort(dim=1, descending=True, stable=True)
    return best[:, :top_k].softmax(1), choices[:, :top_k].int()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (logits,) = inputs(100, 128, device)
    torch.testing.assert_close(topk_gating(100, 128, 6)(logits), reference(logits, 6))
    print("topk_gating matches PyTorch")


if __name__ == "__main__":
    main()

"""Softmax over the last axis. A block holds whole rows, so each is read once."""

import math

import tilelang
import tilelang.language as T
import torch

LOG2_E = math.log2(math.e)


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def softmax(M, N, block_M=1, threads=128, dtype="float16"):
    @T.prim_func
    def normalize(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as m:
            x = T.alloc_fragment((block_M, N), "float32")
            top = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(X[m * block_M, 0], x)
            T.reduce_max(x, top, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] = T.exp2(x[i, j] * LOG2_E - top[i] * LOG2_E)
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] /= total[i]
            T.copy(x, Y[m * block_M, 0])

    return normalize


def inputs(M, N, device, dtype="float16"):
    return [torch.randn(M, N, device=device, dtype=getattr(torch, dtype))]


def reference(x):
    return x.float().softmax(-1).to(x.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (x,) = inputs(16, 1024, device)
    torch.testing.assert_close(softmax(16, 1024)(x), reference(x))
    print("softmax matches PyTorch")


if __name__ == "__main__":
    main()

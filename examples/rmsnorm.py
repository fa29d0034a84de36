"""RMSNorm over the last axis, with a learnt weight. A block holds whole rows, so each is read once."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def rmsnorm(M, N, eps=1e-6, block_M=1, threads=128, dtype="float16"):
    """(x, weight) -> y. With M given as None, one kernel takes any number of rows."""
    M = T.dynamic("M") if M is None else M

    @T.prim_func
    def normalize(X: T.Tensor((M, N), dtype), Weight: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as m:
            x = T.alloc_fragment((block_M, N), "float32")
            squares = T.alloc_fragment((block_M, N), "float32")
            scale = T.alloc_fragment((block_M,), "float32")

            T.copy(X[m * block_M, 0], x)
            for i, j in T.Parallel(block_M, N):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, scale, dim=1)
            for i in T.Parallel(block_M):
                scale[i] = T.rsqrt(scale[i] / N + eps)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= scale[i] * Weight[j]
            T.copy(x, Y[m * block_M, 0])

    return normalize


def inputs(M, N, device, dtype="float16"):
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in ((M, N), (N,))]


def reference(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = inputs(16, 1024, device)
    torch.testing.assert_close(rmsnorm(16, 1024)(x, weight), reference(x, weight))
    print("rmsnorm matches PyTorch")


if __name__ == "__main__":
    main()

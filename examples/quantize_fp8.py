"""Per-token fp8 quantisation: each run of 128 values in a row is scaled to fill the range of e4m3."""

import tilelang
import tilelang.language as T
import torch

GROUP = 128
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-4


@tilelang.jit(out_idx=[1, 2])
def quantize_fp8(M, N, block_M=8, threads=128, dtype="float32"):
    """x -> (y, scale), where x is about y * scale."""
    groups = tilelang.cdiv(N, GROUP)

    @T.prim_func
    def quantize(
        X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), "float8_e4m3fn"), Scale: T.Tensor((M, groups), "float32")
    ):
        with T.Kernel(groups, T.ceildiv(M, block_M), threads=threads) as (g, m):
            x = T.alloc_fragment((block_M, GROUP), "float32")
            y = T.alloc_fragment((block_M, GROUP), "float8_e4m3fn")
            scale = T.alloc_fragment((block_M,), "float32")

            T.copy(X[m * block_M, g * GROUP], x)
            T.reduce_absmax(x, scale, dim=1)
            for i in T.Parallel(block_M):
                scale[i] = T.max(scale[i], SMALLEST_PEAK) / FP8_MAX
            for i, j in T.Parallel(block_M, GROUP):
                y[i, j] = T.clamp(x[i, j] / scale[i], -FP8_MAX, FP8_MAX)
            T.copy(y, Y[m * block_M, g * GROUP])
            for i in T.Parallel(block_M):
                Scale[m * block_M + i, g] = scale[i]

    return quantize


def inputs(M, N, device, dtype="float32"):
    return [torch.randn(M, N, device=device, dtype=getattr(torch, dtype))]


def reference(x):
    N = x.shape[1]
    runs = torch.nn.functional.pad(x.float(), (0, -N % GROUP)).unflatten(1, (-1, GROUP))
    scale = runs.abs().amax(-1).clamp(min=SMALLEST_PEAK) / FP8_MAX
    y = (runs / scale[..., None]).clamp(-FP8_MAX, FP8_MAX)
    return y.flatten(1)[:, :N].to(torch.float8_e4m3fn), scale


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (x,) = inputs(20, 256, device)
    (y, scale), (want, want_scale) = quantize_fp8(20, 256)(x), reference(x)
    torch.testing.assert_close(scale, want_scale)
    torch.testing.assert_close(y.float(), want.float(), rtol=1 / 8, atol=2**-9)  # one step of e4m3
    print("quantize_fp8 matches PyTorch")


if __name__ == "__main__":
    main()

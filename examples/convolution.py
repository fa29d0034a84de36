"""2-D convolution of channels-last images as a matrix product whose left operand is gathered on the fly."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def convolution(
    batch,
    height,
    width,
    channels,
    filters,
    window=3,
    stride=1,
    padding=1,
    block_M=64,
    block_N=128,
    block_K=32,
    stages=3,
    threads=256,
    dtype="float16",
):
    assert channels % block_K == 0, "a step must lie within one pixel of the window"
    out_height, out_width = ((size + 2 * padding - window) // stride + 1 for size in (height, width))
    pixels, depth = batch * out_height * out_width, window * window * channels

    @T.prim_func
    def convolve(
        Image: T.Tensor((batch, height, width, channels), dtype),
        Weight: T.Tensor((window, window, channels, filters), dtype),
        Out: T.Tensor((batch, out_height, out_width, filters), dtype),
    ):
        with T.Kernel(T.ceildiv(filters, block_N), T.ceildiv(pixels, block_M), threads=threads) as (bx, by):
            WeightRows = T.reshape(Weight, (depth, filters))
            OutRows = T.reshape(Out, (pixels, filters))
            patches = T.alloc_shared((block_M, block_K), dtype)
            weights = T.alloc_shared((block_K, block_N), dtype)
            out = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(acc)
            for k in T.Pipelined(depth // block_K, num_stages=stages):
                T.im2col(Image, patches, by, k, window, stride, 1, padding)
                T.copy(WeightRows[k * block_K, bx * block_N], weights)
                T.gemm(patches, weights, acc)
            T.copy(acc, out)
            T.copy(out, OutRows[by * block_M, bx * block_N])

    return convolve


def inputs(batch, height, width, channels, filters, device, window=3, dtype="float16"):
    shapes = (batch, height, width, channels), (window, window, channels, filters)
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in shapes]


def reference(image, weight, stride=1, padding=1):
    out = torch.conv2d(image.float().permute(0, 3, 1, 2), weight.float().permute(3, 2, 0, 1), None, stride, padding)
    return out.permute(0, 2, 3, 1).to(image.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (2, 9, 10, 32, 128)
    args = inputs(*sizes, device)
    torch.testing.assert_close(convolution(*sizes)(*args), reference(*args), rtol=1e-2, atol=1e-2)
    print("convolution matches PyTorch")


if __name__ == "__main__":
    main()

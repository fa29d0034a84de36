"""Matrix times vector, y = A @ x, written for single threads: a warp takes a row, a lane 16 bytes at a time."""

import tilelang
import tilelang.language as T
import torch

LANES = 32


@tilelang.jit(out_idx=[-1])
def gemv(N, K, rows=2, dtype="float16"):
    width = 16 // getattr(torch, dtype).itemsize

    @T.prim_func
    def matvec(A: T.Tensor((N, K), dtype), X: T.Tensor((K,), dtype), Y: T.Tensor((N,), dtype)):
        with T.Kernel(T.ceildiv(N, rows), threads=(LANES, rows)) as block:
            lane = T.get_thread_binding(0)
            row = block * rows + T.get_thread_binding(1)
            a = T.alloc_local((width,), dtype)
            x = T.alloc_local((width,), dtype)
            part = T.alloc_local((1,), "float32")

            part[0] = 0
            for step in T.serial(T.ceildiv(K, LANES * width)):
                start = (step * LANES + lane) * width
                for k in T.vectorized(width):
                    a[k] = A[row, start + k]
                    x[k] = X[start + k]
                for k in T.unroll(width):
                    part[0] += T.cast(a[k], "float32") * T.cast(x[k], "float32")
            total = T.warp_reduce_sum(part[0])
            if lane == 0:
                Y[row] = total

    return matvec


def inputs(N, K, device, dtype="float16"):
    return [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in ((N, K), (K,))]


def reference(a, x):
    return (a.float() @ x.float()).to(a.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, x = inputs(15, 1000, device)
    torch.testing.assert_close(gemv(15, 1000)(a, x), reference(a, x), rtol=1e-2, atol=1e-2)
    print("gemv matches PyTorch")


if __name__ == "__main__":
    main()

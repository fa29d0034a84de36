"""Functions and operators for the tests of this folder, which their child processes import too."""

from typing import Any

import torch

import tl2triton
import tl2triton.language as T


@tl2triton.jit(out_idx=[2])
def weigh(rows, width, factor: float = 1.0, negate=False, dtype: T.dtype = T.float32):
    assert width % 4 == 0, "the width is a multiple of 4"
    shape = [rows, width]

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), W: T.Tensor((width,), dtype), Y: T.Tensor(shape, dtype)):
        with T.Kernel(rows) as row:
            held = T.alloc_fragment((width,), "float32")
            T.copy(X[row, :], held)
            for j in T.Parallel(width):
                Y[row, j] = held[j] * W[j] * (-factor if negate else factor)

    return main


@tl2triton.jit
def weigh_backward(X, W, dY, factor: float, negate: bool = False, dtype: T.dtype = T.float32):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), dtype)
    W: T.Tensor((N,), dtype)
    dY: T.Tensor((M, N), dtype)
    dX, dW = T.empty((M, N), dtype), T.empty((N,), dtype)
    scale = -factor if negate else factor
    with T.Kernel(1):
        total = T.alloc_fragment((N,), "float32")
        T.clear(total)
        for row in T.serial(M):
            for j in T.Parallel(N):
                dX[row, j] = T.float32(dY[row, j]) * W[j] * scale
                total[j] += T.float32(dY[row, j]) * X[row, j] * scale
        T.copy(total, dW)
    return dX, dW


@tl2triton.jit
def first_of_each(X, shift: T.float32 = 0.0, step: int = 4):
    N = T.const("N")
    X: T.Tensor((N,), "float32")
    Y = T.empty((T.ceildiv(X.shape[0], step),), "float32")
    with T.Kernel(1):
        for i in T.Parallel(T.ceildiv(N, step)):
            Y[i] = X[i * step] + shift
    return Y


@tl2triton.jit
def add_into(Total: T.Tensor((int,), Any), X: T.Tensor((int,), "float32")):
    with T.Kernel(1):
        for i in T.Parallel(X.shape[0]):
            Total[i] += X[i]


WEIGH = tl2triton.register_op("programs::weigh", weigh, backward=weigh_backward)
FIRST_OF_EACH = tl2triton.register_op("programs::first_of_each", first_of_each)
ADD_INTO = tl2triton.register_op("programs::add_into", add_into)


class Layer(torch.nn.Module):
    """`ours=False` computes the same with PyTorch. With `follow`, the kernels take the type of the weights."""

    def __init__(self, ours=True, follow=False):
        super().__init__()
        self.ours, self.follow = ours, follow
        self.linear, self.weight = torch.nn.Linear(8, 8), torch.nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        x, dtype = self.linear(x), self.weight.dtype if self.follow else torch.float32
        if self.ours:
            return WEIGH(x, self.weight, factor=0.5, dtype=str(dtype))
        return (x.float() * self.weight.float() * 0.5).to(dtype)

"""The reference evaluator against PyTorch. No generated code runs here."""

import math

import pytest
import torch

import tl2triton.language as T
from tl2triton import reference


def evaluated(program, *args):
    """The last argument, after the program has run."""
    reference.evaluate(program.program, args)
    return args[-1]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def mapped(function, a, b, to):
    n = len(a)

    @T.prim_func
    def apply(A: T.Tensor((n,), a.dtype), B: T.Tensor((n,), b.dtype), Y: T.Tensor((n,), to)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = function(A[i], B[i])

    return evaluated(apply, a, b, torch.empty(n, dtype=to))


INTEGER_OPERATIONS = {
    "floordiv": (lambda a, b: a // b, torch.floor_divide),
    "floormod": (lambda a, b: a % b, torch.remainder),
    "truncdiv": (T.truncdiv, lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "truncmod": (T.truncmod, torch.fmod),
    "ceildiv": (T.ceildiv, lambda a, b: (a.double() / b).ceil()),
    "bits": (lambda a, b: (a & b) + (a ^ 5) - (~a | b),) * 2,
    "shifts": (lambda a, b: (a << 2) + (b >> 1),) * 2,
    "extremes": (lambda a, b: T.max(a, b) - T.min(a, 3), lambda a, b: a.maximum(b) - a.clamp(max=3)),
}


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
def test_integer_operations(name, dtype):
    ours, theirs = INTEGER_OPERATIONS[name]
    a, b = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-4, -3, -1, 1, 2, 7])).T.to(dtype).contiguous()
    assert_equal(mapped(ours, a, b, dtype), theirs(a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_float_functions(dtype):
    x = (torch.rand(50) * 0.9 + 0.05).to(dtype)
    for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "asin", "floor"):
        function = getattr(T, name)
        result = mapped(lambda a, b, function=function: function(a), x, x, dtype)
        torch.testing.assert_close(result, getattr(torch, name)(x.double()).to(dtype))


@pytest.mark.parametrize("to", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int16])
def test_conversions(to):
    x = torch.cat([torch.randn(200) * 50, torch.arange(-20, 20) / 2, torch.randn(50) / 100])
    assert_equal(mapped(lambda a, b: a, x, x, to).float(), x.to(to).float())


def test_fp8_saturates_and_extremes_skip_nan():
    x, y = torch.tensor([1e4, -1e4, math.nan]), torch.tensor([0.0, math.nan, 2.0])
    assert mapped(lambda a, b: a, x, y, torch.float8_e4m3fn).float()[:2].tolist() == [448, -448]
    assert_equal(mapped(T.max, x, y, torch.float32), torch.fmax(x, y))


@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_and_scans(dim):
    shape = (5, 7)
    kinds = {
        T.reduce_sum: lambda x: x.sum(dim, keepdim=True),
        T.reduce_max: lambda x: x.amax(dim, keepdim=True),
        T.reduce_min: lambda x: x.amin(dim, keepdim=True),
        T.reduce_absmax: lambda x: x.abs().amax(dim, keepdim=True),
        T.cumsum: lambda x: x.cumsum(dim),
        T.cummax: lambda x: x.cummax(dim).values,
        lambda *args, dim: T.cumsum(*args, dim=dim, reverse=True): lambda x: x.flip(dim).cumsum(dim).flip(dim),
    }

    def program(operation, result_shape):
        @T.prim_func
        def combine(X: T.Tensor(shape, "float32"), Y: T.Tensor(result_shape, "float32")):
            with T.Kernel(1):
                tile, result = T.alloc_fragment(shape, "float32"), T.alloc_fragment(result_shape, "float32")
                T.copy(X, tile)
                operation(tile, result, dim=dim)
                T.copy(result, Y)

        return combine

    x = torch.randn(shape)
    for ours, theirs in kinds.items():
        want = theirs(x)
        torch.testing.assert_close(evaluated(program(ours, tuple(want.shape)), x, torch.empty_like(want)), want)


def test_a_tiled_product_of_ragged_dynamic_size():
    m = T.dynamic("m")

    @T.prim_func
    def matmul(A: T.Tensor((m, 40), "float16"), B: T.Tensor((21, 40), "float16"), C: T.Tensor((m, 21), "float32")):
        with T.Kernel(2, T.ceildiv(m, 16)) as (bx, by):
            a, b = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            total = T.alloc_fragment((16, 16), "float32")
            for k in T.Pipelined(3):
                T.copy(A[by * 16, k * 16], a)
                T.copy(B[bx * 16, k * 16], b)
                T.gemm(a, b, total, transpose_B=True, clear_accum=k == 0)
            T.copy(total, C[by * 16, bx * 16])

    a, b = torch.randn(35, 40).half(), torch.randn(21, 40).half()
    torch.testing.assert_close(evaluated(matmul, a, b, torch.empty(35, 21)), a.float() @ b.float().T)


def test_threads_take_their_own_paths():
    @T.prim_func
    def collatz(Y: T.Tensor((40,), "int32")):
        with T.Kernel(1, threads=40):
            tx = T.get_thread_binding()
            if tx == 0:
                T.thread_return()
            x, odd = T.alloc_var("int32", init=tx), T.alloc_var("int32", init=0)
            for _ in T.serial(200):
                if x == 1:
                    break
                if x % 2 == 0:
                    x = x // 2
                    continue
                x = 3 * x + 1
                odd += 1
            Y[tx] = odd

    def odd_steps(x):
        return 0 if x == 1 else 1 + odd_steps(3 * x + 1) if x % 2 else odd_steps(x // 2)

    assert evaluated(collatz, torch.full((40,), -1).int()).tolist() == [-1, *map(odd_steps, range(1, 40))]


def test_warps_exchange_values():
    @T.prim_func
    def warps(X: T.Tensor((64,), "int32"), Y: T.Tensor((4, 64), "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            Y[0, tx] = T.shfl_xor(X[tx], 5)
            Y[1, tx] = T.shfl_down(X[tx], 3)
            Y[2, tx] = T.warp_reduce_sum(X[tx])
            Y[3, tx] = T.syncthreads_count(X[tx] > 0)

    x, t = torch.randint(-9, 9, (64,)).int(), torch.arange(64)
    rows = x[t ^ 5], x[t + 3 * (t % 32 < 29)], x.view(2, 32).sum(1)[t // 32], (x > 0).sum().expand(64)
    assert_equal(evaluated(warps, x, torch.empty(4, 64).int()), torch.stack(rows))


def test_atomics_count_every_lane_in_range():
    @T.prim_func
    def histogram(X: T.Tensor((3, 50), "int32"), Y: T.Tensor((6,), "int32")):
        with T.Kernel(3) as bx:
            for i in T.Parallel(50):
                T.atomic_add(Y[X[bx, i]], 1)

    x = torch.randint(0, 8, (3, 50)).int()
    assert_equal(evaluated(histogram, x, torch.zeros(6).int()), x.flatten().bincount()[:6])


def test_views_share_bits_and_strides_are_obeyed():
    @T.prim_func
    def viewed(X: T.StridedTensor((2, 3), (1, 2), "float32"), Y: T.Tensor((24,), "uint8")):
        with T.Kernel(1):
            tile = T.alloc_shared((2, 3), "float32")
            T.copy(X, tile)
            T.copy(T.view(tile, (24,), "uint8"), Y)

    x = torch.randn(3, 2).T
    assert_equal(evaluated(viewed, x, torch.empty(24, dtype=torch.uint8)), x.flatten().view(torch.uint8))


def test_blocks_meet_at_a_grid_barrier():
    @T.prim_func
    def rotate(X: T.Tensor((3,), "int32"), Y: T.Tensor((3,), "int32")):
        with T.Kernel(3) as bx:
            X[bx] = bx + 10
            T.sync_grid()
            Y[bx] = X[(bx + 1) % 3]

    assert evaluated(rotate, torch.zeros(3).int(), torch.zeros(3).int()).tolist() == [11, 12, 10]

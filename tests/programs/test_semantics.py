"""Constructs for which a word-for-word translation to Triton would give a wrong answer."""

import math

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE, check


def results(program, *args):
    return check(program, *args, out_idx=-1, compiles=False).result.tolist()


def applied(function, *operands, to):
    """A function of loaded operands, given as (value, type) pairs, in a tile and by itself."""
    (first, first_type), (second, second_type) = operands[0], operands[-1]

    @T.prim_func
    def apply(A: T.Tensor((3,), first_type), B: T.Tensor((3,), second_type), Y: T.Tensor((3,), to)):
        with T.Kernel(1):
            for i in T.Parallel(2):
                Y[i] = function(*(A[i], B[i])[: len(operands)])
            Y[2] = function(*(A[2], B[2])[: len(operands)])

    tensors = (torch.tensor([x] * 3, dtype=getattr(torch, t)) for x, t in ((first, first_type), (second, second_type)))
    return results(apply, *tensors)


SCALARS = {
    "floor division": (lambda a, b: a // b, [(-7, "int32"), (2, "int32")], "int32", -4),
    "floor remainder": (lambda a, b: a % b, [(-7, "int32"), (2, "int32")], "int32", 1),
    "ceiling division": (T.ceildiv, [(-8, "int32"), (4, "int32")], "int32", -2),
    "a float literal is fp32": (lambda h: h * 2.0 - h, [(60000, "float16")], "float32", 60000),
    "an int literal is int32": (lambda u: u + 1, [(255, "uint8")], "int32", 256),
    "a sum of bools": (lambda a, b: a + b, [(True, "bool"), (True, "bool")], "int32", 2),
    "fp16 over fp16 is fp16": (lambda a, b: a / b, [(1, "float16"), (3, "float16")], "float32", 1365 / 4096),
    "bf16 plus int is bf16": (lambda a, b: a + b, [(256, "bfloat16"), (1, "int32")], "float32", 256),
}


@pytest.mark.parametrize("case", SCALARS)
def test_scalar_arithmetic(case):
    function, operands, to, expected = SCALARS[case]
    assert applied(function, *operands, to=to) == [expected] * 3


def test_fp32_division_and_square_root_are_correctly_rounded():
    @T.prim_func
    def rounded(A: T.Tensor((256,), "float32"), B: T.Tensor((256,), "float32"), Y: T.Tensor((2, 256), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Y[0, i] = A[i] / B[i]
                Y[1, i] = T.sqrt(A[i])

    a, b = torch.rand(256), torch.rand(256) + 0.1
    a[0] = 1e-40
    assert results(rounded, a, b) == torch.stack([a.double() / b, a.double().sqrt()]).float().tolist()


@pytest.mark.filterwarnings("ignore:.*is rebound in a run-time")
def test_a_constant_is_rebound_once_whatever_the_control_flow():
    @T.prim_func
    def rebound(X: T.Tensor((1,), "int32"), Y: T.Tensor((2,), "int32")):
        with T.Kernel(1):
            s, t = 0, 1
            for _ in range(4):
                s += 1
            if X[0] > 0:
                t = 2
            Y[0], Y[1] = s, t

    assert results(rebound, torch.zeros(1, dtype=torch.int32)) == [1, 2]


def test_each_axis_is_checked_by_itself():
    @T.prim_func
    def beyond(X: T.Tensor((8, 8), "int32"), j: T.int32, Y: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            Y[0] = X[0, j]
            X[2, j] = -1

    x = torch.arange(1, 65, dtype=torch.int32).reshape(8, 8)
    assert results(beyond, x, 9) == [0]
    assert x.flatten().tolist() == list(range(1, 65))


@pytest.mark.parametrize("safe", [0, 7])
def test_the_tail_of_a_tile_holds_the_safe_value(safe):
    @T.prim_func
    def tail(X: T.Tensor((5,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((8,), "float32")
            if safe:
                T.annotate_safe_value({X: safe})
            T.copy(X[0], tile)
            T.copy(tile, Y)

    assert results(tail, torch.ones(5)) == [1] * 5 + [safe] * 3


def test_only_a_provably_negative_index_wraps():
    @T.prim_func
    def negative(X: T.Tensor((4,), "float32"), Y: T.Tensor((2, 3), "float32")):
        with T.Kernel(1):
            for k in T.serial(3):
                Y[0, k] = X[-1]
                Y[1, k] = X[k - 1]

    assert results(negative, torch.arange(1.0, 6)[1:]) == [[5, 5, 5], [0, 2, 3]]


@pytest.mark.filterwarnings("ignore:T.copy writes 32 elements")
def test_a_copy_takes_its_extent_from_the_tile():
    @T.prim_func
    def extents(X: T.Tensor((64,), "float32"), Y: T.Tensor((40,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((32,), "float32")
            T.clear(Y)
            T.copy(X[8], tile)
            T.copy(tile, Y[0:16])

    assert results(extents, torch.arange(64.0)) == [*range(8, 40), *[0] * 8]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_offset_past_two_to_the_31(dynamic):
    side = 1 << 16
    rows = T.dynamic("rows") if dynamic else side

    @T.prim_func
    def far(X: T.Tensor((rows, side), "int8"), Y: T.Tensor((2,), "int8")):
        with T.Kernel(2) as bx:
            Y[bx] = X[bx * (side - 1), 5]

    # Pages that nothing touches take no memory.
    x = torch.empty(side, side, dtype=torch.int8, device=DEVICE)
    x[0, 5], x[-1, 5] = 11, 22
    assert tl2triton.compile(far, -1)(x).tolist() == [11, 22]


def test_code_outside_a_parallel_loop_runs_in_every_thread():
    @T.prim_func
    def count(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            T.atomic_add(Y[0], 1)

    check(count, y := torch.zeros(1, dtype=torch.int32), compiles=False)
    assert y.item() == 128


@pytest.mark.parametrize(
    ("reduce", "values", "expected"), [(T.reduce_sum, [60000, 60000], 120000), (T.reduce_max, [-1, -1, -1], -1)]
)
def test_a_reduction_works_in_its_output_type_and_ignores_padding(reduce, values, expected):
    n = len(values)

    @T.prim_func
    def reduced(X: T.Tensor((n,), "float16"), Y: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            tile, result = T.alloc_fragment((n,), "float16"), T.alloc_fragment((1,), "float32")
            T.copy(X, tile)
            reduce(tile, result, dim=0)
            T.copy(result, Y)

    assert results(reduced, torch.tensor(values, dtype=torch.float16)) == [expected]


def test_a_store_converts():
    @T.prim_func
    def stored(X: T.Tensor((2,), "float32"), Y: T.Tensor((2,), "float32")):
        with T.Kernel(1):
            half = T.alloc_fragment((2,), "float16")
            for i in T.Parallel(2):
                half[i] = X[i]
                Y[i] = half[i]

    assert results(stored, torch.tensor([2049.0, 1e6])) == [2048, math.inf]


def test_only_the_chosen_arm_of_a_conditional_runs():
    @T.prim_func
    def lazy(X: T.Tensor((8,), "int32"), Count: T.Tensor((1,), "int32"), Y: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Y[i] = T.if_then_else(X[i] > 4, T.min(T.atomic_add(Count[0], 1, return_prev=True), 0), -1)

    count = torch.zeros(1, dtype=torch.int32)
    assert results(lazy, torch.arange(8, dtype=torch.int32), count) == [-1] * 5 + [0] * 3
    assert count.item() == 3


def test_a_layout_on_a_global_changes_its_addresses():
    @T.prim_func
    def laid_out(X: T.Tensor((4, 4), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            T.annotate_layout({X: T.Layout((4, 4), lambda i, j: [j, i])})
            for i in T.Parallel(4):
                Y[i] = X[i, 1]

    assert results(laid_out, torch.arange(16.0).reshape(4, 4)) == [4, 5, 6, 7]


def test_a_scalar_argument_keeps_its_type():
    @T.prim_func
    def passed(x: T.float64, Y: T.Tensor((1,), "float64")):
        with T.Kernel(1):
            Y[0] = x

    assert results(passed, 0.1) == [0.1]


def test_a_transposed_tensor_is_refused():
    @T.prim_func
    def copied(A: T.Tensor((4, 4), "float32"), Y: T.Tensor((4, 4), "float32")):
        with T.Kernel(1):
            T.copy(A, Y)

    with pytest.raises(ValueError, match="A.*(contiguous|stride)"):
        tl2triton.compile(copied, -1)(torch.rand(4, 4, device=DEVICE).T)

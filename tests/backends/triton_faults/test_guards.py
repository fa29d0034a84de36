"""Operations that are undefined where a condition says not to compute them, and that a mask computes all the same."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.triton_faults.support import blank, check_compiled, source, whole

UNDEFINED_AT_ZERO = {
    "remainder": lambda x, j: x % j == 0,
    "quotient": lambda x, j: T.truncdiv(x, j) > 3,
    "left shift": lambda x, j: (x << (j * 9 - 9)) > 3,
    "right shift": lambda x, j: (x - 9 >> (j * 3 - 3)) > -1,
}


@pytest.mark.parametrize("name", UNDEFINED_AT_ZERO)
def test_an_index_guards_an_operation_on_itself(name):
    holds = UNDEFINED_AT_ZERO[name]

    @T.prim_func
    def main(X: T.Tensor((128, 4), "int32"), Y: T.Tensor((4, 128, 4), "int32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(128, 4):
                Y[0, i, j] = T.if_then_else(j > 0 and holds(X[i, j], j), X[i, j], 5)
                Y[1, i, j] = T.if_then_else(j == 0 or holds(X[i, j], j), X[i, j], 5)
                if j > 0 and holds(X[i, j], j):
                    Y[2, i, j] = 1
                else:
                    Y[3, i, j] = 1

    x = whole(128, 4, dtype=torch.int32, limit=15).abs()
    check_compiled(main, x, blank(4, 128, 4, dtype=torch.int32), num_warps=4)


@pytest.mark.parametrize("divisor", ["index", "branch", "choice", "loaded", "tile"])
def test_a_divisor_is_tested_for_zero(divisor):
    @T.prim_func
    def main(X: T.Tensor((4, 128), "int32"), Y: T.Tensor((2, 4, 128), "int32"), n: T.int32):
        with T.Kernel(1, threads=128):
            kept = T.alloc_var("int32")
            for k in T.serial(4):
                kept = 0
                if X[k, 0] > 0:
                    kept = X[k, 0]
                    Y[1, k, 0] = 3
                for i in T.Parallel(128):
                    choice = T.if_then_else(X[k, 0] > 0, X[k, 0], 0)
                    d = {"index": k, "branch": kept, "choice": choice, "loaded": X[k, 0], "tile": X[k, i]}[divisor]
                    Y[0, k, i] = T.if_then_else(d != 0, (i + n) // d + T.truncdiv(n, d), -1)
                    if i > 0 and d != 0:
                        Y[1, k, i] = T.truncmod(n, d)

    x = whole(4, 128, dtype=torch.int32, limit=2)
    x[:, 0] = torch.tensor([3, 0, -1, 5])
    check_compiled(main, x, blank(2, 4, 128, dtype=torch.int32), 50)


def test_a_divisor_that_is_zero_only_in_the_padding():
    @T.prim_func
    def main(X: T.Tensor((128, 4), "int32"), Y: T.Tensor((128, 4), "int32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(128, 3):
                if X[i, j] % (3 - j) == 0:
                    Y[i, j] = 1

    check_compiled(main, whole(128, 4, dtype=torch.int32), blank(128, 4, dtype=torch.int32), num_warps=4)


def test_a_guarded_shift_by_the_whole_width_gives_zero():
    @T.prim_func
    def main(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            if lane % 2 == 1:
                Y[lane] = (1 << (lane + 1)) - 1

    check_compiled(main, blank(32, dtype=torch.int32))


def test_a_division_that_nothing_guards_is_left_alone():
    @T.prim_func
    def main(Y: T.Tensor((128,), "int32"), n: T.int32):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                Y[i] = T.truncmod(i, n)

    assert "cols % n" in source(main)


@pytest.mark.parametrize("atomic", [T.atomic_add, T.atomic_max])
def test_an_atomic_that_is_known_to_be_out_of_bounds_does_nothing(atomic):
    @T.prim_func
    def main(Y: T.Tensor((4, 1), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                atomic(Y[i, 0], 100)
                atomic(Y[i, 1], 200)

    check_compiled(main, blank(4, 1))

"""Integers of which Triton's analysis of runs, constants and alignment would believe too much."""

import pytest
import torch
import triton
import triton.language as tl

import tl2triton
import tl2triton.language as T
from tests import ptx
from tests.backends.triton_faults.support import blank, check_compiled, run, source, whole
from tests.support import DEVICE

DIVISIONS = ("truncdiv", "truncmod", "floordiv", "floormod", "ceildiv")


def test_a_ring_read_behind_its_start():
    ring = T.dynamic("ring")

    @T.prim_func
    def main(Ring: T.Tensor((ring,), "float32"), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Y[i] = Ring[(i - 192) % ring]

    values = torch.randperm(48).float()
    assert torch.equal(run(main, values, blank(1024))[1], values[(torch.arange(1024) - 192) % 48])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("divisor", [48, 16, -48, None])
def test_division_of_a_run_around_zero(divisor, dtype):
    @T.prim_func
    def main(Y: T.Tensor((len(DIVISIONS), 1024), dtype), given: T.int32):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                for row, name in enumerate(DIVISIONS):
                    Y[row, i] = getattr(T, name)(T.cast(i - 512, dtype), T.cast(divisor or given, dtype))

    check_compiled(main, blank(len(DIVISIONS), 1024, dtype=getattr(torch, dtype)), 48)


@pytest.mark.parametrize("name", DIVISIONS)
def test_division_of_a_kept_run_along_either_axis(name):
    @T.prim_func
    def main(X: T.Tensor((128,), "float32"), Y: T.Tensor((3, 32, 64), "float32")):
        with T.Kernel(1, threads=128):
            places = T.alloc_fragment((32, 64), "int32")
            for i, j in T.Parallel(32, 64):
                places[i, j] = j - 96 + i * 16
            for k in T.serial(3):
                for i, j in T.Parallel(32, 64):
                    Y[k, i, j] = X[getattr(T, name)(places[i, j], 48) + 64]
                    places[i, j] -= 64

    check_compiled(main, torch.randperm(128).float(), blank(3, 32, 64))


STARTS = {
    "double remainder": lambda i, n, Table: i % 64 % 24,
    "remainder by a varying number": lambda i, n, Table: i % (4 << i // 16),
    "remainder of a remainder by an argument": lambda i, n, Table: i % n % 24,
    "difference": lambda i, n, Table: 128 - i,
    "difference from an argument": lambda i, n, Table: n * 4 - i,
    "odd multiple of a difference": lambda i, n, Table: (128 - i) * 3,
    "half of a difference": lambda i, n, Table: (128 - i) // 2,
    "sum of two runs": lambda i, n, Table: i + i % 32,
    "run plus a loaded multiple": lambda i, n, Table: i + Table[i] * 16,
    "run plus a square": lambda i, n, Table: i + i * i % 7 * 4,
    "choice of runs": lambda i, n, Table: T.if_then_else(Table[i] > 1, i, i + 16),
    "shift by an argument": lambda i, n, Table: i << (n - 47),
    "floor remainder": lambda i, n, Table: (i - 64) % n,
    "wide": lambda i, n, Table: T.int64(128) - i,
    "larger of differences": lambda i, n, Table: T.max(128 - i, 64),
}


@pytest.mark.parametrize("name", STARTS)
def test_rows_that_start_or_end_anywhere(name):
    @T.prim_func
    def main(
        X: T.Tensor((1024,), "float32"),
        Table: T.Tensor((128,), "int32"),
        Y: T.Tensor((2, 128, 32), "float32"),
        n: T.int32,
    ):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(128, 32):
                Y[0, i, j] = X[STARTS[name](i, n, Table) + j]
            for i, j in T.Parallel(128, 32):
                if j < STARTS[name](i, n, Table):
                    Y[1, i, j] = X[j]

    check_compiled(main, torch.randperm(1024).float(), torch.randint(0, 4, (128,)).int(), blank(2, 128, 32), 48)


def test_starts_that_are_kept_and_moved():
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((3, 128, 16), "float32")):
        with T.Kernel(1, threads=128):
            starts = T.alloc_fragment((128,), "int32")
            for i in T.Parallel(128):
                starts[i] = i
            for k in T.serial(3):
                for i in T.Parallel(128):
                    starts[i] = 128 - starts[i]
                for i, j in T.Parallel(128, 16):
                    Y[k, i, j] = X[starts[i] + j]

    check_compiled(main, whole(256), blank(3, 128, 16))


def test_an_odd_difference_that_is_made_even_later():
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((128, 16), "float32")):
        with T.Kernel(1, threads=128):
            starts = T.alloc_fragment((128,), "int32")
            for i in T.Parallel(128):
                starts[i] = 127 - i
            for i in T.Parallel(128):
                starts[i] += 1
            for i, j in T.Parallel(128, 16):
                Y[i, j] = X[starts[i] + j]

    check_compiled(main, whole(256), blank(128, 16))


def gather(rows, columns):
    @T.prim_func
    def main(X: T.Tensor((256, 256), "float32"), Y: T.Tensor((128, 128), "float32"), n: T.int32):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(128, 128):
                Y[i, j] = X[rows(i, n), columns(j, n)]

    return main


@pytest.mark.parametrize("index", [lambda i, n: i // 16 * 32 + i % 16, lambda i, n: 127 - i, lambda i, n: i % 48 + n])
def test_indices_that_triton_understands_are_left_alone(index):
    assert "launched" not in source(gather(index, index))


def test_a_load_with_a_tile_for_its_default():
    @T.prim_func
    def main(X: T.Tensor((1024,), "float32"), Y: T.Tensor((1024,), "float32"), given: T.int32):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Y[i] = T.if_then_else(given > 0, X[i // 4], T.cast(i, "float32")) * 3

    check_compiled(main, whole(1024), blank(1024), 0)


def test_an_exported_macro_may_be_given_a_run():
    @T.macro
    def below(places):
        inside = T.alloc_fragment((128, 32), "int32")
        for i, j in T.Parallel(128, 32):
            inside[i, j] = j < 128 - places[i]
        return inside

    function = tl2triton.export_macro(below, T.Tensor((128,), "int32"))

    @triton.jit
    def by_hand(Y):
        i = tl.arange(0, 128)
        tl.store(Y + i[:, None] * 32 + tl.arange(0, 32)[None, :], function(i))

    y = blank(128, 32, dtype=torch.int32).to(DEVICE)
    by_hand[(1,)](y) if DEVICE == "cuda" else ptx.launch(by_hand, (1,), y)
    assert torch.equal(y.cpu().bool(), torch.arange(32) < 128 - torch.arange(128)[:, None])

"""Loads that run ahead: those of pipelined loops, and rings that are filled by hand."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.gluon import calls, check
from tests.rewrites import whole_numbers


def fetches(kernel):
    return calls(kernel, r"cp_async\w*")


@pytest.mark.parametrize("steps", [0, 1, 2, 11])
def test_gathered_rows_under_a_branch_are_fetched_ahead(steps):
    @T.prim_func
    def main(
        X: T.Tensor((50, 64), "float32"), Rows: T.Tensor((11, 8), "int32"), Y: T.Tensor((64,), "float32"), n: T.int32
    ):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_shared((8, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.clear(total)
            for step in T.Pipelined(n, num_stages=3):
                if Rows[step, 0] % 3 != 0:
                    for i, j in T.Parallel(8, 64):
                        tile[i, j] = X[Rows[step, i], j]
                    for i in T.serial(8):
                        for j in T.Parallel(64):
                            total[j] += tile[i, 63 - j] * (i + step)
            T.copy(total, Y)

    rows = whole_numbers(11, 8, dtype=torch.int32, low=-2, high=52)
    kernel = check(main, whole_numbers(50, 64), rows, steps, out_idx=[2], ahead="last")
    assert fetches(kernel) and "cp.async fetches tile ahead" in kernel.explain()


def test_a_load_into_registers_gets_a_ring_of_its_own():
    @T.prim_func
    def main(X: T.Tensor((9, 250), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for step in T.Pipelined(9, num_stages=2):
                for j in T.Parallel(256):
                    total[j] += X[step, j]
            T.copy(total, Y)

    assert "cp.async fetches X_ahead ahead" in check(main, whole_numbers(9, 250), out_idx=[1]).explain()


def test_what_the_loop_writes_is_not_read_early():
    @T.prim_func
    def main(X: T.Tensor((7, 64), "float32")):
        with T.Kernel(1, threads=64):
            row = T.alloc_shared((64,), "float32")
            for step in T.Pipelined(6, num_stages=3):
                T.copy(X[step, :], row)
                for j in T.Parallel(64):
                    X[step + 1, j] += row[63 - j]

    assert fetches(check(main, whole_numbers(7, 64), ahead="first")) == 0


def test_a_tile_that_is_read_after_its_loop_keeps_its_last_value():
    @T.prim_func
    def main(X: T.Tensor((5, 64), "float32"), Y: T.Tensor((6, 64), "float32")):
        with T.Kernel(1, threads=64):
            row = T.alloc_shared((64,), "float32")
            for step in T.Pipelined(5, num_stages=2):
                T.copy(X[step, :], row)
                T.copy(row, Y[step, :])
            for j in T.Parallel(64):
                Y[5, j] = row[63 - j]

    check(main, whole_numbers(5, 64), out_idx=[1])


def test_a_ring_that_is_filled_by_hand_stays_one():
    @T.prim_func
    def main(X: T.Tensor((7, 256), "float32"), Y: T.Tensor((7, 256), "float32")):
        with T.Kernel(1, threads=64):
            ring = T.alloc_shared((2, 256), "float32")
            T.async_copy(X[0, :], ring[0, :])
            for step in T.serial(7):
                T.async_copy(X[step + 1, :], ring[(step + 1) % 2, :])
                T.ptx_wait_group(1)
                for j in T.Parallel(256):
                    Y[step, j] = ring[step % 2, 255 - j]
            T.ptx_wait_group(0)

    kernel = check(main, whole_numbers(7, 256), out_idx=[1], ahead="last")
    assert fetches(kernel) and calls(kernel, "wait_copies_1") and kernel.lowered().kernels[0].shared_bytes == 2048

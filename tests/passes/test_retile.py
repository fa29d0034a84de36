"""A tile that threads fill part by part is filled as a whole, where that means the same."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tl2triton.ir import visit
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import For
from tl2triton.passes.canonicalize.retile import retile_fills

f32 = "float32"


def staging(fill, threads=64):
    @T.prim_func
    def main(X: T.Tensor((17, 48), f32), Rows: T.Tensor((16,), "int32"), Y: T.Tensor((16, 48), f32)):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((16, 48), f32)
            T.fill(tile, -9)
            fill(X, Rows, tile, T.get_thread_binding())
            T.sync_threads()
            T.copy(tile, Y)

    return rewritten(retile_fills, main, whole_numbers(17, 48), torch.randperm(16).int() - 3, torch.zeros(16, 48))


def is_retiled(result):
    return any(note.decision == "filled as a whole tile" for note in result.notes)


@T.macro
def in_vectors(X, Rows, tile, t):
    for turn in T.serial(3):
        for e in T.vectorized(4):
            tile[t // 4, turn * 16 + t % 4 * 4 + e] = X[t // 4 + 1, turn * 16 + t % 4 * 4 + e]


def test_a_copy_in_vectors_becomes_a_plain_copy():
    assert show(staging(in_vectors).kernel.body[1]) == "parallel i < 16, j < 48:\n    tile[i, j] = X[i + 1, j]"


@T.macro
def chosen_rows(X, Rows, tile, t):
    row = T.alloc_var("int32")
    if t >= 32:
        for turn in T.serial(4):
            row = Rows[turn * 4 + (t - 32) // 8]
            if row >= 0:
                for u in T.serial(3):
                    source = T.access_ptr(X[row, u * 16 + t % 8 * 2], "r", 2)
                    T.ptx_cp_async(T.access_ptr(tile[turn * 4 + (t - 32) // 8, u * 16 + t % 8 * 2], "w", 2), source, 2)


@T.macro
def through_local_arrays(X, Rows, tile, t):
    pairs, wide = T.alloc_local((2,), f32), T.alloc_local((4,), f32)
    for turn in T.serial(3):
        for e in T.vectorized(2):
            pairs[e] = X[t // 4, turn * 8 + t % 4 * 2 + e]
        for e in T.serial(4):
            wide[e] = pairs[e // 2] * (e % 2 + 1)
        for e in T.vectorized(4):
            tile[t // 4, turn * 16 + t % 4 * 4 + e] = wide[e]


@T.macro
def in_either_arm(X, Rows, tile, t):
    for e in T.serial(8, 12):
        if Rows[t % 16] > 2:
            tile[t % 16, t // 16 * 4 + e] = X[t % 16, e]
        else:
            tile[t % 16, t // 16 * 4 + e] = t


@pytest.mark.parametrize("fill", [chosen_rows, through_local_arrays, in_either_arm])
def test_nothing_is_left_to_the_threads(fill):
    result = staging(fill)
    assert is_retiled(result)
    assert not any(buffer.space.name == "LOCAL" for buffer in visit.buffers(result.kernel.body))


@T.macro
def with_a_running_sum(X, Rows, tile, t):
    total = T.alloc_var(f32)
    for e in T.serial(12):
        total += X[t // 4, e]
        tile[t // 4, t % 4 * 12 + e] = total


@T.macro
def with_gaps(X, Rows, tile, t):
    for e in T.serial(6):
        tile[t // 4, t % 4 * 12 + 2 * e] = X[0, e]


@T.macro
def after_the_source_changes(X, Rows, tile, t):
    old = X[t // 4, t % 4]
    X[t // 4, t % 4] = 77
    tile[t // 4, t % 4] = old


@T.macro
def from_a_neighbour(X, Rows, tile, t):
    for e in T.serial(1, 12):
        tile[t // 4, t % 4 * 12 + e] = tile[t // 4, t % 4 * 12 + e - 1] + X[0, e]


@T.macro
def in_some_iterations_of_an_array(X, Rows, tile, t):
    held = T.alloc_local((4,), f32)
    for e in T.serial(4):
        if X[t // 4, e] > 0:
            held[e] = X[t // 4, e]
    for e in T.serial(4):
        tile[t // 4, t % 4 * 4 + e] = held[e]


@T.macro
def read_between_two_stores(X, Rows, tile, t):
    for e in T.serial(12):
        tile[t // 4, t % 4 * 12 + e] = e
        X[t // 4, t % 4 * 12 + e] = tile[t // 4, t % 4 * 12 + e]
        tile[t // 4, t % 4 * 12 + e] = t


def test_a_read_between_two_stores_sees_the_first():
    assert staging(read_between_two_stores).all(For)


@pytest.mark.parametrize(
    "fill", [with_a_running_sum, with_gaps, after_the_source_changes, from_a_neighbour, in_some_iterations_of_an_array]
)
def test_other_fills_stay_with_their_threads(fill):
    assert not is_retiled(staging(fill))

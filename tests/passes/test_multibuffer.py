"""A ring of stages becomes one tile only where no read needs an older stage."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tl2triton.ir.stmt import For
from tl2triton.passes.buffers.multibuffer import collapse_rings


def summing(fill, stage_read):
    @T.prim_func
    def main(X: T.Tensor((20, 32), "float32"), Y: T.Tensor((32,), "float32"), n: T.int32):
        with T.Kernel(1):
            ring, y = T.alloc_shared((3, 32), "float32"), T.alloc_fragment((32,), "float32")
            T.clear(y)
            for s in T.serial(n):
                T.fill(ring[s % 3, :], s)
            for k in T.serial(n):
                fill(X, ring, k)
                for c in T.Parallel(32):
                    y[c] += ring[stage_read(k), c] * k
            T.copy(y, Y)

    return rewritten(collapse_rings, main, whole_numbers(20, 32), torch.zeros(32), 8)


@T.macro
def whole(X, ring, k):
    stage = k % 3
    T.copy(X[k, :], ring[stage, :])


@T.macro
def then_changed(X, ring, k):
    whole(X, ring, k)
    ring[k % 3, k] = 9


@T.macro
def in_part(X, ring, k):
    T.copy(X[k, :20], ring[k % 3, :20])


@T.macro
def sometimes(X, ring, k):
    if k % 2 == 0:
        whole(X, ring, k)


@T.macro
def then_the_next(X, ring, k):
    whole(X, ring, k)
    if k > 2:
        ring[(k + 1) % 3, 0] = 9


@pytest.mark.parametrize("fill", [whole, then_changed])
def test_a_stage_filled_and_then_read_is_one_tile(fill):
    result = summing(fill, lambda k: k % 3)
    assert result.tiles["ring"] == (32,)
    assert (result.all(For)[-1].kind, result.all(For)[-1].stages) == ("pipelined", 3)


@pytest.mark.parametrize("fill", [in_part, sometimes, then_the_next])
def test_a_stage_that_keeps_older_values_stays(fill):
    assert summing(fill, lambda k: k % 3).tiles["ring"] == (3, 32)


def test_a_read_of_another_stage_keeps_the_ring():
    assert summing(whole, lambda k: (k + 2) % 3).tiles["ring"] == (3, 32)


def test_a_fill_and_a_read_under_the_same_condition():
    @T.prim_func
    def main(X: T.Tensor((20, 32), "float32"), Y: T.Tensor((20, 32), "float32"), n: T.int32):
        with T.Kernel(1):
            ring = T.alloc_shared((2, 32), "float32")
            for k in T.serial(n + 2):
                if k < n:
                    T.copy(X[k, :], ring[k % 2, :])
                T.fill(Y[k, :], 1)
                if k < n and k != 2:
                    T.copy(ring[k & 1, :], Y[k, :])

    assert rewritten(collapse_rings, main, torch.randn(20, 32), torch.zeros(20, 32), 5).tiles["ring"] == (32,)

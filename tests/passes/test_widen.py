"""A thread's short loop becomes an axis, also where its indices have names."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tl2triton.ir.stmt import For
from tl2triton.passes.canonicalize.widen import widen_loops


@pytest.mark.parametrize(("divisor", "shift", "widened"), [(1, 0, True), (2, 0, False), (1, 1, False)])
def test_a_named_index_is_seen_through(divisor, shift, widened):
    @T.prim_func
    def main(X: T.Tensor((32, 12), "float32"), Y: T.Tensor((32, 12), "float32"), part: T.int32):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            mine = T.alloc_local((12,), "float32")
            for e in T.vectorized(4):
                place = e // divisor
                slot = part % 2 * 4 + place
                mine[slot + shift] = mine[slot] * 2 + X[t, slot]
            for e in T.vectorized(12):
                Y[t, e] = mine[e]

    result = rewritten(widen_loops, main, whole_numbers(32, 12), torch.zeros(32, 12), 1)
    assert (not result.all(For)) == widened

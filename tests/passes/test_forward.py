"""A staged copy is read from its source only while the source still holds what was copied."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import Rewritten, rewritten
from tl2triton.passes.buffers.forward import forward_copies
from tl2triton.passes.context import Facts

Row = T.Tensor((64,), "float32")


def forwarded(program, *args):
    return rewritten(forward_copies, program, *args)


def test_a_gathered_copy_keeps_its_bounds_and_its_safe_value():
    @T.prim_func
    def main(X: T.Tensor((100,), "float32"), Y: T.Tensor((2, 64), "float32")):
        with T.Kernel(2) as b:
            T.annotate_safe_value({X: 7})
            x = T.alloc_shared((64,), "float16")
            T.copy(X[b * 64], x)
            for c in T.Parallel(64):
                Y[b, c] = x[c * 5 % 64]

    x, y = torch.randn(100), torch.zeros(2, 64)
    result = forwarded(main, x, y)
    staged = torch.cat([x, torch.full((28,), 7)]).half().float().view(2, 64)
    assert torch.equal(y, staged[:, torch.arange(64) * 5 % 64])
    assert not result.tiles
    assert [note.decision for note in result.notes if note.subject == "x"] == ["no storage, read from its source"]


def test_a_chain_of_copies_and_conditional_updates_is_followed():
    @T.prim_func
    def main(X: T.Tensor((8, 16), "float32"), At: T.Tensor((64,), "uint8"), Y: Row):
        with T.Kernel(1):
            x, turned = T.alloc_shared((8, 16), "float32"), T.alloc_fragment((16, 8), "float32")
            T.copy(X, x)
            T.fill(turned, -1)
            for i, j in T.Parallel(8, 16):
                doubled = x[i, j] * 2
                if doubled > 0:
                    turned[j, i] = doubled + i
            for c in T.Parallel(64):
                Y[c] = turned[At[c], c % 8]

    assert not forwarded(main, torch.randn(8, 16), torch.randint(0, 16, (64,)).byte(), torch.zeros(64)).tiles


def test_whole_reads_keep_the_tile():
    @T.prim_func
    def main(X: Row, Y: Row):
        with T.Kernel(1):
            x = T.alloc_shared((64,), "float32")
            T.copy(X, x)
            for c in T.Parallel(64):
                Y[c] = x[c] - x[63 - c]

    result = forwarded(main, torch.randn(64), torch.zeros(64))
    assert [note.decision for note in result.notes if note.subject == "x"] == ["partly read from its source"]


@pytest.mark.parametrize("when", ["before", "during", "in an earlier iteration", "in a branch"])
def test_a_write_to_the_source_stops_it(when):
    @T.prim_func
    def main(X: Row, Y: T.Tensor((20, 64), "float32"), flag: T.int32):
        with T.Kernel(1):
            x = T.alloc_shared((64,), "float32")
            T.copy(X, x)
            if when == "before" or (when == "in a branch" and flag > 0):
                T.clear(X)
            for k in T.serial(20 if when == "in an earlier iteration" else 1):
                for c in T.Parallel(64):
                    if when == "during":
                        X[c] = x[63 - c]
                    else:
                        Y[k, c] = x[63 - c]
                if when == "in an earlier iteration":
                    T.clear(X)

    result = forwarded(main, torch.randn(64), torch.zeros(20, 64), 1)
    assert result.kernel.body == result.before.body


def test_arguments_that_may_overlap_stop_it():
    @T.prim_func
    def main(X: Row, Y: Row):
        with T.Kernel(1):
            x = T.alloc_shared((64,), "float32")
            T.copy(X, x)
            for c in T.Parallel(64):
                Y[c] = x[63 - c]

    x = torch.randn(64)
    assert Rewritten(forward_copies, main, x, x, facts=Facts(overlapping=True)).tiles
    assert not Rewritten(forward_copies, main, x, torch.zeros(64)).tiles
    expected = x.flip(0)
    forwarded(main, x.clone(), x.clone())
    rewritten(forward_copies, main, x, x, facts=Facts(overlapping=True))
    assert torch.equal(x, expected)


@pytest.mark.parametrize("change", ["an element", "a branch", "a later iteration", "a variable"])
def test_a_tile_that_changes_is_not_read_from_a_stale_source(change):
    @T.prim_func
    def main(X: T.Tensor((21, 64), "float32"), Y: T.Tensor((20, 64), "float32"), flag: T.int32):
        with T.Kernel(1):
            x, row = T.alloc_shared((64,), "float32"), T.alloc_var("int32", init=flag)
            for c in T.Parallel(64):
                x[c] = X[row if change == "a variable" else 0, c]
            row += 1
            if change == "an element":
                x[5] = 0
            if change == "a branch" and flag > 0:
                T.copy(X[1, 0], x)
            for k in T.serial(20):
                for c in T.Parallel(64):
                    Y[k, c] = x[63 - c]
                if change == "a later iteration":
                    T.copy(X[k + 1, 0], x)

    assert "x" in forwarded(main, torch.randn(21, 64), torch.zeros(20, 64), 1).tiles


def test_threads_read_a_tile_that_each_iteration_stages():
    @T.prim_func
    def main(X: T.Tensor((20, 96), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            t, x, total = T.get_thread_binding(), T.alloc_shared((96,), "float32"), T.alloc_var("float32")
            for k in T.Pipelined(20, num_stages=2):
                T.copy(X[k, 0], x)
                for e in T.serial(3):
                    total += x[3 * t + e]
            Y[t] = total

    assert "x" not in forwarded(main, torch.randn(20, 96), torch.zeros(32)).tiles

"""A view shares its buffer's bits, in row-major order."""

import itertools

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tl2triton.backends.tile import pipeline
from tl2triton.errors import UnsupportedError
from tl2triton.passes.canonicalize.views import resolve_views


@pytest.mark.parametrize("shape", [(96,), (4, 24), (3, 2, 16), (32, 3)])
def test_a_reshape_reads_and_writes_the_same_elements(shape):
    @T.prim_func
    def main(X: T.Tensor((6, 16), "float32"), Seen: T.Tensor(shape, "float32"), Y: T.Tensor((6, 16), "float32")):
        with T.Kernel(1):
            x = T.alloc_shared((6, 16), "float32")
            view = T.reshape(x, shape)
            T.copy(X, x)
            T.copy(view, Seen)
            T.cumsum(view, dim=0)
            T.copy(x, Y)

    x, seen, y = whole_numbers(6, 16), torch.zeros(shape), torch.zeros(6, 16)
    assert len(rewritten(resolve_views, main, x, seen, y).tiles) == 1
    assert torch.equal(seen, x.view(shape))
    assert torch.equal(y, x.view(shape).cumsum(0).view(6, 16))


@pytest.mark.parametrize(
    "own, other", list(itertools.permutations(["uint8", "float32", "int64"], 2)) + [("float16", "int16")]
)
def test_a_view_of_another_type_reinterprets(own, other):
    x = torch.randint(0, 100, (4, 64), dtype=torch.uint8).view(getattr(torch, own))
    seen = torch.zeros_like(x.view(getattr(torch, other)))
    shape, other_shape = tuple(x.shape), tuple(seen.shape)

    @T.prim_func
    def main(X: T.Tensor(shape, own), Seen: T.Tensor(other_shape, other), Y: T.Tensor(shape, own)):
        with T.Kernel(1):
            x = T.alloc_shared(shape, own)
            view = T.view(x, other_shape, other)
            T.copy(X, x)
            T.copy(view, Seen)
            for i in T.Parallel(4):
                view[i, i + 1] = 3
            T.copy(x, Y)

    y, expected = torch.zeros_like(x), x.clone()
    expected.view(seen.dtype)[range(4), range(1, 5)] = 3
    rewritten(resolve_views, main, x, seen, y)
    assert torch.equal(seen.view(torch.uint8), x.view(torch.uint8))
    assert torch.equal(y.view(torch.uint8), expected.view(torch.uint8))


def test_a_reduction_over_a_reshaped_fragment():
    @T.prim_func
    def main(X: T.Tensor((4, 96), "float32"), Y: T.Tensor((4, 3), "float32")):
        with T.Kernel(1):
            x, y = T.alloc_fragment((4, 96), "float32"), T.alloc_fragment((4, 3), "float32")
            T.copy(X, x)
            T.reduce_max(T.reshape(x, (4, 3, 32)), y, dim=2)
            T.copy(y, Y)

    x, y = torch.randn(4, 96), torch.zeros(4, 3)
    rewritten(resolve_views, main, x, y)
    assert torch.equal(y, x.view(4, 3, 32).amax(2))


def counting(dtype):
    @T.prim_func
    def main(Y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=32):
            t, counts = T.get_thread_binding(), T.alloc_shared((8,), "int32")
            view = T.view(counts, dtype=dtype)
            T.clear(view)
            T.atomic_add(counts[t % 8], 1)
            T.atomic_add(view[t % 4], 2)
            T.copy(counts, Y)

    return main


def test_atomics_through_a_view():
    y = torch.zeros(8, dtype=torch.int32)
    rewritten(resolve_views, counting("uint32"), y)
    assert y.tolist() == [20] * 4 + [4] * 4
    with pytest.raises(UnsupportedError, match="counts takes int32 atomics, and is also updated here as float32"):
        pipeline.lower(counting("float32").program)

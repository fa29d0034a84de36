"""The time from TileLang to Triton source: for attention, and for a body at two lengths."""

import functools
import timeit

import tilelang
import tilelang.language as T

from bench import cases
from bench.rows import ROWS

SHORT, LONG = 5, 50


@T.macro
def _layer(X, x, peak, index):
    for i, j in T.Parallel(32, 128):
        x[i, j] = T.exp(x[i, j]) + X[index, i, j]
    T.reduce_max(x, peak, dim=1)
    for i, j in T.Parallel(32, 128):
        x[i, j] -= peak[i]


def _layers(count, *buffers):
    for index in range(count):
        _layer(*buffers, index)


def _chain(count):
    @T.prim_func
    def chain(X: T.Tensor((count, 32, 128), "float32"), Y: T.Tensor((32, 128), "float32")):
        with T.Kernel(1):
            x = T.alloc_fragment((32, 128), "float32")
            peak = T.alloc_fragment((32,), "float32")
            T.clear(x)
            _layers(count, X, x, peak)
            T.copy(x, Y)

    return tilelang.compile(chain)


def _seconds(makers):
    """The least time that it takes to make one of these kernels and print it for sm_90."""
    return min(timeit.timeit(lambda make=make: make().get_kernel_source(target="sm_90"), number=1) for make in makers)


def measure():
    """The attention kernels differ in one size, since a factory remembers what it has made."""
    row = next(row for row in ROWS if row.name == "causal-2-stages")
    attention = functools.partial(cases.example(row)[0], **row.shape, **row.tiles[0])
    return {
        "attention": _seconds(functools.partial(attention, batch=batch) for batch in (2, 3, 4)),
        "short": _seconds([functools.partial(_chain, SHORT)] * 3),
        "ten_times_longer": _seconds([functools.partial(_chain, LONG)] * 2),
    }

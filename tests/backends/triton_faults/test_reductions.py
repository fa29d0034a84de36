"""Reductions that Triton would wrongly move out of their loop, or take for a matmul."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.triton_faults.support import blank, check_compiled, run, source, whole

STEPS, ROWS, COLS = 4, 16, 256
UPDATES = {
    "product": lambda old, new: old * new,
    "moving average": lambda old, new: old * 0.5 + new,
    "magnitude of the last": lambda old, new: T.abs(new),
    "negated last": lambda old, new: -new,
    "difference": lambda old, new: old - new,
    "reversed difference": lambda old, new: new - old,
    "largest": lambda old, new: T.max(old, new),
    "last plus one": lambda old, new: new + 1,
    "last": lambda old, new: new,
    "choice": lambda old, new: T.if_then_else(old > 0, old, new),
    "sum": lambda old, new: old + new,
}


def carried(
    update, reduce=T.reduce_sum, finish=lambda x: x, transposed=False, rows=ROWS, columns=COLS, dtype="float32"
):
    @T.prim_func
    def main(
        X: T.Tensor((STEPS, columns, rows) if transposed else (STEPS, rows, columns), dtype),
        Y: T.Tensor((rows,), dtype),
        steps: T.int32,
    ):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((rows, columns), dtype)
            new, kept = T.alloc_fragment((rows,), dtype), T.alloc_fragment((rows,), dtype)
            T.fill(kept, 1)
            for k in T.serial(steps):
                for i, j in T.Parallel(rows, columns):
                    tile[i, j] = X[k, j, i] if transposed else X[k, i, j]
                reduce(tile, new, dim=1)
                for i in T.Parallel(rows):
                    kept[i] = update(kept[i], new[i])
            for i in T.Parallel(rows):
                Y[i] = finish(kept[i])

    x = whole(*main.params[0].shape, dtype=getattr(torch, dtype), limit=1 if reduce is T.reduce_sum else 999)
    return main, x, blank(rows, dtype=x.dtype), 3


@pytest.mark.parametrize("name", UPDATES)
def test_a_sum_may_update_a_carried_value_in_any_way(name):
    check_compiled(*carried(UPDATES[name]))


@pytest.mark.parametrize("reduce", [T.reduce_max, T.reduce_min])
@pytest.mark.parametrize("name", ["sum", "largest", "last"])
def test_so_may_an_extreme(name, reduce):
    check_compiled(*carried(UPDATES[name], reduce))


@pytest.mark.parametrize(
    "settings",
    [
        {"finish": lambda x: x * x},
        {"transposed": True},
        {"transposed": True, "rows": 1024, "columns": 4},
        {"dtype": "float64"},
    ],
    ids=["read twice", "transposed", "transposed and tall", "float64"],
)
def test_a_plain_total(settings):
    check_compiled(*carried(UPDATES["sum"], **settings), num_warps=4)


def test_a_total_that_triton_moves_rightly_is_left_to_it():
    assert "opaque" not in source(carried(UPDATES["sum"])[0])


@pytest.mark.parametrize("where", ["before", "after", "branch", "inner loop", "outer loop"])
def test_a_total_that_is_also_used_in_its_loop(where):
    @T.prim_func
    def main(X: T.Tensor((STEPS, ROWS, COLS), "float32"), Y: T.Tensor((STEPS + 1, ROWS), "float32"), n: T.int32):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((ROWS, COLS), "float32")
            new, total = T.alloc_fragment((ROWS,), "float32"), T.alloc_fragment((ROWS,), "float32")
            T.clear(total)
            for k in T.serial(STEPS):
                T.copy(X[k, :, :], tile)
                if where in ("before", "after"):
                    if where == "before":
                        T.copy(total, Y[k, :])
                    T.reduce_sum(tile, total, dim=1, clear=False)
                    if where == "after":
                        T.copy(total, Y[k, :])
                elif where == "outer loop":
                    for m in T.serial(n):
                        T.copy(X[m, :, :], tile)
                        T.reduce_sum(tile, total, dim=1, clear=False)
                    T.copy(total, Y[k, :])
                else:
                    T.reduce_sum(tile, new, dim=1)
                    if where == "branch":
                        if k != n:
                            Y[k, 0] = 0
                            for i in T.Parallel(ROWS):
                                total[i] += new[i]
                    else:
                        for _ in T.serial(n):
                            for i in T.Parallel(ROWS):
                                total[i] += new[i]
            T.copy(total, Y[STEPS, :])

    check_compiled(main, whole(STEPS, ROWS, COLS), blank(STEPS + 1, ROWS), 2)


def test_two_totals_of_one_loop():
    @T.prim_func
    def main(X: T.Tensor((STEPS, ROWS, COLS), "float32"), Y: T.Tensor((2, ROWS), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((ROWS, COLS), "float32")
            total, top = T.alloc_fragment((ROWS,), "float32"), T.alloc_fragment((ROWS,), "float32")
            T.fill(total, 3)
            T.fill(top, 49)
            for k in T.serial(STEPS):
                T.copy(X[k, :, :], tile)
                T.reduce_sum(tile, total, dim=1, clear=False)
                T.reduce_max(tile, top, dim=1, clear=False)
            T.copy(total, Y[0, :])
            T.copy(top, Y[1, :])

    check_compiled(main, whole(STEPS, ROWS, COLS), blank(2, ROWS))


def test_softmax_in_three_passes():
    @T.prim_func
    def main(X: T.Tensor((ROWS, STEPS * COLS), "float32"), Y: T.Tensor((ROWS, STEPS * COLS), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((ROWS, COLS), "float32")
            top, total = T.alloc_fragment((ROWS,), "float32"), T.alloc_fragment((ROWS,), "float32")
            T.fill(top, -T.infinity("float32"))
            T.clear(total)
            for k in T.serial(STEPS):
                T.copy(X[0, k * COLS], tile)
                T.reduce_max(tile, top, dim=1, clear=False)
            for k in T.serial(STEPS):
                for i, j in T.Parallel(ROWS, COLS):
                    tile[i, j] = T.exp(X[i, k * COLS + j] - top[i])
                T.reduce_sum(tile, total, dim=1, clear=False)
            for k in T.serial(STEPS):
                for i, j in T.Parallel(ROWS, COLS):
                    Y[i, k * COLS + j] = T.exp(X[i, k * COLS + j] - top[i]) / total[i]

    x = torch.randn(ROWS, STEPS * COLS)
    torch.testing.assert_close(run(main, x, blank(*x.shape))[1], x.softmax(1), rtol=1e-4, atol=0)


PRODUCTS = {
    "matmul": lambda a, b, i, k, j: a[i, k] * b[k, j],
    "swapped": lambda a, b, i, k, j: b[k, j] * a[i, k],
    "transposed": lambda a, b, i, k, j: a[k, i] * b[j, k],
    "vector": lambda a, b, i, k, j: a[i, k] * b[0, j],
}


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_sum_of_products_is_no_matmul_in_tf32(name, dim):
    n = 16

    @T.prim_func
    def main(A: T.Tensor((n, n), "float32"), B: T.Tensor((n, n), "float32"), C: T.Tensor((n, n), "float32")):
        with T.Kernel(1, threads=128):
            terms, c = T.alloc_fragment((n, n, n), "float32"), T.alloc_fragment((n, n), "float32")
            for i, k, j in T.Parallel(n, n, n):
                terms[i, k, j] = PRODUCTS[name](A, B, i, k, j)
            T.reduce_sum(terms, c, dim=dim)
            T.copy(c, C)

    check_compiled(main, whole(n, n, limit=30000), whole(n, n, limit=4), blank(n, n))


@pytest.mark.parametrize("shape", [(32, 32, 32), (16, 4, 16), (16, 16, 16, 2)], ids=str)
def test_products_added_up_by_a_parallel_loop(shape):
    rows, depth, columns, copies = (*shape, 1)[:4]

    @T.prim_func
    def main(
        A: T.Tensor((rows, depth, copies), "float32"),
        B: T.Tensor((depth, columns, copies), "float32"),
        C: T.Tensor((rows, columns, copies), "float32"),
    ):
        with T.Kernel(1, threads=128):
            c = T.alloc_shared((rows, columns, copies), "float32")
            T.clear(c)
            for i, k, j, m in T.Parallel(rows, depth, columns, copies):
                T.atomic_add(c[i, j, m], A[i, k, m] * B[k, j, m])
            T.copy(c, C)

    a, b = whole(rows, depth, copies, limit=30000), whole(depth, columns, copies, limit=4)
    check_compiled(main, a, b, blank(rows, columns, copies))


@pytest.mark.parametrize("use", ["sum", "maximum down", "bits", "pick"])
@pytest.mark.parametrize("shape,view,warps", [((16, 2), (4, 8), 1), ((128, 2), (8, 32), 4), ((64, 8), (32, 16), 4)])
def test_a_reduction_of_a_transposed_tile_seen_in_another_shape(shape, view, warps, use):
    dtype = {"bits": "int32", "pick": "float16"}.get(use, "float32")
    length = view[use == "maximum down"]

    @T.prim_func
    def main(X: T.Tensor(shape[::-1], dtype), Y: T.Tensor((length,), dtype), n: T.int32):
        with T.Kernel(1, threads=128):
            tile, result = T.alloc_fragment(view, dtype), T.alloc_fragment((length,), dtype)
            given = T.reshape(tile, shape)
            for i, j in T.Parallel(*shape):
                given[i, j] = X[j, i]
            if use == "pick":
                for i in T.Parallel(length):
                    result[i] = tile[i, n]
            else:
                reduce = {"sum": T.reduce_sum, "bits": T.reduce_bitxor}.get(use, T.reduce_max)
                reduce(tile, result, dim=int(use != "maximum down"))
            T.copy(result, Y)

    x = whole(*shape[::-1], dtype=getattr(torch, dtype), limit=999)
    check_compiled(main, x, blank(length, dtype=x.dtype), 5, num_warps=warps)

"""Loops that Triton would run too often or too seldom, or fail to compile."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.triton_faults.support import blank, check_compiled, run, source, whole

ROWS, COLS = 16, 64


@pytest.mark.parametrize("condition", ["flag", "loaded number", "tested twice", "tile", "counter"])
def test_a_while_loop_carries_a_tile(condition):
    @T.prim_func
    def main(
        X: T.Tensor((8, ROWS, COLS), "float32"), More: T.Tensor((8,), "int32"), Y: T.Tensor((ROWS, COLS), "float32")
    ):
        with T.Kernel(1, threads=128):
            going, left, k = T.alloc_var("bool"), T.alloc_var("int32"), T.alloc_var("int32")
            marks, total = T.alloc_fragment((8,), "int32"), T.alloc_fragment((ROWS, COLS), "float32")
            going, left, k = True, 1, 0
            T.fill(marks, 1)
            T.clear(total)
            while {"flag": going, "tile": marks[5] > 0, "counter": k < More[0] + 2}.get(condition, left != 0):
                if condition != "tested twice" or left != 0:
                    for i, j in T.Parallel(ROWS, COLS):
                        total[i, j] += X[k, i, j]
                going = More[k] != 0
                left = More[k]
                for i in T.Parallel(8):
                    marks[i] = More[k] * i
                k += 1
            T.copy(total, Y)

    x = whole(8, ROWS, COLS)
    assert torch.equal(run(main, x, torch.tensor([1, 1, 0, 1, 0, 0, 0, 0]).int(), blank(ROWS, COLS))[2], x[:3].sum(0))


@pytest.mark.parametrize("form", ["jumps", "nested", "matmul", "until small"])
def test_other_while_loops_that_carry_a_tile(form):
    @T.prim_func
    def main(X: T.Tensor((8, 32, 32), "float16"), More: T.Tensor((8,), "int32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=128):
            going, inner, k, m = T.alloc_var("bool"), T.alloc_var("bool"), T.alloc_var("int32"), T.alloc_var("int32")
            total, a = T.alloc_fragment((32, 32), "float32"), T.alloc_shared((32, 32), "float16")
            sizes, largest = T.alloc_fragment((32,), "float32"), T.alloc_fragment((1,), "float32")
            going, k = True, 0
            T.copy(X[7, :, :], total)
            T.fill(largest, 9)
            while largest[0] > 1 if form == "until small" else going:
                k += 1
                going = More[k] != 0
                if form == "matmul":
                    T.copy(X[k, :, :], a)
                    T.gemm(a, a, total)
                elif form == "nested":
                    inner, m = True, 0
                    while inner:
                        for i, j in T.Parallel(32, 32):
                            total[i, j] += X[m, i, j]
                        m += 1
                        inner = m < More[k]
                else:
                    if form == "jumps" and More[k] == 2:
                        continue
                    for i, j in T.Parallel(32, 32):
                        total[i, j] *= 0.5
                    T.reduce_absmax(total, sizes, dim=1)
                    T.reduce_max(sizes, largest, dim=0)
            T.copy(total, Y)

    more = torch.tensor([1, 2, 3, 1, 0, 1, 0, 0]).int()
    check_compiled(main, whole(8, 32, 32, dtype=torch.half, limit=8), more, blank(32, 32))


def persistent(steps, waits=False):
    @T.prim_func
    def main(
        A: T.Tensor((128, 128), "float16"),
        B: T.Tensor((128, 64), "float16"),
        C: T.Tensor((128, 64), "float32"),
        n: T.int32,
    ):
        with T.Kernel(2, threads=128) as m:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc, count = T.alloc_fragment((64, 64), "float32"), T.alloc_var("int32")
            T.clear(acc)
            for k in steps(n, m):
                T.copy(A[m * 64, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
            count = 0
            if waits:
                while count * count < n:
                    count += 1
            for i, j in T.Parallel(64, 64):
                C[m * 64 + i, j] = acc[i, j] + count

    return main, whole(128, 128, dtype=torch.half, limit=4), whole(128, 64, dtype=torch.half, limit=4), blank(128, 64)


RANGES = {
    "from two": lambda n, m: T.Pipelined(2, n, num_stages=2),
    "negative count": lambda n, m: T.Pipelined(n - 2, num_stages=2),
    "from the block": lambda n, m: T.Pipelined(m * 2, n, num_stages=2),
    "backwards": lambda n, m: T.serial(n - 1, 1, -1),
}


@pytest.mark.parametrize("name,n", [*((name, 1) for name in RANGES), ("from two", 4)])
def test_a_persistent_matmul_over_a_range_that_may_be_empty(name, n):
    check_compiled(*persistent(RANGES[name]), n, persistent=True)


def test_a_persistent_matmul_beside_a_while_loop():
    check_compiled(*persistent(RANGES["from two"], waits=True), 4, persistent=True)


@pytest.mark.parametrize(
    "dtype,start,stop,step",
    [
        ("uint32", 5, 9, 1),
        ("uint16", 5, 65000, 20000),
        ("uint8", 0, 200, 1),
        ("int8", -100, 127, 50),
    ],
)
def test_a_loop_whose_bounds_fill_their_type(dtype, start, stop, step):
    @T.prim_func
    def main(Bounds: T.Tensor((2,), dtype), Seen: T.Tensor((2,), "int64")):
        with T.Kernel(1, threads=32):
            count, last = T.alloc_var("int64"), T.alloc_var("int64")
            count, last = 0, 0
            first = Bounds[0]
            for k in T.serial(first, Bounds[1], T.cast(step, dtype)):
                count += 1
                last = T.cast(k, "int64") - T.cast(first, "int64")
            Seen[0], Seen[1] = count, last

    steps = range(start, stop, step)
    seen = run(main, torch.tensor([start, stop], dtype=getattr(torch, dtype)), blank(2, dtype=torch.int64))[1]
    assert seen.tolist() == [len(steps), steps[-1] - start if steps else 0]


@pytest.mark.parametrize("second", ["same accumulator", "reads the state", "apart"])
def test_matmuls_chained_through_a_carried_accumulator_are_not_pipelined_on_sm_100(second):
    @T.prim_func
    def main(A: T.Tensor((64, 512), "float16"), B: T.Tensor((512, 64), "float16"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b, held = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            state, other = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(state)
            T.clear(other)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.copy(state if second == "reads the state" else a, held)
                T.gemm(a, b, state)
                T.gemm(b, held, state if second == "same accumulator" else other)
            T.copy(state, C[0, :, :])
            T.copy(other, C[1, :, :])

    assert "tl.range(8, num_stages=" in source(main)
    assert ("tl.range(8, num_stages=" in source(main, "sm_100")) == (second == "apart")


@pytest.mark.filterwarnings("ignore::tl2triton.failures.FallbackWarning")
def test_a_recurrence_along_a_row_has_a_plan_that_compiles():
    @T.prim_func
    def main(
        step: T.int32, X: T.Tensor((5, 5, 3), "int16"), Table: T.Tensor((64,), "int32"), Y: T.Tensor((3, 32), "float16")
    ):
        with T.Kernel(1, threads=128):
            rows = T.alloc_fragment((3, 32), "float16")
            T.fill(rows, step * -7.0)
            for i in T.Parallel(3):
                for k in T.serial(8):
                    found = Table[T.cast(X[i % 2, (2 * k + 1) % 5, k], "int32") % 64]
                    rows[i, k // 2] = (T.cast(rows[i, 7 - k], "int32") + found) % 100
            T.copy(rows, Y)

    args = 2, whole(5, 5, 3, dtype=torch.int16), whole(64, dtype=torch.int32), blank(3, 32, dtype=torch.float16)
    check_compiled(main, *args)
    check_compiled(main, *args, step_down=3)
    assert "take(" in source(main) and "take(" not in source(main, step_down=3)

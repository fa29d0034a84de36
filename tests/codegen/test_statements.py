"""The statements of a tile kernel are those that a person would write, and compute what the program says."""

import ast
import math
import re

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.backends.triton_faults.support import check_compiled
from tests.processes import python
from tests.rewrites import whole_numbers
from tests.support import check
from tl2triton.export.translate import translate
from tl2triton.passes.context import Facts

NAN, INF = math.nan, math.inf


def body_of(program, **facts):
    kernel = tl2triton.compile(program, backend="triton")
    module = next(kernel.variants(Facts(**facts), kernel.options)).module
    (function,) = (x for x in ast.parse(module.source).body if getattr(x, "name", "") in module.functions.values())
    return "\n".join(map(ast.unparse, function.body))


def checked(program, *args):
    check(program, *args, compiles=False, backend="triton")
    return body_of(program)


@pytest.mark.parametrize("dtype", ["int64", "uint32", "int8"])
def test_a_constant_is_a_literal_in_any_type(dtype):
    @T.prim_func
    def main(X: T.Tensor((8,), dtype), Y: T.Tensor((8,), dtype)):
        with T.Kernel(1):
            first = X[0] * T.cast(3, dtype)
            for i in T.Parallel(8):
                rest = T.cast(100, dtype) - T.max(X[i], T.cast(2, dtype)) // T.cast(2, dtype)
                Y[i] = T.if_then_else(X[i] != T.cast(4, dtype), rest + first, T.cast(7, dtype))

    x = torch.arange(8).to(getattr(torch, dtype))
    body = checked(main, x, x.clone())
    assert "tl.full" not in body and "tl.cast" not in body


def test_a_constant_keeps_its_type_beside_what_the_interpreter_holds_narrower():
    @T.prim_func
    def main(Y: T.Tensor((2,), "int64"), seed: T.int64):
        with T.Kernel(1):
            Y[0] = seed * 1103515245
            Y[1] = seed & 255

    body = checked(main, torch.zeros(2, dtype=torch.int64), 1000)
    assert "seed * tl.full((), 1103515245" in body and "seed & 255" in body


@pytest.mark.parametrize(("otherwise", "other"), [(0, "0.0"), (-INF, "float('-inf')")])
def test_an_if_and_its_else_are_one_masked_load(otherwise, other):
    @T.prim_func
    def main(X: T.Tensor((4, 16), "float16"), Y: T.Tensor((4, 16), "float32"), n: T.int32):
        with T.Kernel(1):
            n = T.min(n, 4)
            x, y = T.alloc_fragment((4, 16), "float32"), T.alloc_fragment((4, 16), "float32")
            for i, j in T.Parallel(4, 16):
                if i < n:
                    x[i, j] = X[i, j]
                    y[i, j] = X[3 - i, j]
                else:
                    x[i, j] = otherwise
                    y[i, j] = otherwise
            for i, j in T.Parallel(4, 16):
                Y[i, j] = x[i, j] + y[i, j]

    body = checked(main, whole_numbers(4, 16, dtype=torch.float16), torch.empty(4, 16), 3)
    assert "where" not in body and "zeros" not in body and body.count(f"other={other}") == 2


def test_a_load_past_its_tensor_still_gives_zero_and_not_the_else():
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((16,), "float32"), n: T.int32):
        with T.Kernel(1):
            for i in T.Parallel(16):
                Y[i] = T.if_then_else(i < n, X[i], 5.0)

    y = torch.empty(16)
    assert "where" in checked(main, torch.ones(8), y, 12)
    assert y.tolist() == [1] * 8 + [0] * 4 + [5] * 4


def test_a_chain_of_arms_is_one_assignment():
    @T.prim_func
    def main(X: T.Tensor((16,), "float32"), Y: T.Tensor((16,), "float32")):
        with T.Kernel(1):
            y = T.alloc_fragment((16,), "float32")
            for i in T.Parallel(16):
                if X[i] < 0:
                    y[i] = -1
                elif X[i] > 2:
                    y[i] = 2
                else:
                    y[i] = X[i]
            T.copy(y, Y)

    assert checked(main, whole_numbers(16), torch.empty(16)).count("y = ") == 1


@pytest.mark.parametrize("n", [0, 1])
def test_a_branch_round_a_load_is_its_mask(n):
    @T.prim_func
    def main(X: T.Tensor((2, 16), "float32"), Y: T.Tensor((2, 16), "float32"), n: T.int32):
        with T.Kernel(2) as b:
            x = T.alloc_fragment((16,), "float32")
            if b < n:
                T.copy(X[b, :], x)
            else:
                T.clear(x)
            T.copy(x, Y[b, :])

    assert "if " not in checked(main, whole_numbers(2, 16), torch.empty(2, 16), n)


def rows_with_nan():
    x = whole_numbers(4, 16)
    x[1], x[2, :3], x[3] = NAN, NAN, -INF
    return x


def test_a_softmax_needs_no_maximum_with_minus_infinity():
    @T.prim_func
    def main(X: T.Tensor((4, 16), "float32"), Y: T.Tensor((4, 16), "float32"), Lse: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            x, top, total = T.alloc_fragment((4, 16), "float32"), *(T.alloc_fragment((4,), "float32") for _ in "ab")
            T.copy(X, x)
            T.reduce_max(x, top, dim=1)
            for i, j in T.Parallel(4, 16):
                x[i, j] = T.exp2(x[i, j] - top[i])
            T.reduce_sum(x, total, dim=1)
            T.copy(x, Y)
            for i in T.Parallel(4):
                Lse[i] = T.log2(total[i]) + top[i]

    assert "maximum" not in checked(main, rows_with_nan(), torch.empty(4, 16), torch.empty(4))


def test_a_running_maximum_needs_none_either():
    @T.prim_func
    def main(X: T.Tensor((4, 16), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            x, top, old = T.alloc_fragment((4, 8), "float32"), *(T.alloc_fragment((4,), "float32") for _ in "ab")
            T.fill(top, -INF)
            for k in T.serial(2):
                T.copy(X[0, k * 8], x)
                T.copy(top, old)
                T.fill(top, -INF)
                T.reduce_max(x, top, dim=1, clear=False)
                for i in T.Parallel(4):
                    top[i] = T.max(top[i], old[i])
            T.copy(top, Y)

    body = checked(main, rows_with_nan(), torch.empty(4))
    assert body.count("maximum") == body.count("-inf") == 1


@pytest.mark.parametrize("use", ["stored", "with another row", "with a load", "after a loop"])
def test_it_stays_where_a_row_of_nan_would_show(use):
    @T.prim_func
    def main(X: T.Tensor((4, 4), "float32"), Y: T.Tensor((4, 4), "float32")):
        with T.Kernel(1):
            x, top = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(X, x)
            for _ in T.serial(2 if use == "after a loop" else 1):
                T.reduce_max(x, top, dim=1)
            for i, j in T.Parallel(4, 4):
                ways = {"with another row": x[i, j] - top[j], "with a load": T.max(top[i], X[1, j])}
                Y[i, j] = ways.get(use, top[i])

    assert "-inf" in checked(main, rows_with_nan()[:, :4].contiguous(), torch.empty(4, 4))


def test_a_sum_drops_its_zero_only_if_no_sign_is_lost():
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((2, 8), "float32")):
        with T.Kernel(1):
            signed, positive = T.alloc_fragment((8,), "float32"), T.alloc_fragment((8,), "float32")
            T.clear(signed)
            T.clear(positive)
            for i in T.Parallel(8):
                signed[i] += X[i]
                positive[i] += T.abs(X[i])
            T.copy(signed, Y[0, :])
            T.copy(positive, Y[1, :])

    y = torch.empty(2, 8)
    body = checked(main, torch.full((8,), -0.0), y)
    assert "signed +=" in body and "positive +=" not in body and not y.signbit().any()


def test_padding_is_masked_once():
    @T.prim_func
    def main(X: T.Tensor((24,), "float32"), Y: T.Tensor((1,), "float32"), Z: T.Tensor((24,), "float32")):
        with T.Kernel(1):
            x, squares, total = (T.alloc_fragment((n,), "float32") for n in (24, 24, 1))
            T.copy(X, x)
            for i in T.Parallel(24):
                squares[i] = x[i] * x[i]
            T.reduce_sum(squares, total, dim=0)
            T.copy(total, Y)
            for i in T.Parallel(24):
                if i < 20:
                    Z[i] = x[i]

    body = checked(main, whole_numbers(24), torch.empty(1), torch.zeros(24))
    assert "tl.sum(squares, axis=0)" in body and "&" not in body


@pytest.mark.parametrize(("last", "step", "masks"), [(4, 0, 0), (5, 0, 1), (4, 1, 1)])
def test_a_variable_that_stays_in_bounds_needs_no_mask(last, step, masks):
    @T.prim_func
    def main(X: T.Tensor((4, 8), "float32"), Y: T.Tensor((8,), "float32"), n: T.int32):
        with T.Kernel(1):
            row = T.alloc_var("int32", init=0)
            for k in T.serial(last):
                row = T.if_then_else(k < n, k, row + step)
            T.copy(X[row, :], Y)

    assert checked(main, whole_numbers(4, 8), torch.empty(8), 5 - 3 * step).count("mask=") == masks


@pytest.mark.parametrize("n", [-70, 0, 70])
def test_a_trip_count_is_a_plain_cdiv(n):
    @T.prim_func
    def main(Y: T.Tensor((2,), "int32"), n: T.int32):
        with T.Kernel(1):
            for k in T.serial(T.ceildiv(n, 64)):
                Y[0] = k + 1
            Y[1] = T.ceildiv(n - 1, 64)

    body = checked(main, torch.zeros(2, dtype=torch.int32), n)
    assert "range(tl.cdiv(n, 64))" in body and "ceildiv(n - 1, 64)" in body


def test_the_authors_index_keeps_its_name():
    @T.prim_func
    def main(X: T.Tensor((100, 8), "float32"), Y: T.Tensor((100, 8), "float32")):
        with T.Kernel(4) as bx:
            for i, d in T.Parallel(32, 8):
                token = bx * 32 + i
                Y[token, d] = X[token, d] * 2

    body = checked(main, whole_numbers(100, 8), torch.empty(100, 8))
    assert "token = bx * 32 + tl.arange(0, 32)" in body and "X + token[:, None] * 8 + d[None, :]" in body


def test_a_name_passes_on_only_where_triton_allows():
    @T.prim_func
    def main(X: T.Tensor((4, 8), "float32"), Y: T.Tensor((8,), "float32"), n: T.int32):
        with T.Kernel(1):
            total = T.alloc_fragment((8,), "float32")
            T.clear(total)

            @T.macro
            def add(x):
                part = x + x
                for i in T.Parallel(8):
                    total[i] += part * X[0, i] + part

            for k in T.serial(n):
                add(X[k, 1])
            add(T.cast(X[1, 2], "int32"))
            add(T.cast(X[2, 2], "float16"))
            for k in T.serial(n):
                add(T.cast(X[k, 3], "int8"))
            if n > 1:
                add(X[3, 3])
            else:
                add(T.cast(X[3, 4], "int32"))
            T.copy(total, Y)

    check_compiled(main, whole_numbers(4, 8), torch.zeros(8), 3)
    assert re.findall(r"(part\w*) = ", body_of(main)) == ["part"] * 3 + ["part_2"] * 2 + ["part_3"]


M, N = T.dynamic("M"), T.dynamic("N")


@T.prim_func
def column_sums(X: T.Tensor((2, M, N), "float32"), Y: T.Tensor((2, 4, 8), "float32")):
    with T.Kernel(2) as b:
        x, total = T.alloc_fragment((4, 8), "float32"), T.alloc_fragment((4, 8), "float32")
        T.clear(total)
        for k in T.serial(3):
            T.copy(X[b, k * 4, 0], x)
            for i, j in T.Parallel(4, 8):
                total[i, j] += x[i, j]
        T.copy(total, Y[b, :, :])


def test_only_offsets_that_may_be_large_have_64_bits():
    body = body_of(column_sums, wide=True)
    assert "X + b.to(tl.int64) * M * N + rows.to(tl.int64)[:, None] * N + cols[None, :]" in body
    assert "+ tl.cast(k * 4, tl.int64) * N" in body and "Y + b * 32 + rows[:, None] * 8" in body
    assert "tl.full" not in body


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_portable_code_counts_bits_in_one_call(dtype):
    @T.prim_func
    def main(X: T.Tensor((4,), dtype), Y: T.Tensor((4,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = T.popcount(X[i])

    x = torch.tensor([0, 5, -1, -(2**62) - 77]).to(getattr(torch, dtype))
    assert "count_bits(" in checked(main, x, x.clone())


@pytest.mark.slow
def test_scalar_masks_and_complements_run_in_tritons_own_interpreter(tmp_path):
    @T.prim_func
    def main(X: T.Tensor((2, 8), "float32"), At: T.Tensor((3,), "int32"), Y: T.Tensor((3, 8), "float32")):
        with T.Kernel(1):
            for k in T.serial(4):
                for i in T.Parallel(8):
                    is_kept = X[0, 0] > 0 and ~T.cast(i, "uint32") > T.uint32(2**32 - 7)
                    T.atomic_add(Y[k, i], T.if_then_else(is_kept, X[At[k], i], 0))

    (tmp_path / "made.py").write_text(translate([tl2triton.compile(main)], "portable"))
    script = """import torch, made
x, y = torch.ones(2, 8), torch.zeros(3, 8)
made.main(x, torch.tensor([1, 5, 0], dtype=torch.int32), y)
print(y.sum(1).tolist())"""
    done = python("-c", script, cwd=tmp_path, TRITON_INTERPRET="1")
    assert done.stdout.strip() == "[6.0, 0.0, 6.0]", done.stderr

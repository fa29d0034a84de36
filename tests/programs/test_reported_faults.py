"""Valid programs of the kinds that TileLang users reported as miscompiled or refused."""

import math

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE


def whole(*shape, dtype=torch.float32, limit=50):
    """Random whole numbers, so that sums and products are exact in any order."""
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def poison(*shape, dtype=torch.float32):
    return torch.full(shape, math.nan if dtype.is_floating_point else -777, dtype=dtype, device=DEVICE)


def dev(tensor):
    return tensor.to(DEVICE, copy=True)


def assert_same(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)


def test_fragment_read_at_rotated_index():
    """A fragment read at (i + 1) % n yields the neighbour, not element i."""
    n = 128

    @T.prim_func
    def rotate(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            ring = T.alloc_fragment((n,), "float32")
            for i in T.Parallel(n):
                ring[i] = X[i]
            for i in T.Parallel(n):
                Y[i] = ring[(i + 1) % n]

    x, y = torch.randperm(n).float(), poison(n)
    tl2triton.compile(rotate)(dev(x), y)
    assert_same(y, torch.cat([x[1:], x[:1]]))


def test_short_then_long_loop_over_one_fragment():
    """A loop over part of a fragment does not shorten a later loop over all of it."""
    head, n = 100, 256

    @T.prim_func
    def extend(X: T.Tensor((n,), T.float32), Y: T.Tensor((n,), T.float32)):
        with T.Kernel(1, threads=128):
            part = T.alloc_fragment((n,), T.float32)
            for i in T.Parallel(head):
                part[i] = X[i] * 3
            for i in T.Parallel(n):
                Y[i] = T.if_then_else(i < head, part[i], X[i] - 1)

    x, y = whole(n), poison(n)
    tl2triton.compile(extend)(dev(x), y)
    assert_same(y, torch.cat([x[:head] * 3, x[head:] - 1]))


def test_fill_of_a_row_band_of_a_fragment():
    """Filling rows 3:11 of a fragment changes those rows and no others."""

    @tl2triton.jit
    def stripe(X):
        rows, cols = T.const("rows, cols")
        X: T.Tensor((rows, cols), T.float32)
        Y = T.empty((rows, cols), T.float32)
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((rows, cols), T.float32)
            T.copy(X, tile)
            T.fill(tile[3:11, :], 7)
            T.copy(tile, Y)
        return Y

    x = torch.randn(32, 64)
    want = x.clone()
    want[3:11] = 7
    assert_same(stripe(dev(x)), want)


@pytest.mark.parametrize("stages", [0, 2, 3])
def test_pipelined_loop_reads_a_tile_before_replacing_it(stages):
    """Each step sees the shared tile left by the step before, at any stage count."""
    steps, rows, cols = 5, 16, 32

    @tl2triton.jit(out_idx=[-1])
    def build(stages):
        @T.prim_func
        def lagged(
            First: T.Tensor((rows, cols), "float32"),
            X: T.Tensor((steps * rows, cols), "float32"),
            Y: T.Tensor((rows, cols), "float32"),
        ):
            with T.Kernel(1, threads=128):
                held = T.alloc_shared((rows, cols), "float32")
                total = T.alloc_fragment((rows, cols), "float32")
                T.clear(total)
                T.copy(First, held)
                for k in T.Pipelined(steps, num_stages=stages):
                    for i, j in T.Parallel(rows, cols):
                        total[i, j] = total[i, j] * 2 + held[i, j]
                    T.copy(X[k * rows, 0], held)
                T.copy(total, Y)

        return lagged

    first, x = whole(rows, cols), whole(steps * rows, cols)
    want = torch.zeros(rows, cols)
    for seen in [first, *x.split(rows)[:-1]]:
        want = want * 2 + seen
    assert_same(build(stages)(dev(first), dev(x)), want)


@pytest.mark.parametrize("stages", [0, 2])
def test_pipelined_read_follows_an_atomic_add(stages):
    """A read in a pipelined loop sees the atomic_add that comes before it."""
    steps, n = 4, 128

    @T.prim_func
    def ledger(
        Deposit: T.Tensor((steps, n), "int32"),
        Balance: T.Tensor((n,), "int32"),
        History: T.Tensor((steps, n), "int32"),
    ):
        with T.Kernel(1, threads=n):
            seen = T.alloc_shared((n,), "int32")
            for k in T.Pipelined(steps, num_stages=stages):
                for i in T.Parallel(n):
                    T.atomic_add(Balance[i], Deposit[k, i])
                for i in T.Parallel(n):
                    seen[i] = Balance[i]
                for i in T.Parallel(n):
                    History[k, i] = seen[i]

    deposit = torch.randint(1, 100, (steps, n), dtype=torch.int32)
    opening = whole(n, dtype=torch.int32)
    balance, history = dev(opening), poison(steps, n, dtype=torch.int32)
    tl2triton.compile(ledger)(dev(deposit), balance, history)
    want = (opening + deposit.cumsum(0)).int()
    assert_same(history, want)
    assert_same(balance, want[-1])


def test_copy_through_the_left_columns_of_a_wider_shared_tile():
    """A round trip through tile[:, :n] of a wider shared tile keeps rows in place."""
    rows, cols, wide = 32, 64, 128

    @T.prim_func
    def relay(X: T.Tensor((2 * rows, cols), T.float16), Y: T.Tensor((2 * rows, cols), T.float16)):
        with T.Kernel(2, threads=128) as b:
            roomy = T.alloc_shared((rows, wide), T.float16)
            T.copy(X[b * rows : (b + 1) * rows, :], roomy[:, :cols])
            T.copy(roomy[:, :cols], Y[b * rows : (b + 1) * rows, :])

    x, y = torch.randn(2 * rows, cols).half(), poison(2 * rows, cols, dtype=torch.float16)
    tl2triton.compile(relay)(dev(x), y)
    assert_same(y, x)


def test_ceildiv_with_a_negative_divisor():
    """T.ceildiv rounds towards plus infinity for every sign, loaded or constant."""
    pairs = [(a, b) for a in (7, -7, 6, -6, 1, -1, 0, 100) for b in (-3, 3, -1, -8)]
    n = len(pairs)

    @T.prim_func
    def round_up(
        Top: T.Tensor((n,), "int32"),
        Bottom: T.Tensor((n,), "int32"),
        Loaded: T.Tensor((n,), "int32"),
        Constant: T.Tensor((n,), "int32"),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                Loaded[i] = T.ceildiv(Top[i], Bottom[i])
                Constant[i] = T.ceildiv(7, -3)

    top, bottom = torch.tensor(pairs, dtype=torch.int32).T.contiguous()
    loaded, constant = poison(n, dtype=torch.int32), poison(n, dtype=torch.int32)
    tl2triton.compile(round_up)(dev(top), dev(bottom), loaded, constant)
    assert_same(loaded, torch.tensor([math.ceil(a / b) for a, b in pairs], dtype=torch.int32))
    assert_same(constant, torch.full((n,), -2, dtype=torch.int32))


def test_sum_over_48_threads():
    """A reduction over a thread count that is no power of two counts every element."""
    n = 48

    @T.prim_func
    def add_up(X: T.Tensor((1, n), "float32"), Total: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=n):
            terms = T.alloc_fragment((1, n), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X, terms)
            T.reduce_sum(terms, total, dim=1)
            T.copy(total, Total)

    total = poison(1)
    tl2triton.compile(add_up)(dev(torch.arange(1.0, n + 1).reshape(1, n)), total)
    assert total.item() == 1176


def test_gemm_with_an_inner_size_of_24():
    """An fp16 gemm whose K is no multiple of 16 still uses all of K."""

    @tl2triton.jit(out_idx=[2])
    def build(m, n, k):
        @T.prim_func
        def product(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float32")):
            with T.Kernel(1, threads=128):
                left = T.alloc_shared((m, k), "float16")
                right = T.alloc_shared((k, n), "float16")
                acc = T.alloc_fragment((m, n), "float32")
                T.copy(A, left)
                T.copy(B, right)
                T.clear(acc)
                T.gemm(left, right, acc)
                T.copy(acc, C)

        return product

    a, b = whole(64, 24, limit=8), whole(24, 32, limit=8)
    assert_same(build(64, 32, 24)(dev(a.half()), dev(b.half())), a @ b)


def test_elementwise_loop_on_a_1_by_229_fragment():
    """A fragment of prime width works with 128 threads and spills into no other row."""
    rows, width = 3, 229

    @tl2triton.jit
    def build():
        @T.prim_func
        def polynomial(X: T.Tensor((rows, width), T.float32), Y: T.Tensor((rows, width), T.float32)):
            with T.Kernel(rows, threads=128) as r:
                line = T.alloc_fragment((1, width), T.float32)
                T.copy(X[r : r + 1, :], line)
                for i, j in T.Parallel(1, width):
                    line[i, j] = line[i, j] * line[i, j] + 5
                T.copy(line, Y[r : r + 1, :])

        return polynomial

    x, room = whole(rows, width), poison(rows + 1, width)
    build()(dev(x), room[:rows])
    assert_same(room[:rows], x * x + 5)
    assert room[rows].isnan().all()


def test_reduce_into_a_column_shaped_output():
    """A reduction may write to an (M, 1) fragment, keeping the reduced axis."""

    @tl2triton.jit
    def row_sums(X):
        rows, cols = T.const("rows, cols")
        X: T.Tensor((rows, cols), "float32")
        Y = T.empty((rows, 1), "float32")
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((rows, cols), "float32")
            column = T.alloc_fragment((rows, 1), "float32")
            T.copy(X, tile)
            T.reduce_sum(tile, column, dim=1)
            T.copy(column, Y)
        return Y

    x = whole(16, 64)
    assert_same(row_sums(dev(x)), x.sum(1, keepdim=True))


@pytest.mark.parametrize("stages", [0, 1, 2])
def test_pipelined_loop_guarded_by_loaded_scalars(stages):
    """A pipelined loop may skip steps on a condition made of loaded scalars."""
    windows = [(0, 2), (1, 3), (2, 2), (0, 1), (1, 2)]
    steps, blocks, size = len(windows), 4, 32

    @T.prim_func
    def windowed(
        X: T.Tensor((steps * size, size), T.float16),
        Open: T.Tensor((steps,), T.int32),
        Close: T.Tensor((steps,), T.int32),
        Y: T.Tensor((blocks, size, size), T.float32),
    ):
        with T.Kernel(blocks, threads=128) as b:
            tile = T.alloc_shared((size, size), T.float16)
            gram = T.alloc_fragment((size, size), T.float32)
            T.clear(gram)
            for k in T.Pipelined(steps, num_stages=stages):
                opens = Open[k]
                closes = Close[k]
                if (b >= opens) & (b < closes):
                    T.copy(X[k * size, 0], tile)
                    T.gemm(tile, tile, gram, transpose_B=True)
            T.copy(gram, Y[b, :, :])

    x, y = whole(steps * size, size, limit=8), poison(blocks, size, size)
    opens, closes = torch.tensor(windows, dtype=torch.int32).T.contiguous()
    tl2triton.compile(windowed)(dev(x.half()), dev(opens), dev(closes), y)
    want = torch.zeros(blocks, size, size)
    for tile, (start, stop) in zip(x.split(size), windows, strict=True):
        want[start:stop] += tile @ tile.T
    assert_same(y, want)


def test_name_of_a_variable_reused_as_a_loop_index():
    """The name of an alloc_var can later be the index of a new loop."""

    @T.prim_func
    def reuse(Squares: T.Tensor((2,), "int32"), Counting: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            for step in T.serial(2):
                slot = T.alloc_var("int32")
                slot = step + 4
                Squares[step] = slot * slot
            for slot in T.Parallel(2):
                Counting[slot] = slot

    squares, counting = poison(2, dtype=torch.int32), poison(2, dtype=torch.int32)
    tl2triton.compile(reuse)(squares, counting)
    assert squares.tolist() == [16, 25]
    assert counting.tolist() == [0, 1]

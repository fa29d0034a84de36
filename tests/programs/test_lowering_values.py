"""Programs at the edges of what the passes assume, with results worked out in PyTorch."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import check


def whole(*shape, dtype=torch.int32):
    return torch.randint(-50, 51, shape).to(dtype)


def results(program, *args, **options):
    return check(program, *args, out_idx=-1, compiles=False, **options).result.cpu()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_left_shift_drops_the_bits_that_leave(dtype):
    spare = int(dtype[3:]) - 4

    @T.prim_func
    def sign_extend(X: T.Tensor((16,), dtype), Y: T.Tensor((3, 16), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(16):
                Y[0, i] = (X[i] << spare) >> spare
                Y[1, i] = ((X[i] & 15) << spare) >> spare
                Y[2, i] = T.cast(i, dtype) << spare < 0

    x = torch.arange(16).to(getattr(torch, dtype)) + 48
    nibbles = [*range(8), *range(-8, 0)]
    assert results(sign_extend, x).tolist() == [nibbles, nibbles, [0] * 8 + [1] * 8]


def test_int64_arithmetic_on_int32_indices_stays_wide():
    @T.prim_func
    def wide(Y: T.Tensor((2, 8, 8), "int64")):
        with T.Kernel(8) as bx:
            for i in T.Parallel(8):
                Y[0, bx, i] = (T.cast(bx, "int64") * 1_000_000_007 + T.cast(i, "int64")) // 11
                Y[1, bx, i] = (T.cast(bx, "int64") * 1_000_000_007 + T.cast(i, "int64")) % 11

    flat = torch.arange(8)[:, None] * 1_000_000_007 + torch.arange(8)
    assert torch.equal(results(wide), torch.stack([flat // 11, flat % 11]))


@pytest.mark.parametrize("element", [lambda i, j: i, lambda i, j: 2])
def test_a_value_repeated_along_a_padded_axis_is_not_summed_in_the_padding(element):
    @T.prim_func
    def repeated(X: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            tile, total = T.alloc_fragment((4, 5), "int32"), T.alloc_fragment((4,), "int32")
            for i, j in T.Parallel(4, 5):
                tile[i, j] = X[element(i, j)]
            T.reduce_sum(tile, total, dim=1)
            T.copy(total, Y)

    x = whole(4)
    assert results(repeated, x).tolist() == [5 * x[element(i, 0)] for i in range(4)]


def test_a_dynamic_parallel_loop_may_run_past_a_tile_that_it_reads_under_a_condition():
    n = T.dynamic("n")

    @T.prim_func
    def longer(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(1):
            head = T.alloc_shared((16,), "int32")
            T.copy(X[0:16], head)
            for i in T.Parallel(n):
                Y[i] = T.if_then_else(i < 16, head[i], 7)

    x = whole(40)
    assert results(longer, x).tolist() == [*x[:16].tolist(), *[7] * 24]


def test_the_extent_of_an_inner_parallel_loop_may_use_the_outer_index():
    @T.prim_func
    def triangle(Y: T.Tensor((6, 6), "int32")):
        with T.Kernel(1):
            T.clear(Y)
            for i in T.Parallel(6):
                for j in T.Parallel(i + 1):
                    Y[i, j] = 1

    assert torch.equal(results(triangle), torch.ones(6, 6).tril().int())


ACCUMULATIONS = {
    "a constant": (lambda old, x: old + 2, lambda x: torch.full((4,), 12)),
    "a difference": (lambda old, x: old - x, lambda x: -x.sum(1)),
    "two terms": (lambda old, x: old + x + 1, lambda x: x.sum(1) + 6),
    "nested maxima": (lambda old, x: T.max(T.max(x, old), -x), lambda x: x.abs().amax(1)),
    "a selection": (lambda old, x: T.if_then_else(x > 0, old + x, old), lambda x: x.relu().sum(1)),
    "a wider term": (lambda old, x: old + T.cast(x, "int64"), lambda x: x.sum(1)),
}


@pytest.mark.parametrize("form", ACCUMULATIONS)
def test_every_iteration_counts_in_an_accumulation(form):
    update, expected = ACCUMULATIONS[form]

    @T.prim_func
    def accumulate(X: T.Tensor((4, 6), "int32"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            total = T.alloc_fragment((4,), "int32")
            T.clear(total)
            for i, j in T.Parallel(4, 6):
                total[i] = update(total[i], X[i, j])
            T.copy(total, Y)

    x = whole(4, 6)
    assert results(accumulate, x).tolist() == expected(x).tolist()


def test_an_update_whose_order_shows_is_refused():
    @T.prim_func
    def horner(X: T.Tensor((4, 6), "int32"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            total = T.alloc_fragment((4,), "int32")
            T.clear(total)
            for i, j in T.Parallel(4, 6):
                total[i] = total[i] * 2 + X[i, j]
            T.copy(total, Y)

    with pytest.raises(tl2triton.UnsupportedError, match=r"several iterations of T.Parallel change total\[i\]"):
        tl2triton.compile(horner).lowered()


def test_uint64_divides_as_unsigned():
    @T.prim_func
    def top(X: T.Tensor((2,), "int64"), Y: T.Tensor((2,), "int64")):
        with T.Kernel(1):
            for i in T.Parallel(2):
                Y[i] = T.cast(T.cast(X[i], "uint64") >> 60, "int64") + 1 + i - i

    assert results(top, torch.tensor([-1, 1 << 61])).tolist() == [16, 3]


def test_a_single_row_stays_a_row_in_a_scan_and_a_product():
    @T.prim_func
    def row(X: T.Tensor((1, 24), "float16"), B: T.Tensor((24, 16), "float16"), Y: T.Tensor((1, 16), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_fragment((1, 24), "float16"), T.alloc_shared((24, 16), "float16")
            product = T.alloc_fragment((1, 16), "float32")
            for i, j in T.Parallel(1, 24):
                a[i, j] = X[i, j] + 1
            T.cumsum(a, dim=1, reverse=True)
            T.copy(B, b)
            T.gemm(a, b, product, clear_accum=True)
            T.copy(product, Y)

    x, b = whole(1, 24).float(), whole(24, 16).float()
    assert torch.equal(results(row, x.half(), b.half()), (x + 1).flip(1).cumsum(1).flip(1) @ b)


def test_steps_are_not_fused_past_the_end_of_an_operand_that_is_filled_twice():
    @T.prim_func
    def twice(
        Long: T.Tensor((16, 64), "float16"), Short: T.Tensor((16, 48), "float16"), C: T.Tensor((16, 16), "float32")
    ):
        with T.Kernel(1):
            tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(total)
            for k in T.Pipelined(3):
                T.copy(Long[0, k * 16], tile)
                T.gemm(tile, tile, total, transpose_B=True)
                T.copy(Short[0, k * 16], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, C)

    long, short = whole(16, 64).float(), whole(16, 48).float()
    expected = long[:, :48] @ long[:, :48].T + short @ short.T
    assert torch.equal(results(twice, long.half(), short.half(), fuse_steps=2), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_copysign_changes_only_the_sign_bit(dtype):
    @T.prim_func
    def signed(A: T.Tensor((8,), dtype), B: T.Tensor((8,), dtype), Y: T.Tensor((8,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Y[i] = T.copysign(A[i], B[i])

    word = getattr(torch, f"int{8 * dtype.itemsize}")
    top = torch.iinfo(word).max
    a = torch.tensor([top, top - 5, -1, -9, 0, 77, ~top, 1 << 13], dtype=word)
    b = torch.tensor([-1, 0, top, ~top, ~top, -4, 3, top], dtype=word)
    assert torch.equal(results(signed, a.view(dtype), b.view(dtype)).view(word), a & top | b & ~top)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_narrow_atomic_loads_and_stores(dtype):
    @T.prim_func
    def moved(X: T.Tensor((8,), dtype), Y: T.Tensor((12,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(11):
                T.atomic_store(Y[i], T.atomic_load(X[i]))
            T.atomic_store(Y[11], T.atomic_load(X[5]))

    x = whole(8, dtype=dtype)
    assert check(moved, x, out_idx=-1).result.tolist() == [*x.tolist(), 0, 0, 0, x[5]]


def test_threads_multiply_their_values():
    @T.prim_func
    def product(X: T.Tensor((48,), "int32"), Y: T.Tensor((48,), "int32")):
        with T.Kernel(1, threads=48):
            tx, result = T.get_thread_binding(), T.alloc_local((1,), "int32")
            with T.attr(T.comm_reducer(lambda a, b: a * b, [T.int32(1)]), "reduce_scope", 0):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[tx], True, result[0], tx, dtype="handle"))
            Y[tx] = result[0]

    x = torch.tensor([1, -1, 1, 3] * 12, dtype=torch.int32)
    assert results(product, x).tolist() == [3**12] * 48


def test_a_hash_wraps():
    @T.prim_func
    def hashed(Y: T.Tensor((3, 64), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                state = i * 1103515245 + 12345
                Y[0, i] = (state >> 16) & 32767
                Y[1, i] = state % 7
                Y[2, i] = i * (1 << 30) >> 30

    i = torch.arange(64).int()
    state = i * 1103515245 + 12345
    assert torch.equal(results(hashed), torch.stack([state >> 16 & 32767, state % 7, i * (1 << 30) >> 30]))


def test_a_loop_that_no_thread_reaches_does_not_run():
    @T.prim_func
    def unreached(Counts: T.Tensor((32,), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            Y[tx] = 0
            if Counts[tx] < 5:
                for _ in T.serial(Counts[0]):
                    Y[tx] += 1

    assert results(unreached, torch.full((32,), 1 << 30).int()).tolist() == [0] * 32
    assert results(unreached, torch.arange(3, 35).int()).tolist() == [3, 3] + [0] * 30


@pytest.mark.parametrize(("row", "expected"), [(0, 16), (1 << 32, 0), (-1 << 32, 0)])
def test_a_far_int64_origin_stays_out_of_range(row, expected):
    @T.prim_func
    def far(row: T.int64, A: T.Tensor((64, 16), "float16"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile, product = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A[row, 0], tile)
            T.gemm(tile, tile, product, transpose_B=True, clear_accum=True)
            T.copy(product, Y)

    assert results(far, row, torch.ones(64, 16).half()).unique().tolist() == [expected]


def test_merging_adds_no_block_that_would_fail_an_assertion():
    @T.prim_func
    def checked(A: T.Tensor((48, 16), "float16"), Y: T.Tensor((48, 16), "float32")):
        with T.Kernel(3) as bx:
            a, b = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            product = T.alloc_fragment((16, 16), "float32")
            T.copy(A[bx * 16, 0], a)
            T.copy(A[0, 0], b)
            for i, j in T.Parallel(16, 16):
                T.device_assert(a[i, j] > 0)
            T.gemm(a, b, product, clear_accum=True)
            T.copy(product, Y[bx * 16, 0])

    assert results(checked, torch.ones(48, 16).half(), merge_blocks=2).unique().tolist() == [16]


def test_an_axis_of_stride_zero_is_checked():
    @T.prim_func
    def repeated(X: T.StridedTensor((3, 4), (0, 1), "int32"), Y: T.Tensor((4, 4), "int32")):
        with T.Kernel(1):
            for i, j in T.Parallel(4, 4):
                Y[i, j] = X[i, j]

    x = whole(4)
    assert results(repeated, x.expand(3, 4)).tolist() == [x.tolist()] * 3 + [[0] * 4]


def test_a_parallel_extent_that_differs_between_threads_is_refused():
    @T.prim_func
    def uneven(Y: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(T.get_thread_binding() + 1):
                Y[i] = 1

    with pytest.raises(tl2triton.UnsupportedError, match="differs between threads"):
        tl2triton.compile(uneven).lowered()


@pytest.mark.parametrize("stop", [0, 2])
def test_a_while_loop_that_may_never_start(stop):
    @T.prim_func
    def repeat(A: T.Tensor((16, 16), "float16"), Y: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(total)
            count = T.alloc_var("int32", init=0)
            while count < stop:
                T.copy(A, tile)
                if count == 0:
                    T.gemm(tile, tile, total)
                count += 1
            T.copy(total, Y)

    kernel = check(repeat, torch.ones(16, 16).half(), out_idx=-1)
    assert kernel.result.unique().tolist() == [16 if stop else 0]
    assert ("while" in kernel.triton_kernel.src) == bool(stop)


def test_an_empty_buffer_may_stand_in_code_that_never_runs():
    @T.prim_func
    def hollow(count: T.int32, Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            tail = T.alloc_shared((12, 0, 4), "float32")
            T.fill(Y, 1)
            T.clear(tail)
            for k in T.serial(count):
                tail[0, k, 1] = Y[0]
                Y[k] = tail[0, k, 0]

    assert results(hollow, 0).tolist() == [1] * 8

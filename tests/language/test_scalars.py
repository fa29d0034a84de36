"""Types, arithmetic, vectors, threads and random numbers."""

import math

import numpy as np
import pytest
import torch

import tl2triton.language as T
from tests.support import DEVICE
from tests.tracing import counting, execute, fails, ints, program, run, zeros
from tl2triton import CompileError, Kernel
from tl2triton.ir.printer import show


def applied(function, *operands, dtype=None, threads=None):
    """`function` of each element, computed by one thread each."""
    data = torch.stack(operands)
    out = zeros(data.shape[1], dtype=dtype or data.dtype)

    @run(data, out, threads=len(out))
    def _(X, Y):
        t = T.get_thread_binding()
        Y[t] = function(*(X[n, t] for n in range(len(operands))))

    return out


def test_dtypes_are_their_names():
    assert T.float16 == "float16" and T.dtype(torch.bfloat16) == T.bfloat16 and T.dtype(np.int8) == T.int8
    assert (T.float, T.int, T.dtype("e4m3_float8").as_torch()) == ("float32", "int32", torch.float8_e4m3fn)
    assert (T.float16x4.bits, T.float16x4.lanes, T.float16x4.bytes, T.int4.bits) == (16, 4, 8, 4)
    with pytest.raises(CompileError, match="'float17' is not a dtype"):
        T.dtype("float17")


def test_integer_helpers_give_python_integers_for_python_integers():
    found = [
        T.ceildiv(-8, 3),
        T.ceildiv(7, -2),
        T.max(1, 5, 3),
        T.align_up(5, 4),
        T.truncmod(-7, 2),
        T.cdiv(1 << 40, 2),
    ]
    assert found == [-2, -3, 5, 8, -1, 1 << 39] and {type(value) for value in found} == {int}


@pytest.mark.parametrize(
    "function, given, expected",
    [
        (lambda x: x // 2 * 10 + x % 2, [-7, 7], [-39, 31]),
        (lambda x: T.truncdiv(x, 2) * 10 + T.truncmod(x, 2), [-7, 7], [-31, 31]),
        (lambda x: T.cast(x, "uint8") + 1, [255, 256], [256, 1]),
        (lambda x: (x > 0) + (x > 1), [2, 1], [2, 1]),
        (lambda x: (T.uint8(x) + T.uint8(x // 2)) >> 1, [200, 4], [150, 3]),
        (lambda x: T.cast(T.uint16(x) << 20, "uint32"), [0x7FF, 1], [0x7FF00000, 1 << 20]),
        (lambda x: T.uint8(T.uint8(x) * T.uint8(x)) >> 1, [17, 3], [16, 4]),
        (lambda x: T.bind(T.int8(x) + T.int8(x)) < 0, [100, 3], [1, 0]),
        (lambda x: T.int8(x) + T.int8(x) < T.int8(0), [100, -3], [0, 1]),
        (lambda x: T.pow(x, 5), [-2, 3], [-32, 243]),
        (lambda x: T.__ffs(x) * 100 + T.clz(x), [0, 8, -(1 << 31)], [32, 428, 3200]),
        (lambda x: T.__fns(0b1011010, 3, x), [1, 3, 4, -1, -2, -3, 0], [3, 6, -1, 3, 1, -1, 3]),
        (lambda x: T.call_extern("int32", "__brev", x), [1, 6], [-(1 << 31), 0x60000000]),
        (lambda x: T.call_extern("int32", "__byte_perm", 0x03020100, 0x07060504, x), [0x0527], [0x00050207]),
        (lambda x: T.call_extern("__umulhi", x, 6, dtype="int32"), [-1, 1 << 30], [5, 1]),
    ],
)
def test_integer_arithmetic(function, given, expected):
    assert applied(function, ints(*given)).tolist() == expected


@pytest.mark.parametrize(
    "function, reference",
    [
        (T.sigmoid, torch.sigmoid),
        (T.round, torch.round),
        (lambda x: T.round(x, "ties-away-from-zero"), lambda x: (x.abs() + 0.5).floor().copysign(x)),
        (lambda x: T.clamp(x, -1, 2), lambda x: x.nan_to_num(-1).clamp(-1, 2)),
        (lambda x: T.clamp_symmetric(x, 2), lambda x: x.clamp(-2, 2)),
        (lambda x: T.ldexp(x, -3), lambda x: x / 8),
        (lambda x: T.nextafter(x, 0.5), lambda x: x.nextafter(torch.tensor(0.5))),
        (lambda x: T.isfinite(x) + 2 * T.isinf(x), lambda x: x.isfinite() + 2.0 * x.isinf()),
        (lambda x: T.ieee_sub(T.ieee_fdiv(x, 3), 1), lambda x: x / 3 - 1),
        (lambda x: T.call_extern("float32", "fmaxf", x, 1), lambda x: x.fmax(torch.ones(1))),
    ],
)
def test_float_functions(function, reference):
    data = torch.tensor([-2.5, 0.0, 0.5, 3.5, math.inf, math.nan])
    exact = {} if function is T.sigmoid else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(applied(function, data), reference(data), equal_nan=True, **exact)


def test_a_float_literal_is_fp32():
    assert applied(lambda h: h * 2.0 - h, torch.tensor([60000.0]).half()).item() == 60000


@pytest.mark.parametrize(
    "mode, expected",
    [("rz", [2048, -2050, 65504, 0]), ("ru", [2050, -2050, math.inf, 2**-24]), ("rd", [2048, -2052, 65504, 0])],
)
def test_directed_rounding_to_fp16(mode, expected):
    data = torch.tensor([2049.5, -2050.5, 1e6, 1e-10])
    assert applied(lambda x: T.call_extern("float16", f"__float2half_{mode}", x), data).tolist() == expected


def test_rounding_to_tf32():
    data = ints(0x3F801000, 0x3F803000, 0x3F801001, 0x7F7FFFFF).view(torch.float32)
    rounded = applied(lambda x: T.cast(x, T.tfloat32, round="rn", sat=False), data)
    assert rounded.view(torch.int32).tolist() == [0x3F800000, 0x3F804000, 0x3F802000, 0x7F800000]


def test_vectors_are_read_before_they_are_written():
    @run(data := counting(3, 4, dtype=torch.float16))
    def _(X):
        X[0, 1:4] = X[0, 0:3] * 2
        X[1, T.Ramp(3, -1, 4)] = X[1, T.Ramp(0, 1, 4)] + T.Broadcast(T.float16(1), 4)
        word = T.ldg64(X[2, 0])
        T.stg32(X[2, 0], word[1])
        T.stg32(X[2, 2], T.ldg32(X[2, 0], pred=X[2, 0] < 0))

    assert data.tolist() == [[0, 0, 2, 4], [8, 7, 6, 5], [10, 11, 0, 0]]


def test_regular_lanes_become_one_loop():
    def body(X, Y):
        t = T.get_thread_binding()
        words = T.ldg128(X[t * 4])
        T.stg128(Y[0, t * 4], words)
        T.atomic_addx4(Y[1, 4 - t * 4], X[t * 4])
        Y[2, t * 4 : t * 4 + 4] = X[T.Ramp(t - 2, 1, 4)]

    run(data := counting(8), out := zeros(3, 8), threads=2)(body)
    assert out.tolist() == [data.tolist(), data.roll(4).tolist(), [6, 7, 0, 1, 7, 0, 1, 2]]
    assert str(program(body, data, out, threads=2)).count("for lane in vectorized") == 3


def test_a_fragment_that_each_thread_writes_for_itself():
    @run(data := counting(2, 32), out := zeros(32), threads=32)
    def _(X, Y):
        t, held = T.get_thread_binding(), T.alloc_fragment((2,), "int32")
        T.fill(held, 5)
        with T.ws(-1):
            for row in T.serial(2):
                held[row] += X[row, t]
        Y[t] = held[0] * held[1]

    assert torch.equal(out, (data[0] + 5) * (data[1] + 5))


def test_dp4a():
    @run(torch.tensor([1, -2, 3, 127, 5, 6, 7, -128], dtype=torch.int8), out := ints(1000))
    def _(X, Y):
        T.dp4a(X[0], X[4], Y[0])

    assert out.item() == 1000 + 5 - 12 + 21 - 127 * 128


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: T.shfl_xor(x, 5), lambda t: t ^ 5),
        (lambda x: T.shfl_down(x, 3, width=8), lambda t: t + 3 if t % 8 < 5 else t),
        (lambda x: T.shfl_up(x, 1), lambda t: t - 1 if t % 32 else t),
        (lambda x: T.shfl_sync(x, 18, 16), lambda t: t // 16 * 16 + 2),
        (T.warp_reduce_max, lambda t: t | 31),
        (lambda x: T.ballot(x % 16 == 1), lambda t: 0x20002),
        (lambda x: T.any_sync(x == 40) * 2 + T.all_sync(x < 40), lambda t: 1 + t // 32),
        (lambda x: T.all_sync(x % 32 < 4, mask=0xF), lambda t: 1),
        (lambda x: T.match_any_sync(x // 4), lambda t: 15 << t % 32 // 4 * 4),
        (lambda x: T.match_all_sync(x // 40), lambda t: 0xFFFFFFFF * (t < 32)),
        (lambda x: T.syncthreads_count(x > 9) * 10 + T.syncthreads_and(x), lambda t: 540),
        (
            lambda x: T.get_warp_idx() * 100 + T.get_lane_idx() + T.shuffle_elect(0),
            lambda t: t // 32 * 68 + t + (t == 0),
        ),
    ],
)
def test_warps(function, expected):
    assert applied(function, counting(64), dtype=torch.int64).tolist() == [expected(t) for t in range(64)]


@pytest.mark.parametrize("dim", [0, 1])
def test_allreduce_along_one_dimension_of_the_block(dim):
    @run(data := counting(2, 4), out := zeros(2, 4), threads=(4, 2))
    def _(X, Y):
        x, y, _ = T.get_thread_bindings()
        total = T.alloc_local((1,), "int32")
        with T.attr(T.comm_reducer(lambda a, b: a + b, [T.int32(0)]), "reduce_scope", 0):
            T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[y, x], True, total[0], (x, y)[dim], dtype="handle"))
        Y[y, x] = total[0]

    assert torch.equal(out, data.sum(1 - dim, keepdim=True).expand(2, 4).int())


def test_a_consumer_written_first_waits_for_its_producer():
    @run(data := counting(3, 8), out := zeros(3, 8), threads=256)
    def _(X, Y):
        tile, turns = T.alloc_shared((8,), "int32"), T.alloc_barrier([1, 128])
        with T.ws(0):
            for k in range(3):
                T.barrier_wait(turns[0], k % 2)
                T.copy(tile, Y[k, :])
                T.barrier_arrive(turns[1])
        with T.ws(1):
            for k in range(3):
                T.barrier_wait(turns[1], (k + 1) % 2)
                T.tma_copy(X[k, :], tile, barrier=turns[0], annotations={"emit_arrive": 1})

    assert torch.equal(out, data)


def test_numbered_barriers():
    @run(out := zeros(2), threads=256)
    def _(Y):
        T.create_list_of_mbarrier(1, 128)
        with T.ws(0):
            T.mbarrier_wait_parity(T.get_mbarrier(1), 0)
            Y[1] = Y[0] + 1
        with T.ws(1):
            Y[0] = 4
            T.mbarrier_arrive(1)

    assert out.tolist() == [4, 5]


def test_cp_async_fills_with_zeros_where_its_predicate_fails():
    @run(counting(8), out := zeros(8), threads=2)
    def _(X, Y):
        tile, t = T.alloc_shared((2, 4), "int32"), T.get_thread_binding()
        T.ptx_cp_async(T.access_ptr(tile[t, 0], "w", 4), T.access_ptr(X[4 - 4 * t], "r", 4), 4, t == 0)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.sync_threads()
        T.copy(T.reshape(tile, (8,)), Y)

    assert out.tolist() == [4, 5, 6, 7, 0, 0, 0, 0]


def test_a_threads_stream_is_philox():
    @run(out := zeros(2, 4, dtype=torch.int64), threads=2)
    def _(Y):
        t = T.get_thread_binding()
        T.rng_init(0, 0, t)
        for k in range(4):
            Y[t, k] = T.rng_rand()

    assert out[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert out[1, :3].tolist() == out[0, 1:].tolist()


def test_each_iteration_draws_its_own_numbers():
    @run(out := zeros(2, 2, 2, 256, dtype=torch.float32), threads=32, blocks=2)
    def _(Y):
        T.rng_init(7)
        for k in range(2):
            for i in T.Parallel(256):
                Y[0, T.get_block_binding(), k, i] = T.rng_rand_float()
                Y[1, T.get_block_binding(), k, i] = T.rng_rand_float(dist="normal")

    uniform, normal = out
    assert len(out.unique()) == out.numel() and uniform.min() > 0 and uniform.max() <= 1
    assert abs(uniform.mean() - 0.5) < 0.03 and abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.1


def test_an_assumption_that_always_applies_is_checked_at_the_launch():
    @T.prim_func
    def mark(Y: T.Tensor((1,), "int32"), n: T.int32):
        T.assume(n < 100)
        with T.Kernel(1, threads=1):
            odd = n % 2
            T.assume(odd == 0)
            if n > 50:
                T.assume(n % 4 == 0)
            if n < 0:
                return
            T.assume(n >= 0)
            Y[0] = n

    for n in (6, -2):
        execute(mark, out := zeros(1), n)
        assert out.item() == max(n, 0)
    for n, broken in ((100, "n < 100"), (3, "% 2")):
        with pytest.raises(ValueError, match=f"T.assume: expected .*{broken}"):
            Kernel(mark)(zeros(1).to(DEVICE), n)


def rounded_product_plus(X, Y):
    for i in T.Parallel(4):
        Y[i] = T.fmul(X[0, i], X[1, i]) + X[2, i]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_an_ieee_product_is_rounded_before_a_sum(dtype):
    near = 1 + torch.finfo(dtype).eps
    data = torch.tensor([[near, -0.0, 0.0, math.inf], [near, 1, 1, 2], [1 - 2 * near, -0.0, -0.0, 1]], dtype=dtype)
    execute(program(rounded_product_plus, data, out := zeros(4, dtype=dtype)), data, out)
    assert out.tolist() == [0, 0, 0, math.inf] and out.signbit().tolist() == [False, True, False, False]


def test_an_ieee_product_is_not_fused_on_the_gpu():
    kernel = Kernel(program(rounded_product_plus, torch.zeros(3, 4), torch.zeros(4), threads=32))
    assert "add.f32" in kernel.build().ptx


def test_a_sequence_is_not_an_operand():
    @fails(r"expected a number or a run-time value, got `\[1\]`", zeros(1))
    def _(X):
        X[0] = X[0] * [1]  # here


def test_print_assert_and_assume_are_statements():
    def body(X):
        T.assume(X[0] >= 0)
        T.device_assert(X[1] < 5, "too large")
        T.print(X[0] + 1, "next")
        T.print(X)

    assert [line.strip() for line in show(program(body, zeros(2)).program.kernels[0].body).splitlines()] == [
        "assume(condition=X[0] >= 0)",
        "assert(condition=X[1] < 5, message='too large')",
        "print(message='next', values=(X[0] + 1))",
        "parallel i < 2:",
        "print(message='X', values=(i, X[i]), formatted=(X, [, i, ]))",
    ]


def test_the_indices_of_blocks_and_clusters():
    @T.prim_func
    def indices(Y: T.Tensor((4, 2), "int32")):
        with T.Kernel(4, 2, threads=(1, 2), cluster_dims=(2, 2)) as (x, y):
            extents = T.get_cluster_extent(0) * 10 + T.KernelLaunchFrame.Current().get_thread_extent(1)
            Y[x, y] = extents * 100 + T.get_cluster_id(0) * 10 + T.block_rank_in_cluster()

    execute(indices, out := zeros(4, 2))
    assert (out - 2200).tolist() == [[0, 2], [1, 3], [10, 12], [11, 13]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_step_towards_a_wider_float_is_one_of_the_first_type(dtype):
    x = torch.tensor([1.0, -1.0, 0.0], dtype=dtype)
    stepped = applied(lambda a: T.nextafter(a, T.float32(a) - 1e-6), x)
    assert torch.equal(stepped, x.nextafter(x - 1))


def test_an_infinity_of_fp8_is_not_saturated():
    @run(out := zeros(4, dtype=torch.float8_e5m2))
    def _(Y):
        T.fill(Y, T.infinity("float8_e5m2"))
        Y[1] = T.reinterpret(T.uint8(0xFC), "float8_e5m2")

    assert out.float().tolist() == [math.inf, -math.inf, math.inf, math.inf]


def test_what_has_no_meaning_is_refused():
    @fails("not a rounding mode", zeros(1))
    def _(X):
        X[0] = T.ieee_add(1.0, X[0], "up")  # here

    @fails("widths differ", zeros(1))
    def _(X):
        X[0] = T.reinterpret(X[0], "float16")  # here

    @fails("needs a @triton.jit function", zeros(1))
    def _(X):
        X[0] = T.call_triton(lambda x: x, X[0])  # here

    @fails("no stream", zeros(1))
    def _(X):
        X[0] = T.rng_rand()  # here


@pytest.mark.parametrize("sign_type", [torch.float32, torch.float64])
def test_copysign_keeps_the_type_and_the_bits_of_its_first_operand(sign_type):
    @T.prim_func
    def signed(A: T.Tensor((4,), "bfloat16"), B: T.Tensor((4,), sign_type), Y: T.Tensor((4,), "bfloat16")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = T.copysign(A[i], B[i])

    bits = torch.tensor([0x7F81, 0x7FC1, 1, -1], dtype=torch.int16, device=DEVICE)
    signs = torch.tensor([-0.0, 1e-40, -torch.inf, 0.0], dtype=sign_type, device=DEVICE)
    result = Kernel(signed, [2])(bits.view(torch.bfloat16), signs).view(torch.int16)
    assert result.tolist() == [0x7F81 - 0x8000, 0x7FC1, 1 - 0x8000, 0x7FFF]

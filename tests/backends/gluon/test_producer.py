"""Kernels that get a producer. With no GPU, the executor checks each one's barrier protocol as well as its result."""

import dataclasses
from unittest import mock

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.backends.gluon import calls, check
from tests.rewrites import whole_numbers
from tl2triton.export.translate import translate
from tl2triton.hardware.target import TARGETS
from tl2triton.runtime.variant import load_module

RING = "into a ring of"


def halves(*shape):
    return whole_numbers(*shape, dtype=torch.half, low=-2, high=3)


def loads(kernel):
    return calls(kernel, r"tma_load_\dd")


@pytest.fixture
def multiprocessors():
    """The executor's GPU gets few, so that a small grid is many rounds of blocks."""
    with mock.patch.dict(TARGETS, sm_90=dataclasses.replace(TARGETS["sm_90"], multiprocessors=2)):
        yield torch.cuda.get_device_properties(0).multi_processor_count if torch.cuda.is_available() else 2


def chain(rows=128, blocks=1, causal=False, **laid_out):
    """Attention's shape: a product, a row's maximum, a rescaled sum of products."""

    @T.prim_func
    def main(
        Q: T.Tensor((blocks * rows, 32), "float16"),
        K: T.Tensor((600, 32), "float16"),
        V: T.Tensor((600, 32), "float16"),
        Out: T.Tensor((blocks * rows, 32), "float16"),
        Runs: T.Tensor((blocks,), "int32"),
        steps: T.int32,
    ):
        with T.Kernel(blocks, threads=2 * rows) as m:
            q, k, v = (T.alloc_shared((n, 32), "float16") for n in (rows, 32, 32))
            scores, total = (T.alloc_fragment((rows, 32), "float32") for _ in range(2))
            weights, top = T.alloc_fragment((rows, 32), "float16"), T.alloc_fragment((rows,), "float32")
            T.copy(Q[m * rows, 0], q)
            T.clear(total)
            for n in T.Pipelined(m * 4 // blocks + 1 if causal else steps, num_stages=2, **laid_out):
                T.copy(K[n * 32, 0], k)
                T.copy(V[n * 32, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.reduce_max(scores, top, dim=1)
                for i, j in T.Parallel(rows, 32):
                    weights[i, j] = T.if_then_else(scores[i, j] == top[i], 1, 0)
                for i, j in T.Parallel(rows, 32):
                    total[i, j] *= T.if_then_else(top[i] > 20, -1, 1)
                T.gemm(weights, v, total)
            T.copy(total, q)
            T.copy(q, Out[m * rows, 0])
            if T.get_thread_binding() == 0:
                T.atomic_add(Runs[m], 1)

    return main, halves(blocks * rows, 32), halves(600, 32), halves(600, 32), torch.zeros(blocks, dtype=torch.int32)


@pytest.mark.parametrize("steps, ahead", [(0, None), (1, "last"), (19, "first"), (10, "last")])
def test_the_last_product_of_a_chain_runs_a_step_late(steps, ahead):
    kernel = check(*chain(), steps, out_idx=[3], ahead=ahead)
    assert "runs one step late" in kernel.explain() and RING in kernel.explain()
    assert loads(kernel) and calls(kernel, "wgmma_wait_1") and calls(kernel, "tma_store_2d")
    assert calls(kernel, "stmatrix_x4") and calls(kernel, "set_registers_232") == 1


@pytest.mark.parametrize("order, is_followed", [([-1, 0, 3, 1, 2], True), ([-1, 0, 1, 2, 3], False)])
def test_a_stated_order_is_followed_unless_it_would_change_a_value(order, is_followed):
    """In the second, a step's weights would be overwritten before the late product reads them."""
    program = chain(64, order=order, stage=[-1, 0, 0, 1, 1], group=[[0, 1], [2], [3, 4], [5], [6]])
    assert ("the stages that are stated" in check(*program, 5, out_idx=[3]).explain()) == is_followed


@pytest.mark.parametrize("causal, blocks, note", [(False, 5, "loops over blocks"), (True, 16, "equally long")])
def test_a_resident_program_runs_many_blocks(causal, blocks, note, multiprocessors):
    blocks *= multiprocessors // 2
    assert note in check(*chain(blocks=blocks, causal=causal), 2, out_idx=[3], ahead="first").explain()


def test_the_longest_blocks_start_first(multiprocessors):
    kernel = check(*chain(64, multiprocessors + 1, causal=True), 0, out_idx=[3])
    assert "the longest blocks start first" in kernel.explain()


@pytest.mark.parametrize("ahead", ["first", "last"])
def test_a_steps_results_leave_while_the_next_products_run(ahead):
    """The output's buffer takes the place of a ring, which a product of the last step may still be reading."""

    @T.prim_func
    def main(
        X: T.Tensor((128, 64), "float16"),
        Y: T.Tensor((7 * 64, 64), "float16"),
        Sum: T.Tensor((7 * 64, 64), "float32"),
        Out: T.Tensor((128, 64), "float16"),
    ):
        with T.Kernel(1, threads=256):
            x, y, shown = (T.alloc_shared((n, 64), "float16") for n in (128, 64, 128))
            scores, total = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            signs, part = T.alloc_fragment((128, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            T.clear(total)
            for n in T.Pipelined(7, num_stages=2):
                T.copy(Y[n * 64, 0], y)
                T.gemm(x, y, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 64):
                    signs[i, j] = T.if_then_else(scores[i, j] > 0, 1, -1)
                T.gemm(signs, y, total)
                T.copy(signs, shown)
                T.gemm(shown, x, part, transpose_A=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    if n * 64 + i < 400:
                        T.atomic_add(Sum[n * 64 + i, j], part[i, j])
            T.copy(total, Out)

    kernel = check(main, halves(128, 64), halves(448, 64), whole_numbers(448, 64), out_idx=[3], ahead=ahead)
    assert "start before the last one ends" in kernel.explain() and calls(kernel, "tma_add_2d")


@pytest.mark.parametrize("ahead", ["first", "last"])
def test_fills_under_branches_by_both_means_and_a_buffer_that_outlasts_its_fill(ahead):
    @T.prim_func
    def main(
        A: T.Tensor((700, 32), "float16"),
        B: T.Tensor((32, 32), "float16"),
        Rows: T.Tensor((11, 64), "int32"),
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c, rows = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64,), "int32")
            T.copy(B, b)
            T.fill(a, 1)
            T.clear(c)
            for n in T.Pipelined(11, num_stages=2):
                T.copy(Rows[n, :], rows)
                if Rows[n, 0] % 3 == 0:
                    T.copy(A[Rows[n, 1], 0], a)
                elif Rows[n, 0] % 3 == 1:
                    for i, j in T.Parallel(64, 32):
                        a[i, j] = A[rows[i], j]
                T.gemm(a, b, c)
                for i, j in T.Parallel(64, 32):
                    a[i, j] = -a[i, j]
            T.copy(c, C)

    rows = whole_numbers(11, 64, dtype=torch.int32, low=-9, high=720)
    rows[:, 0] = torch.tensor([2, 0, 1, 2, 2, 1, 0, 0, 1, 1, 2])
    kernel = check(main, halves(700, 32), halves(32, 32), rows, out_idx=[3], ahead=ahead)
    assert loads(kernel) and calls(kernel, r"cp_async\w*") and RING in kernel.explain()


def test_a_slot_is_kept_until_a_store_has_read_it():
    @T.prim_func
    def main(A: T.Tensor((640, 64), "float16"), C: T.Tensor((640, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for n in T.Pipelined(10, num_stages=2):
                T.copy(A[n * 64, 0], a)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, a)
                T.copy(a, C[n * 64, 0])

    assert calls(check(main, halves(640, 64), out_idx=[1], ahead="last"), "tma_store_2d")


def test_what_the_kernel_writes_is_neither_loaded_ahead_nor_stored_late():
    @T.prim_func
    def main(A: T.Tensor((640, 64), "float16"), State: T.Tensor((11 * 64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, state = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            for n in T.Pipelined(10, num_stages=2):
                T.copy(A[n * 64, 0], a)
                T.copy(State[n * 64, 0], state)
                T.gemm(a, state, c, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    State[(n + 1) * 64 + i, j] = T.cast(c[i, j], "int32") % 3

    kernel = check(main, halves(640, 64), halves(704, 64))
    assert loads(kernel) == 1 and not calls(kernel, "tma_store_2d")


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_lone_group_leaves_its_product_running_into_the_next_step(dtype):
    total = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def main(A: T.Tensor((60, 1400), dtype), B: T.Tensor((24 * 2, 1408), dtype), C: T.Tensor((60, 48), total)):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 128), dtype), T.alloc_shared((48, 128), dtype)
            c = T.alloc_fragment((64, 48), total)
            T.clear(c)
            for k in T.Pipelined(11, num_stages=3):
                T.copy(A[0, k * 128], a)
                T.copy(B[0, k * 128], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[0, 0])

    a, b = (whole_numbers(*shape, low=-1, high=2).to(getattr(torch, dtype)) for shape in ((60, 1400), (48, 1408)))
    kernel = check(main, a, b, out_idx=[2], ahead="first")
    # The rows of A are not aligned for TMA, and B's 48 rows take three boxes.
    assert loads(kernel) == 3 and calls(kernel, r"cp_async_8\w*") and calls(kernel, "wgmma_wait_1") == 1


def test_a_short_kernel_loads_everything_first_with_no_more_warps():
    @T.prim_func
    def main(
        A: T.Tensor((100, 3, 64), "float16"),
        Scale: T.Tensor((100, 64), "float64"),
        C: T.Tensor((64, 64), "float32"),
        end: T.int32,
    ):
        with T.Kernel(1, threads=128):
            a, wide = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.serial(2):
                for i, j in T.Parallel(64, 32):
                    if 50 + i < end:
                        a[i, j] = A[50 + i, 1, k * 32 + j]
                        wide[i, j] = T.cast(Scale[50 + i, k * 32 + j], "float16")
                    else:
                        a[i, j] = 0
                        wide[i, j] = 0
                T.gemm(a, wide, c, transpose_B=True)
            T.copy(c, C)

    kernel = check(main, halves(100, 3, 64), whole_numbers(100, 64, dtype=torch.float64), 90, out_idx=[2])
    assert kernel.lowered().kernels[0].num_warps == 4 and loads(kernel) and not calls(kernel, "mbarrier_arrive_if")


def test_a_mask_that_guards_more_than_its_tensor_stays():
    """Without it, the loop would read far past the end of `table`."""

    @T.prim_func
    def main(A: T.Tensor((640, 64), "float16"), C: T.Tensor((8, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, table = T.alloc_shared((64, 64), "float16"), T.alloc_shared((8, 512), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            T.fill(table, 2)
            for n in T.Pipelined(10, num_stages=2):
                T.copy(A[n * 64, 0], a)
                T.gemm(a, a, c)
            for i, j in T.Parallel(64, 64):
                if i < 8:
                    C[i, j] = c[i, j] + table[i, j]

    assert loads(check(main, halves(640, 64), out_idx=[1]))


def test_packed_weights_become_halves_two_at_a_time():
    @T.prim_func
    def main(
        W: T.Tensor((64, 320), "uint8"),
        X: T.Tensor((16, 640), "float16"),
        Scale: T.Tensor((10,), "float16"),
        C: T.Tensor((64, 16), "float32"),
    ):
        with T.Kernel(1, threads=128):
            packed, x = T.alloc_shared((64, 32), "uint8"), T.alloc_shared((16, 64), "float16")
            w, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 16), "float32")
            T.clear(c)
            for k in T.Pipelined(10, num_stages=2):
                T.copy(W[0, k * 32], packed)
                T.copy(X[0, k * 64], x)
                for i, j in T.Parallel(64, 64):
                    nibble = T.cast(packed[i, j // 2], "int32") >> j % 2 * 4 & 15
                    w[i, j] = T.cast(nibble - 8, "float16") * Scale[k]
                T.gemm(w, x, c, transpose_B=True)
            T.copy(c, C)

    weights = whole_numbers(64, 320, dtype=torch.uint8, low=0, high=256)
    kernel = check(main, weights, halves(16, 640), halves(10), out_idx=[3])
    assert calls(kernel, "mul_f16x2") and "next_Scale" in kernel.get_kernel_source()


def sparse_product(dtype, words, rows=64, transposed=False):
    per_word, total = torch.iinfo(getattr(torch, words)).bits, "int32" if dtype == "int8" else "float32"
    shape = (32, 128) if transposed else (128, 32)

    @T.prim_func
    def main(
        A: T.Tensor((rows, 128), dtype),
        E: T.Tensor((rows, 256 // per_word), words),
        B: T.Tensor((32, 256) if transposed else (256, 32), dtype),
        C: T.Tensor((rows, 32), total),
    ):
        with T.Kernel(1, threads=128):
            a, e = T.alloc_shared((rows, 64), dtype), T.alloc_shared((rows, 128 // per_word), words)
            b, c = T.alloc_shared(shape, dtype), T.alloc_fragment((rows, 32), total)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(E[0, k * 128 // per_word], e)
                T.copy(B[0, k * 128] if transposed else B[k * 128, 0], b)
                T.gemm_sp(a, e, b, c, transpose_B=transposed)
            T.copy(c, C)

    nibbles = torch.tensor([4, 8, 9, 12, 13, 14], dtype=torch.uint8)[torch.randint(6, (2, rows, 32))]
    places, kind = (nibbles[0] | nibbles[1] << 4).view(getattr(torch, words)), getattr(torch, dtype)
    b = whole_numbers(*((32, 256) if transposed else (256, 32)), low=-2, high=3).to(kind)
    return main, whole_numbers(rows, 128, low=-2, high=3).to(kind), places, b


@pytest.mark.parametrize(
    "dtype, words, rows, transposed, instruction",
    [
        ("float16", "int16", 64, False, "wgmma_sp_f16"),
        ("bfloat16", "int32", 128, True, "wgmma_sp_bf16"),
        ("int8", "uint8", 64, True, "wgmma_sp_s8"),
        ("float8_e4m3fn", "int32", 64, True, "wgmma_sp_e4m3"),
        ("float16", "uint8", 32, False, "mma_sp_f16"),
        ("int8", "int32", 32, True, "mma_sp_s8"),
    ],
)
def test_sparse_operands_go_to_the_sparse_tensor_cores(dtype, words, rows, transposed, instruction):
    assert calls(check(*sparse_product(dtype, words, rows, transposed), out_idx=[3]), rf"{instruction}\w*")


@pytest.mark.parametrize("waits", [True, False])
def test_a_product_runs_past_an_arrival_only_where_the_program_waits_for_it_later(waits):
    @T.prim_func
    def main(A: T.Tensor((192, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            full, free, started = (T.alloc_barrier(128) for _ in range(3))
            if T.get_thread_binding() < 128:
                T.clear(c)
                for k in T.serial(3):
                    T.barrier_wait(full, k % 2)
                    T.wgmma_gemm(a, a, c)
                    T.barrier_arrive(started)
                    if waits:
                        T.wait_wgmma(0)
                    T.barrier_arrive(free)
                T.copy(c, C)
            else:
                for k in T.serial(3):
                    T.tma_copy(A[k * 64, 0], a, barrier=full)
                    T.barrier_arrive(full)
                    T.barrier_wait(started, k % 2)
                    T.barrier_wait(free, k % 2)

    source = check(main, halves(192, 64), out_idx=[1], ahead="last").get_kernel_source()
    after = source[source.rindex(" wgmma_f16_") :]
    assert (after.index("mbarrier_arrive(") < after.index("wgmma_wait_0(")) == waits


@pytest.mark.parametrize("arch, backend", [("sm_90", "gluon"), ("sm_80", "triton")])
def test_the_planner_gives_a_chain_a_producer_where_there_is_tma(arch, backend):
    assert tl2triton.compile(chain()[0], out_idx=[3]).lowered(arch).kernels[0].backend == backend


@pytest.mark.gpu
def test_a_translated_module_passes_its_descriptors_through_tritons_launcher():
    main, *args = chain()
    kernel, args = tl2triton.compile(main, out_idx=[3], backend="gluon"), [x.cuda() for x in args]
    assert torch.equal(load_module(translate([kernel], fit=True))["main"](*args, 9), kernel(*args, 9))

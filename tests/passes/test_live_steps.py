"""A loop under a condition runs only its live steps, where that condition can be tested first."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.rewrites import Rewritten, whole_numbers
from tests.support import check
from tl2triton.passes.context import Facts
from tl2triton.passes.optimize.live_steps import list_live_steps
from tl2triton.toolchain import sass


def is_listed(notes):
    return any("only the steps" in note.decision for note in notes)


def run(program, *args, listed=True, **options):
    assert is_listed(Rewritten(list_live_steps, program, *args).notes) == listed
    check(program, *args, rtol=0, atol=0, compiles=False, **options)


def sparse_product(steps, rows=16, columns=16, depth=16, blocks=4):
    @T.prim_func
    def main(
        A: T.Tensor((blocks * rows, steps * depth), "float16"),
        B: T.Tensor((steps * depth, columns), "float16"),
        Live: T.Tensor((blocks, steps), "bool"),
        C: T.Tensor((blocks * rows, columns), "float32"),
    ):
        with T.Kernel(blocks, threads=128) as m:
            a, b = T.alloc_shared((rows, depth), "float16"), T.alloc_shared((depth, columns), "float16")
            acc = T.alloc_fragment((rows, columns), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=3):
                if Live[m, k]:
                    T.copy(A[m * rows, k * depth], a)
                    T.copy(B[k * depth, 0], b)
                    T.gemm(a, b, acc)
            T.copy(acc, C[m * rows, 0])

    return main


def patterns(steps):
    """No step, every step, the last alone, and some."""
    place = torch.arange(steps)
    return torch.stack([place < 0, place >= 0, place == steps - 1, torch.rand(steps) < 0.3])


@pytest.mark.parametrize(
    ("steps", "options"),
    [(7, {}), (8, {}), (32, {}), (33, {}), (131, {}), (40, {"persistent": True}), (40, {"num_warps": 1})],
)
def test_a_product_takes_each_live_step(steps, options):
    a, b = whole_numbers(64, steps * 16, dtype=torch.half), whole_numbers(steps * 16, 16, dtype=torch.half)
    run(sparse_product(steps), a, b, patterns(steps), torch.ones(64, 16), listed=steps >= 8, **options)


@pytest.mark.parametrize(
    ("start", "stop", "dtype"),
    [
        *((*ends, dtype) for ends in [(0, 0), (9, 2), (5, 6), (-7, 90)] for dtype in ("int32", "int64")),
        (0, 384, "int32"),
        (2, 800, "int64"),
    ],
)
def test_steps_between_loaded_bounds_keep_their_order_and_their_index(start, stop, dtype):
    @T.prim_func
    def main(
        X: T.Tensor((8, 128), "int32"),
        Row: T.Tensor((4, 800), "int32"),
        Ends: T.Tensor((2,), dtype),
        Y: T.Tensor((4, 128), "int32"),
    ):
        with T.Kernel(4) as m:
            state = T.alloc_fragment((128,), "int32")
            T.clear(state)
            for k in T.Pipelined(0, (Ends[1] - Ends[0] + 2) // 3, num_stages=3):
                at = Ends[0] + k * 3
                row = Row[m, at]
                if row > 0:  # noqa: SIM102
                    if 12 // row != 3:
                        for j in T.Parallel(128):
                            state[j] = (state[j] * 3 + X[row, j] + T.int32(at)) % 1009
            T.copy(state, Y[m, :])

    rows = (patterns(800) * torch.randint(1, 8, (4, 800))).int()
    ends = torch.tensor([start, stop], dtype=getattr(torch, dtype))
    run(main, whole_numbers(8, 128, dtype=torch.int32), rows, ends, torch.ones(4, 128, dtype=torch.int32))


@pytest.mark.parametrize(("start", "stop"), [(3, 3), (8, -5), (-4, 40), (1, 290)])
def test_a_serial_product_with_a_stride_and_a_staged_mask(start, stop):
    @T.prim_func
    def main(
        A: T.Tensor((300, 16, 16), "float16"),
        Live: T.Tensor((64,), "int8"),
        C: T.Tensor((16, 16), "float32"),
        first: T.int32,
        end: T.int32,
    ):
        with T.Kernel(1):
            a, acc = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            live = T.alloc_fragment((64,), "int8")
            for i in T.Parallel(64):
                live[i] = Live[i]
            T.clear(acc)
            T.clear(a)
            for _ in T.serial(2):
                for k in T.serial(first, end, 2):
                    if live[k % 64] > 0:
                        T.gemm(a, a, acc)
                        T.copy(A[k, :, :], a)
            T.copy(acc, C)

    a = whole_numbers(300, 16, 16, dtype=torch.half)
    run(main, a, whole_numbers(64, dtype=torch.int8), torch.ones(16, 16), start, stop)


def summing(case):
    @T.prim_func
    def main(X: T.Tensor((40, 128), "int32"), Live: T.Tensor((168,), "int32"), Y: T.Tensor((41, 128), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            total, count = T.alloc_fragment((128,), "int32"), T.alloc_var("int32")
            T.clear(total)
            for k in T.Pipelined(40, num_stages=2):
                if Live[k + (count if case == "counter" else t if case == "thread" else 0)] > 0:
                    for j in T.Parallel(128):
                        total[j] += X[k, j]
                    count += 1
                    if case == "mask":
                        T.sync_threads()
                        Live[k + 1] = 0
                        T.sync_threads()
                    if case == "output":
                        T.copy(total, Y[k, :])
                elif case == "else":
                    T.clear(total)
            T.copy(total, Y[40, :])

    return main, *(whole_numbers(*shape, dtype=torch.int32) for shape in ((40, 128), (168,), (41, 128)))


@pytest.mark.parametrize("case", ["plain", "output", "counter", "thread", "mask", "else"])
def test_only_a_settled_and_uniform_condition_is_tested_first(case):
    run(*summing(case), listed=case in ("plain", "output"))


def test_a_mask_that_may_overlap_an_output_is_tested_in_its_place():
    assert not is_listed(Rewritten(list_live_steps, *summing("output"), facts=Facts(overlapping=True)).notes)


def waits_for_products(kernel):
    return sass.disassemble(kernel.build("sm_90")[0].asm["cubin"]).count("WARPGROUP.DEPBAR")


@pytest.mark.parametrize("steps", [64, 256])
def test_loads_run_ahead_and_the_product_stays_in_flight(steps):
    kernel = tl2triton.compile(sparse_product(steps, 128, 256, 64))
    ttgir = kernel.build("sm_90")[0].asm["ttgir"]
    assert ttgir.count("async_tma_copy_global_to_local") >= 6 and "pendings = 1" in ttgir
    assert waits_for_products(kernel) == 2
    assert "scratch" not in kernel.get_kernel_source(target="sm_90")


def test_it_compiles_for_amd():
    assert "mfma" in tl2triton.compile(sparse_product(64, 64, 64, 32)).build("gfx942").assembly


def dense_product(rows, columns, depth):
    @T.prim_func
    def main(
        A: T.Tensor((rows, 8 * depth), "float16"),
        B: T.Tensor((8 * depth, columns), "float16"),
        C: T.Tensor((rows, columns), "float16"),
        steps: T.int32,
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((rows, depth), "float16"), T.alloc_shared((depth, columns), "float16")
            acc = T.alloc_fragment((rows, columns), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=3):
                T.copy(A[0, k * depth], a)
                T.copy(B[k * depth, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    return main


@pytest.mark.parametrize("steps", [-1, 0, 1, 5])
def test_a_branch_goes_round_a_product_that_may_have_no_steps(steps):
    a, b = whole_numbers(16, 512, dtype=torch.half), whole_numbers(512, 16, dtype=torch.half)
    kernel = check(dense_product(16, 16, 64), a, b, torch.ones(16, 16, dtype=torch.half), steps, compiles=False)
    assert "if steps > 0" in kernel.get_kernel_source(target="sm_90")


def test_a_product_that_may_have_no_steps_stays_in_flight():
    assert waits_for_products(tl2triton.compile(dense_product(128, 256, 64))) == 2


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_bits_are_counted_without_libdevice_for_amd(dtype):
    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Y: T.Tensor((65,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(64):
                Y[i] = T.popcount(X[i])
            Y[64] = T.popcount(X[0])

    x = torch.randint(-(2**63), 2**63 - 1, (64,)).to(getattr(torch, dtype))
    x[:2] = torch.tensor([-1, 0]).to(x.dtype)
    check(main, x, torch.zeros(65, dtype=x.dtype), compiles=False).build("gfx942")

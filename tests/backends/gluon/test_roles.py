"""Warp roles that run side by side, at the hardware's mbarriers."""

import re

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.backends.gluon import calls, check, on_device
from tests.rewrites import whole_numbers
from tests.support import DEVICE

SIDE_BY_SIDE = "their barriers are proved to end"


def ring_product(arrival="all", consumers=128, width=64, registers=None):
    """The consumers come first in the text, so it cannot run in lockstep as written."""
    rows, threads = consumers // 2, consumers + 128

    @T.prim_func
    def main(
        A: T.Tensor((rows, 160), "float16"), B: T.Tensor((160, width), "float16"), C: T.Tensor((rows, width), "float32")
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((2, rows, 32), "float16"), T.alloc_shared((2, 32, width), "float16")
            c, t = T.alloc_fragment((rows, width), "float32"), T.get_thread_binding()
            full = T.alloc_barrier([128 if arrival == "all" else 1] * 2)
            free = T.alloc_barrier([consumers if arrival == "all" else 1] * 2)
            if t < consumers:
                if registers:
                    T.set_max_nreg(registers[0], 1)
                T.clear(c)
                for k in T.serial(5):
                    T.barrier_wait(full[k % 2], k // 2 % 2)
                    T.gemm(a[k % 2, :, :], b[k % 2, :, :], c)
                    if arrival == "all" or t == 0:
                        T.barrier_arrive(free[k % 2])
                T.copy(c, C)
            else:
                if registers:
                    T.set_max_nreg(registers[1], 0)
                for k in T.serial(5):
                    T.barrier_wait(free[k % 2], (k // 2 + 1) % 2)
                    if arrival == "bytes" and t == consumers:
                        T.mbarrier_arrive_expect_tx(full[k % 2], 64 * (rows + width))
                    T.tma_copy(A[0, k * 32], a[k % 2, :, :], barrier=full[k % 2])
                    emits = {"emit_arrive": arrival == "elected"}
                    T.tma_copy(B[k * 32, 0], b[k % 2, :, :], barrier=full[k % 2], annotations=emits)
                    if arrival == "all":
                        T.barrier_arrive(full[k % 2])

    return main, whole_numbers(rows, 160, dtype=torch.half), whole_numbers(160, width, dtype=torch.half)


@pytest.mark.parametrize("ahead", ["first", "last"])
@pytest.mark.parametrize("arrival", ["all", "elected", "bytes"])
def test_a_producer_fills_a_ring_while_consumers_multiply(arrival, ahead):
    kernel = check(*ring_product(arrival), out_idx=[2], ahead=ahead)
    assert SIDE_BY_SIDE in kernel.explain() and calls(kernel, "tma_load_2d") and calls(kernel, "mbarrier_wait")
    assert bool(calls(kernel, "barrier_sync")) == (arrival != "all")


@pytest.mark.parametrize("registers", [None, (240, 24), (232, 232)])
def test_the_roles_registers_sum_to_no_more_than_the_launch_has(registers):
    program, *arguments = ring_product(consumers=256, width=256, registers=registers)
    kernel = check(program, *arguments, out_idx=[2])
    counts = re.findall(r"(\d+) registers for each of (\d+) threads", kernel.explain())
    assert len(counts) == 2 and sum(int(each) * int(threads) for each, threads in counts) + 24 * 128 <= 65536
    built = tl2triton.compile(program, backend="gluon").build("sm_90")
    assert built.sass.count("USETMAXREG") == 3 and "wgmma" in built.instructions and built.registers == 128


def test_before_hopper_the_roles_take_turns():
    kernel = tl2triton.compile(ring_product()[0], backend="gluon")
    assert "the roles take turns" in kernel.explain(target="sm_80")


def test_the_loser_of_a_race_is_made_to_wait():
    @T.prim_func
    def main(X: T.Tensor((40, 32), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=64):
            box, late = T.alloc_shared((32,), "float32"), T.alloc_shared((32,), "float32")
            ready, t, total = T.alloc_barrier(32), T.get_thread_binding(), T.alloc_var("float32")
            if t < 32:
                T.barrier_wait(ready, 0)
                for i in T.serial(40):
                    total += X[i, t]
                Y[t] = total + box[31 - t] + late[31 - t]
            else:
                box[t - 32] = t
                T.barrier_arrive(ready)
                late[t - 32] = 2 * t

    x = whole_numbers(40, 32)
    with pytest.warns(RuntimeWarning, match="two roles race for late"), on_device(ahead="first"):
        kernel = tl2triton.compile(main, out_idx=[1], backend="gluon")
        assert torch.equal(kernel(x.to(DEVICE)).cpu(), x.sum(0) + 3 * (63 - torch.arange(32)))
    assert SIDE_BY_SIDE in kernel.explain()


def test_a_wait_that_some_calls_never_end_has_a_time_limit():
    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32"), count: T.int32):
        with T.Kernel(1, threads=64):
            box, ready, t = T.alloc_shared((32,), "float32"), T.alloc_barrier(32), T.get_thread_binding()
            if t < 32:
                T.barrier_wait(ready, 0)
                Y[t] = box[31 - t]
            elif count >= 0:
                box[t - 32] = X[t - 32]
                T.barrier_arrive(ready)

    kernel = check(main, whole_numbers(32), 1, out_idx=[1])
    assert calls(kernel, "mbarrier_wait_or_trap") == 1 and "has a time limit" in kernel.explain()


def test_copies_that_all_threads_start_by_hand_run_ahead():
    @T.prim_func
    def main(X: T.Tensor((6, 256), "float32"), Y: T.Tensor((5, 256), "float32")):
        with T.Kernel(1, threads=64):
            ring, loaded = T.alloc_shared((2, 256), "float32"), T.alloc_barrier([1, 1])
            T.tma_copy(X[0, :], ring[0, :], barrier=loaded[0], annotations={"emit_arrive": 1})
            for step in T.serial(5):
                if step < 4:
                    slot = (step + 1) % 2
                    T.tma_copy(X[step + 1, :], ring[slot, :], barrier=loaded[slot], annotations={"emit_arrive": 1})
                T.barrier_wait(loaded[step % 2], step // 2 % 2)
                for j in T.Parallel(256):
                    Y[step, j] = ring[step % 2, 255 - j]

    kernel = check(main, whole_numbers(6, 256), out_idx=[1], ahead="last")
    assert calls(kernel, "mbarrier_await_copies") and not calls(kernel, r"wait_copies\w*")


@pytest.mark.parametrize("ahead", ["first", "last"])
def test_the_products_of_a_short_loop_run_until_the_program_waits(ahead):
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), B: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 256), "float16"), T.alloc_shared((64, 256), "float16")
            c, full = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier([128] * 4)
            if T.get_thread_binding() < 128:
                for k in T.unroll(4):
                    T.barrier_wait(full[k], 0)
                    left, right = a[:, k * 64 : k * 64 + 64], b[:, k * 64 : k * 64 + 64]
                    T.wgmma_gemm(left, right, c, transpose_B=True, clear_accum=k == 0)
                T.wait_wgmma(0)
                T.copy(c, C)
            else:
                for k in T.unroll(4):
                    T.tma_copy(A[:, k * 64 : k * 64 + 64], a[:, k * 64 : k * 64 + 64], barrier=full[k])
                    T.tma_copy(B[:, k * 64 : k * 64 + 64], b[:, k * 64 : k * 64 + 64], barrier=full[k])
                    T.barrier_arrive(full[k])

    kernel = check(main, *whole_numbers(2, 64, 256, dtype=torch.half), out_idx=[2], ahead=ahead)
    assert SIDE_BY_SIDE in kernel.explain() and calls(kernel, r"wgmma_wait_\d") == 1

"""Per-thread code: arrays in registers, real divergence, wide accesses, and the warp's own instructions."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.gluon import barriers, calls, check
from tests.rewrites import whole_numbers


def reversed_runs(threads, dtype, run):
    @T.prim_func
    def main(X: T.Tensor((2, threads * run), dtype), Y: T.Tensor((2, threads * run), dtype)):
        with T.Kernel(2, threads=threads) as row:
            held, t = T.alloc_local((run,), dtype), T.get_thread_binding()
            for i in T.vectorized(run):
                held[i] = X[row, t * run + i]
            for i in T.unroll(run):
                Y[row, t * run + i] = held[run - 1 - i]

    return main


@pytest.mark.parametrize(("dtype", "run"), [("int8", 16), ("bfloat16", 8), ("float32", 4), ("int64", 2)])
def test_neighbouring_elements_become_one_access_of_16_bytes(dtype, run):
    x = whole_numbers(2, 64 * run, dtype=getattr(torch, dtype))
    kernel = check(reversed_runs(64, dtype, run), x, out_idx=[1])
    assert calls(kernel, r"ld_global\w*") == calls(kernel, r"ld_global_nc_v\d_b\d+") == 1
    assert calls(kernel, r"st_global\w*") == calls(kernel, r"st_global_v\d_b\d+") == 1
    assert barriers(kernel) == 0


def test_an_unaligned_tensor_is_read_element_by_element():
    x = whole_numbers(1 + 2 * 256)[1:].view(2, 256)
    kernel = check(reversed_runs(64, "float32", 4), x, out_idx=[1])
    assert calls(kernel, r"ld_global\w*") == 4


@pytest.mark.parametrize("threads", [1, 7, 48, 96, 160, 1000])
def test_any_count_of_threads_works(threads):
    @T.prim_func
    def main(X: T.Tensor((threads,), "float32"), Y: T.Tensor((threads,), "float32")):
        with T.Kernel(1, threads=threads):
            staged, t = T.alloc_shared((threads,), "float32"), T.get_thread_binding()
            staged[t] = X[t]
            Y[t] = staged[threads - 1 - t] + t

    check(main, whole_numbers(threads), out_idx=[1], ahead="last")


@pytest.mark.parametrize(("length", "in_shared_memory"), [(8, False), (100, True)])
def test_an_array_can_be_indexed_at_run_time(length, in_shared_memory):
    @T.prim_func
    def main(Keys: T.Tensor((32, 20), "int32"), Counts: T.Tensor((32, length), "int32")):
        with T.Kernel(1, threads=32):
            counts, t = T.alloc_local((length,), "int32"), T.get_thread_binding()
            T.clear(counts)
            for i in T.serial(20):
                counts[Keys[t, i]] += i
            for i in T.serial(length):
                Counts[t, i] = counts[i]

    kernel = check(main, whole_numbers(32, 20, dtype=torch.int32, low=0, high=length), out_idx=[1])
    assert ("a column of shared memory for each thread" in kernel.explain()) == in_shared_memory
    assert barriers(kernel) == 0


def test_threads_leave_loops_at_their_own_times():
    @T.prim_func
    def main(Start: T.Tensor((64,), "int32"), X: T.Tensor((40,), "float32"), Y: T.Tensor((64, 2), "float32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            value, steps, total = T.alloc_var("int32", Start[t]), T.alloc_var("int32"), T.alloc_var("float32")
            while value != 1:
                value = T.if_then_else(value % 2 == 0, value // 2, 3 * value + 1)
                steps += 1
            for i in T.serial(t % 3, Start[t]):
                if X[i] == 4:
                    break
                total += X[i]
            Y[t, 0], Y[t, 1] = steps, total

    check(main, whole_numbers(64, dtype=torch.int32, low=1, high=27), whole_numbers(40), out_idx=[2])


def test_a_long_loop_issues_the_loads_of_several_steps_together():
    @T.prim_func
    def main(X: T.Tensor((500, 32), "float32"), Y: T.Tensor((32,), "float32"), count: T.int32):
        with T.Kernel(1, threads=32):
            total, t = T.alloc_var("float32"), T.get_thread_binding()
            for i in T.serial(count):
                total += X[i, t]
            Y[t] = total

    for count in (-3, 0, 5, 39):
        kernel = check(main, whole_numbers(500, 32), count, out_idx=[1])
    assert 8 <= calls(kernel, r"ld_global\w*") <= 32


def test_a_guarded_division_by_zero_is_harmless():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Y[t] = -1
            if X[t] != 0:
                Y[t] = 100 // X[t]

    check(main, whole_numbers(64, dtype=torch.int32), out_idx=[1])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32", "float64"])
def test_shuffles_and_warp_reductions_need_no_shared_memory(dtype):
    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Y: T.Tensor((4, 64), dtype)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Y[0, t] = T.shfl_xor(X[t], 5)
            Y[1, t] = T.shfl_down(X[t], 3)
            Y[2, t] = T.warp_reduce_sum(X[t])
            Y[3, t] = T.warp_reduce_max(X[t])

    kernel = check(main, whole_numbers(64, dtype=getattr(torch, dtype)), out_idx=[1])
    assert calls(kernel, "shuffle_bfly") and kernel.lowered().kernels[0].shared_bytes == 0
    assert calls(kernel, r"redux\w*") == 2 * (dtype == "int32")


def test_a_vote_counts_the_lanes_that_take_a_branch():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int64")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Y[t] = -1
            if X[t] > -2:
                Y[t] = T.ballot(X[t] > 1)

    check(main, whole_numbers(64, dtype=torch.int32), out_idx=[1])


@pytest.mark.parametrize("ahead", ["first", "last"])
def test_roles_meet_at_the_hardwares_named_barriers(ahead):
    @T.prim_func
    def main(X: T.Tensor((6, 32), "float32"), Y: T.Tensor((6, 32), "float32")):
        with T.Kernel(1, threads=64):
            box, t = T.alloc_shared((32,), "float32"), T.get_thread_binding()
            if t < 32:
                for step in T.serial(6):
                    box[t] = X[step, t] * 2
                    T.named_barrier_arrive(1, 64)
                    T.sync_threads(2, 64)
            else:
                for step in T.serial(6):
                    T.sync_threads(1, 64)
                    Y[step, t - 32] = box[63 - t]
                    T.named_barrier_arrive(2, 64)

    kernel = check(main, whole_numbers(6, 32), out_idx=[1], ahead=ahead)
    assert calls(kernel, "barrier_arrive") == calls(kernel, "barrier_sync") > 0


def test_the_code_grows_no_faster_than_what_is_unrolled():
    def lines(length):
        @T.prim_func
        def main(X: T.Tensor((32, length), "float32"), Y: T.Tensor((32, length), "float32")):
            with T.Kernel(1, threads=32):
                held, t = T.alloc_local((length,), "float32"), T.get_thread_binding()
                for i in T.unroll(length):
                    held[i] = X[t, i]
                for i in T.unroll(length):
                    Y[t, i] = held[i] * held[(i * 7 + 3) % length]

        return check(main, whole_numbers(32, length), out_idx=[1]).get_kernel_source().count("\n")

    assert lines(160) < 10 * lines(16)


def test_blocks_meet_at_a_barrier_across_the_grid():
    @T.prim_func
    def main(X: T.Tensor((2, 5, 64), "float32")):
        with T.Kernel(5, threads=64) as block:
            t = T.get_thread_binding()
            for step in T.serial(3):
                X[(step + 1) % 2, block, t] = X[step % 2, (block + 1) % 5, 63 - t] + block
                T.sync_grid()

    assert check(main, whole_numbers(2, 5, 64), ahead="last").lowered().kernels[0].cooperative


@pytest.mark.parametrize(("blocks", "shows_threads", "warps"), [(2, False, 8), (2, True, 2), (200, False, 2)])
def test_a_small_grid_gets_more_threads_unless_a_value_would_show_it(blocks, shows_threads, warps):
    @T.prim_func
    def main(X: T.Tensor((8192,), "float32"), Y: T.Tensor((2, 8192), "float32"), Z: T.Tensor((1024,), "int32")):
        with T.Kernel(blocks, threads=64) as block:
            if block < 2:
                for i in T.Parallel(8192):
                    Y[block, i] = X[i] + block
            if shows_threads:
                Z[T.get_thread_binding()] = 1

    kernel = check(main, whole_numbers(8192), torch.zeros(2, 8192), torch.zeros(1024, dtype=torch.int32))
    assert kernel.lowered().kernels[0].num_warps == warps


def test_a_sorting_network_moves_its_values():
    @T.prim_func
    def main(X: T.Tensor((32, 14), "float32"), Y: T.Tensor((32, 14), "float32")):
        with T.Kernel(1, threads=32):
            held, t = T.alloc_local((14,), "float32"), T.get_thread_binding()
            T.copy(X[t, :], held)
            for turn in T.unroll(14):
                for i in T.unroll(turn % 2, 13, 2):
                    low, high = held[i], held[i + 1]
                    if low > high:
                        held[i], held[i + 1] = high, low
            T.copy(held, Y[t, :])

    kernel = check(main, x := torch.randn(32, 14), out_idx=[1])
    assert torch.equal(kernel.result.cpu(), x.sort().values) and calls(kernel, "move_if")


def test_arms_that_differ_only_in_constant_offsets_stay_apart():
    @T.prim_func
    def main(
        X: T.Tensor((9, 32), "float32"),
        Y: T.Tensor((2, 32), "float32"),
        Z: T.Tensor((1, 32), "float32"),
        count: T.int32,
    ):
        with T.Kernel(1, threads=96):
            t, total = T.get_thread_binding(), T.alloc_var("float32")
            if t < 32:
                Y[1, t] = 1
            elif t < 64:
                for i in T.serial(count):
                    total += X[i, t - 32]
                Y[0, t - 32] = total
            else:
                for i in T.serial(count):
                    total += X[i, t - 64]
                Z[0, t - 64] = total

    check(main, whole_numbers(9, 32), 7, out_idx=[1, 2])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_four_products_of_bytes_become_one_instruction(dtype):
    @T.prim_func
    def main(X: T.Tensor((32, 10), "int8"), W: T.Tensor((32, 16), dtype), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            x, t, total = T.alloc_local(16, "int8"), T.get_thread_binding(), T.alloc_var("int32", init=0)
            for i in T.unroll(16):
                x[i] = T.reshape(X, (20, 16))[t % 20, i]
            for i in T.unroll(14):
                total += T.cast(x[i], "int32") * T.cast(W[t, i], "int32")
            Y[t] = total

    x, w = (torch.randint(256, (32, n), dtype=torch.uint8) for n in (10, 16))
    assert calls(check(main, x.view(torch.int8), w.view(getattr(torch, dtype)), out_idx=[2]), r"dp4a\w+") == 3

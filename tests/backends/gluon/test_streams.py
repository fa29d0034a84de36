"""Kernels that memory bounds: the widths of their accesses, their barriers, and the loads that they have under way."""

import re

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.backends.gluon import barriers, calls, check
from tests.rewrites import whole_numbers

n = T.dynamic("n")


def planned(program):
    return tl2triton.compile(program).lowered("sm_90").kernels[0].backend


def elementwise(body, size=2048, block=1024):
    @T.prim_func
    def main(X: T.Tensor((size,), "float32"), Keep: T.Tensor((size,), "int32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(T.ceildiv(size, block), threads=128) as b:
            for i in T.Parallel(block):
                body(X, Keep, Y, b * block + i)

    return main


def vectors(size=2048):
    return whole_numbers(size), whole_numbers(size, dtype=torch.int32), whole_numbers(size)


@T.macro
def plain(X, Keep, Y, i):
    Y[i] = X[i] + 1


@T.macro
def from_a_limit(X, Keep, Y, i):
    if i >= Keep[0] + 701:
        Y[i] = X[i]


@T.macro
def where_loaded(X, Keep, Y, i):
    if Keep[i] > 0:
        Y[i] = 7


@T.macro
def in_pairs(X, Keep, Y, i):
    Y[2 * i] = X[2 * i + 1]
    Y[2 * i + 1] = X[2 * i]


@T.macro
def read_back(X, Keep, Y, i):
    Y[i] = Y[i] * 2 + 1
    X[i] -= Y[i]


@T.macro
def window(X, Keep, Y, i):
    for k in T.serial(3):
        Y[i] += X[i + 4 * k]


@pytest.mark.parametrize(
    ("program", "chosen"),
    [
        (elementwise(plain), "triton"),
        (elementwise(plain, n), "triton"),
        (elementwise(plain, 2044), "triton"),
        (elementwise(plain, 2045), "gluon"),
        (elementwise(plain, 1 << 24, 128), "gluon"),
        *((elementwise(body), "gluon") for body in (from_a_limit, where_loaded, in_pairs, window)),
    ],
)
def test_what_triton_would_access_narrowly_goes_to_gluon(program, chosen, monkeypatch):
    monkeypatch.delenv("TL2TRITON_BACKEND", raising=False)
    assert planned(program) == chosen


@pytest.mark.parametrize(("body", "size"), [(from_a_limit, 2048), (plain, 2045)])
def test_only_the_threads_at_an_edge_store_singly(body, size):
    kernel = check(elementwise(body, size), *vectors(size))
    assert calls(kernel, "st_global_v4_b32") == 2 and calls(kernel, "st_global_b32_if")


def test_under_a_loaded_mask_neighbouring_lanes_store_neighbours():
    kernel = check(elementwise(where_loaded), *vectors())
    assert calls(kernel, r"\w+_v[24]_\w+") == 0


def test_a_value_that_is_read_back_stays_in_its_register():
    kernel = check(elementwise(read_back), *vectors())
    assert calls(kernel, r"(ld|st)_global_v4_b32") == calls(kernel, r"(ld|st)_global\w+") == 8


def test_a_store_that_moves_its_own_index_is_not_read_back():
    @T.prim_func
    def main(X: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            X[X[0]] = 2
            X[1] = X[X[0]]

    x = torch.tensor([0, 5, 6, 7], dtype=torch.int32)
    check(main, x)
    assert x.tolist() == [2, 6, 6, 7]


@pytest.mark.parametrize("size", [16 * 5, 16 * 41])
def test_short_blocks_are_merged(size):
    kernel = check(elementwise(plain, n, 128), *vectors(size))
    assert "4 blocks merged" in kernel.explain(target="sm_90")


def column_sums(shows_steps):
    @T.prim_func
    def main(X: T.Tensor((6, 32, 128), "float32"), Y: T.Tensor((7, 128), "float32")):
        with T.Kernel(1, threads=128):
            staged, tile = T.alloc_shared((32, 128), "float32"), T.alloc_fragment((32, 128), "float32")
            part, total = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            T.fill(total, 3)
            for step in T.serial(6):
                T.copy(X[step, :, :], staged)
                T.copy(staged, tile)
                T.reduce_sum(tile, part, dim=0)
                for j in T.Parallel(128):
                    total[j] += part[j]
                if shows_steps:
                    T.copy(total, Y[step, :])
            T.copy(total, Y[6, :])

    return main


@pytest.mark.parametrize("shows_steps", [False, True])
def test_a_sum_over_steps_is_totalled_after_its_loop(shows_steps):
    kernel = check(column_sums(shows_steps), whole_numbers(6, 32, 128), torch.zeros(7, 128), ahead="last")
    depths = {
        len(indent) for indent in re.findall(r"^( +)\w*parts_bits\w* = ld_shared", kernel.get_kernel_source(), re.M)
    }
    assert depths == {8 if shows_steps else 4}
    assert "cp.async fetches staged ahead" in kernel.explain()


def test_a_plain_loop_does_not_fetch_ahead_what_the_kernel_writes():
    @T.prim_func
    def main(X: T.Tensor((8, 512), "float32")):
        with T.Kernel(1, threads=64):
            row, top = T.alloc_fragment((512,), "float32"), T.alloc_fragment((1,), "float32")
            for step in T.serial(6):
                T.copy(X[step, :], row)
                T.reduce_max(row, top)
            for j in T.Parallel(512):
                X[7, j] = top[0]

    assert calls(check(main, whole_numbers(8, 512)), r"cp_async\w*") == 0


@pytest.mark.parametrize(("turns", "count"), [(False, 0), (True, 1)])
def test_a_buffer_that_only_stages_a_tile_needs_no_barrier(turns, count):
    @T.prim_func
    def main(X: T.Tensor((4, 512), "float16"), Y: T.Tensor((4, 512), "float32")):
        with T.Kernel(1, threads=128):
            staged = T.alloc_shared((4, 512), "float16")
            T.copy(X, staged)
            for i, j in T.Parallel(4, 512):
                Y[i, j] = staged[3 - i if turns else i, j]

    assert barriers(check(main, whole_numbers(4, 512).half(), out_idx=[1], ahead="last")) == count


@pytest.mark.parametrize(("shape", "dim", "threads"), [((1, 4096), 1, 1024), ((2, 2048), 1, 512), ((64, 128), 0, 256)])
def test_a_thread_reads_few_of_the_parts_of_many_warps(shape, dim, threads):
    @T.prim_func
    def main(X: T.Tensor(shape, "float16"), Y: T.Tensor(shape, "float16")):
        with T.Kernel(1, threads=threads):
            tile, top = T.alloc_fragment(shape, "float32"), T.alloc_fragment((shape[1 - dim],), "float32")
            T.copy(X, tile)
            T.reduce_sum(tile, top, dim=dim)
            for i, j in T.Parallel(*shape):
                Y[i, j] = tile[i, j] - top[i if dim else j]

    kernel = check(main, whole_numbers(*shape).half(), out_idx=[1], ahead="last")
    widths = re.findall(r"= ld_shared(?:_v(\d))?", kernel.get_kernel_source())
    assert 0 < sum(int(width or 1) for width in widths) <= 16


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_row_is_scanned_in_place_and_in_runs(reverse):
    @T.prim_func
    def main(X: T.Tensor((2, 256), "float32"), Y: T.Tensor((2, 256), "float32")):
        with T.Kernel(1, threads=128):
            rows = T.alloc_shared((2, 256), "float32")
            T.copy(X, rows)
            T.cumsum(rows, dim=1, reverse=reverse)
            T.copy(rows, Y)

    kernel = check(main, whole_numbers(2, 256), out_idx=[1], ahead="last")
    assert "2048 bytes of shared memory" in kernel.explain() and calls(kernel, r"shuffle\w+") <= 14


def test_a_short_loop_with_idle_lanes_keeps_its_shuffles_together():
    """The executor reports lanes that come to different copies of a shuffle."""

    @T.prim_func
    def main(X: T.Tensor((4, 4), "float32"), Y: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=64):
            tile, sums = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(X, tile)
            for _ in T.serial(40):
                T.reduce_max(tile, sums, dim=1)
                for i, j in T.Parallel(4, 4):
                    tile[i, j] /= sums[i]
            T.copy(tile, Y)

    kernel = check(main, whole_numbers(4, 4, low=1), out_idx=[1])
    (binary,) = kernel.build("sm_90")
    assert binary.assembly.count("shfl.sync") == 2


def test_a_butterfly_keeps_its_array_in_registers():
    @T.prim_func
    def main(X: T.Tensor((32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            own, thread = T.alloc_local((32,), "float32"), T.get_thread_binding()
            for j in T.serial(32):
                own[j] = X[thread, j]
            for stage in T.serial(5):
                half = 1 << stage
                for pair in T.serial(16 // half):
                    for j in T.serial(half):
                        own[pair * 2 * half + j] += own[pair * 2 * half + half + j]
            for j in T.serial(32):
                Y[thread, j] = own[j]

    assert calls(check(main, whole_numbers(32, 32), out_idx=[1]), r"\w+_shared\w+") == 0


def test_a_loops_updates_are_made_before_its_last_branch():
    @T.prim_func
    def main(X: T.Tensor((n, 32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            total = T.alloc_fragment((32, 32), "float32")
            T.clear(total)
            for step in T.unroll(n):
                for i, j in T.Parallel(32, 32):
                    total[i, j] += X[step, i, j]
                if step % 2 == 0:
                    for _ in T.serial(step):
                        T.atomic_add(Y[0, 0], 1.0)
            for i, j in T.Parallel(32, 32):
                T.atomic_add(Y[i, j], total[i, j])

    assert calls(check(main, whole_numbers(3, 32, 32), torch.zeros(32, 32)), "computed_32") == 1


def test_tests_are_counted_before_a_branch_and_a_vote_is_a_ballot():
    @T.prim_func
    def main(X: T.Tensor((n, 32, 4), "float32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            count, lane = T.alloc_var("int32", init=0), T.get_thread_binding()
            for step in T.serial(n):
                for j in T.unroll(4):
                    count += X[step, lane, j] > 0
                if T.any_sync(X[step, lane, 0] > 1):
                    for _ in T.serial(step):
                        T.atomic_add(Y[lane], 100)
            T.atomic_add(Y[lane], count)

    kernel = check(main, whole_numbers(3, 32, 4), torch.zeros(32, dtype=torch.int32))
    assert calls(kernel, "computed_1_int32") == 1 and calls(kernel, "ballot") and not calls(kernel, r"redux\w+")


def test_a_fast_sigmoid_takes_no_steps_for_the_ends_of_the_range():
    def sigmoid(x):
        return T.call_extern("float32", "__fdividef", 1.0, 1 + T.call_extern("float32", "__expf", -x))

    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Y[i] = sigmoid(X[i])

    kernel = check(main, torch.linspace(-128, 127, 256), out_idx=[1])
    assert calls(kernel, "divide_approx") == calls(kernel, "exp2") == 2


def test_the_loads_of_a_histogram_are_joined_across_its_atomics():
    @T.prim_func
    def main(Bins: T.Tensor((512,), "int32"), Counts: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            counts = T.alloc_shared((8,), "int32")
            T.clear(counts)
            for i in T.Parallel(512):
                T.atomic_add(counts[Bins[i]], 1)
            T.copy(counts, Counts)

    kernel = check(main, whole_numbers(512, dtype=torch.int32, low=0, high=8), out_idx=[1])
    assert calls(kernel, r"ld_global\w+") == 1


def test_a_loop_that_updates_a_tensor_in_place_gets_no_barriers_for_its_other_loads():
    @T.prim_func
    def main(X: T.Tensor((12, 512), "float32"), Y: T.Tensor((12, 512), "float32")):
        with T.Kernel(1, threads=64):
            for step in T.serial(12):
                for j in T.Parallel(512):
                    Y[step, j] += X[step, j]

    assert barriers(check(main, whole_numbers(12, 512), whole_numbers(12, 512))) == 0

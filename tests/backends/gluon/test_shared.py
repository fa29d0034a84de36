"""Shared memory: any index, atomics, views, places that are used again, annotated layouts, and barriers."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.gluon import barriers, calls, check
from tests.rewrites import whole_numbers
from tl2triton.language.layout import Layout


def shared_bytes(kernel):
    return kernel.lowered().kernels[0].shared_bytes


def test_a_histogram_counts_by_atomics_on_shared_memory():
    @T.prim_func
    def main(Keys: T.Tensor((2, 700), "int32"), Counts: T.Tensor((2, 50), "int32")):
        with T.Kernel(2, threads=128) as row:
            counts = T.alloc_shared((50,), "int32")
            T.clear(counts)
            for i in T.Parallel(700):
                T.atomic_add(counts[Keys[row, i]], 1)
            T.copy(counts, Counts[row, :])

    kernel = check(main, whole_numbers(2, 700, dtype=torch.int32, low=0, high=50), out_idx=[1], ahead="last")
    assert calls(kernel, r"red_\w*shared\w*") and "scratch" not in kernel.explain()
    assert barriers(kernel) == 2


def test_a_scatter_and_a_view_share_one_place():
    @T.prim_func
    def main(X: T.Tensor((256,), "float16"), To: T.Tensor((256,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=64):
            halves = T.alloc_shared((256,), "float16")
            for i in T.Parallel(256):
                halves[To[i]] = X[i]
            T.copy(T.view(halves, (128,), "int32"), Y)

    kernel = check(main, whole_numbers(256, dtype=torch.float16), torch.randperm(256).int(), out_idx=[2], ahead="first")
    assert shared_bytes(kernel) == 512


def turned_twice(steps, carries=False):
    @T.prim_func
    def main(X: T.Tensor((4, 32, 32), "float32"), Y: T.Tensor((4, 2, 32, 32), "float32")):
        with T.Kernel(1, threads=128):
            first, second = T.alloc_shared((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
            if carries:
                T.clear(first)
            for step in T.serial(steps):
                for i, j in T.Parallel(32, 32):
                    first[i, j] = X[step, i, j] + (first[i, j] if carries else 0)
                for i, j in T.Parallel(32, 32):
                    Y[step, 0, i, j] = first[j, i]
                T.copy(X[step, :, :], second)
                for i, j in T.Parallel(32, 32):
                    Y[step, 1, i, j] = second[31 - j, i]

    return main


@pytest.mark.parametrize(("steps", "carries", "size"), [(1, False, 4096), (3, True, 8192)])
def test_buffers_that_are_never_live_together_share_a_place(steps, carries, size):
    kernel = check(turned_twice(steps, carries), whole_numbers(4, 32, 32), torch.zeros(4, 2, 32, 32), ahead="last")
    assert shared_bytes(kernel) == size


def test_a_transposed_read_gets_a_swizzle():
    kernel = check(turned_twice(1), whole_numbers(4, 32, 32), torch.zeros(4, 2, 32, 32))
    assert "swizzled in panels of 128 bytes" in kernel.explain()


def test_an_annotated_layout_takes_effect():
    @T.prim_func
    def main(X: T.Tensor((32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 32), "float32")
            T.annotate_layout({tile: Layout((32, 32), lambda i, j: i * 33 + j)})
            T.copy(X, tile)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = tile[j, i]

    kernel = check(main, whole_numbers(32, 32), out_idx=[1])
    assert "as annotated" in kernel.explain() and shared_bytes(kernel) >= (31 * 33 + 32) * 4


@pytest.mark.parametrize(("flip", "in_block", "in_warp"), [(0, 0, 0), (1, 0, 1), (32, 1, 0)])
def test_a_barrier_joins_only_the_threads_that_share_an_element(flip, in_block, in_warp):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            box, t = T.alloc_shared((64,), "float32"), T.get_thread_binding()
            box[t] = X[t]
            Y[t] = box[t ^ flip]

    kernel = check(main, whole_numbers(64), out_idx=[1], ahead="first")
    assert (barriers(kernel), calls(kernel, "sync_warp")) == (in_block, in_warp)


def test_a_program_that_places_its_own_barriers_gets_no_others():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), To: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            box, t = T.alloc_shared((64,), "float32"), T.get_thread_binding()
            box[To[t]] = X[t]
            box[To[t]] += 1
            T.sync_threads()
            Y[t] = box[t]

    arguments = whole_numbers(64), torch.randperm(64).int()
    assert barriers(check(main, *arguments, out_idx=[2])) == 2
    own = {"tl.disable_thread_storage_sync": True}
    assert barriers(check(main, *arguments, out_idx=[2], pass_configs=own)) == 1


@pytest.mark.parametrize("own_barriers", [False, True])
def test_an_update_that_all_threads_make_alike_counts_once(own_barriers):
    @T.prim_func
    def main(X: T.Tensor((5,), "float32"), Total: T.Tensor((1,), "float32"), Y: T.Tensor((96,), "float32")):
        with T.Kernel(1, threads=96):
            total = T.alloc_shared((1,), "float32")
            total[0] = 1
            T.sync_threads()
            for i in T.serial(5):
                total[0] += X[i]
                Total[0] += X[i]
            T.sync_threads()
            Y[T.get_thread_binding()] = total[0]

    configs = {"tl.disable_thread_storage_sync": own_barriers}
    check(main, whole_numbers(5, low=1), torch.zeros(1), out_idx=[2], pass_configs=configs, ahead="last")


def test_stores_that_a_thread_swizzles_by_hand_need_no_barrier_between_them():
    @T.prim_func
    def main(X: T.Tensor((64, 16), "float32"), Y: T.Tensor((256, 4), "float32")):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared((256, 4), "float32"), T.get_thread_binding()
            for j in T.unroll(4):
                for k in T.vectorized(4):
                    tile[t * 4 + (j + t // 8) % 4, k] = X[t, j * 4 + k]
            for i, j in T.Parallel(256, 4):
                Y[i, j] = tile[255 - i, j]

    kernel = check(main, whole_numbers(64, 16), out_idx=[1], ahead="last")
    assert barriers(kernel) == 1 and calls(kernel, r"st_shared\w*") == 4


def test_rows_that_data_chooses_are_written_by_the_same_threads_each_time():
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Rows: T.Tensor((6,), "int32"), Y: T.Tensor((3, 256), "float32")):
        with T.Kernel(1, threads=64):
            for k in T.serial(6):
                for i in T.Parallel(256):
                    Y[Rows[k], i] = Y[Rows[k], i] * 2 + X[i]

    rows = whole_numbers(6, dtype=torch.int32, low=0, high=3)
    assert barriers(check(main, whole_numbers(256), rows, torch.zeros(3, 256), ahead="last")) == 0


def test_a_loops_buffers_share_a_place_where_they_would_not_fit_otherwise():
    @T.prim_func
    def main(X: T.Tensor((2, 128, 256), "float32"), Y: T.Tensor((2, 128, 256), "float32")):
        with T.Kernel(1, threads=512):
            first, second = T.alloc_shared((128, 256), "float32"), T.alloc_shared((128, 256), "float32")
            held = T.alloc_fragment((128, 256), "float32")
            for step in T.serial(2):
                T.copy(X[step, :, :], first)
                for i, j in T.Parallel(128, 256):
                    held[i, j] = first[127 - i, j]
                T.copy(held, second)
                for i, j in T.Parallel(128, 256):
                    Y[step, i, j] = second[(i + 9) % 128, j]

    assert (
        shared_bytes(check(main, whole_numbers(2, 128, 256), out_idx=[1], ahead="last", schedule="literal"))
        == 128 << 10
    )

"""Copies, products, reductions, views and annotations."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.tracing import counting, execute, fails, ints, program, run, zeros
from tl2triton import UnsupportedError


def test_a_point_takes_the_tiles_extents_on_its_trailing_axes():
    @run(data := counting(2, 3, 5), out := zeros(2, 4))
    def _(X, Y):
        tile = T.alloc_shared((2, 4), "int32")
        T.copy(X[1, 2, 2], tile)
        T.copy(tile, Y)

    assert out.tolist() == [[*data[1, 2, 2:].tolist(), 0], [0] * 4]


@pytest.mark.filterwarnings("ignore:T.copy writes 4 elements")
def test_the_more_private_side_gives_a_copys_extents():
    @run(counting(4, 3), out := zeros(6))
    def _(X, Y):
        column = T.alloc_fragment((4,), "int32")
        T.copy(X[0:4, 1], column)
        T.copy(column, Y[1:3])

    assert out.tolist() == [0, 1, 4, 7, 10, 0]


def test_a_copy_is_clipped_to_an_on_chip_buffer():
    @run(counting(4), out := zeros(2, 4))
    def _(X, Y):
        tile = T.alloc_shared((4,), "int32")
        T.fill(tile, 9)
        T.copy(X, tile[2])
        T.copy(tile, Y[0, 0])
        T.copy(tile[3], Y[1, :])

    assert out.tolist() == [[9, 9, 0, 1], [1, 0, 0, 0]]


def test_a_copy_with_a_local_runs_in_each_thread():
    @run(data := counting(4, 2), out := zeros(8, dtype=torch.float32), threads=4)
    def _(X, Y):
        own, t = T.alloc_local((2,), "int32"), T.get_thread_binding()
        T.copy(X[3 - t, 0], own)
        T.copy(own, Y[2 * t])

    assert out.tolist() == data.flip(0).flatten().tolist()


def test_transpose_and_im2col():
    @run(image := counting(1, 3, 3, 2), out := zeros(8, 4))
    def _(X, Y):
        patches, turned = T.alloc_shared((4, 8), "int32"), T.alloc_shared((8, 4), "int32")
        T.im2col(X, patches, 0, 0, 2, 2, 1, 1)
        T.transpose(patches, turned)
        T.copy(turned, Y)

    columns = torch.nn.functional.unfold(image.permute(0, 3, 1, 2).float(), 2, padding=1, stride=2)
    assert out.tolist() == columns.reshape(2, 4, 4).transpose(0, 1).reshape(8, 4).tolist()


@pytest.mark.parametrize("turn_a, turn_b", [(False, True), (True, False)])
def test_gemm_on_transposed_slices(turn_a, turn_b):
    a, b = (torch.randint(-3, 4, (2, 16, 16)).half() for _ in range(2))

    @run(a, b, out := zeros(16, 16, dtype=torch.float32), threads=32)
    def _(A, B, C):
        left, right = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        total = T.alloc_fragment((16, 16), "float32")
        T.copy(A, left)
        T.copy(B, right)
        for k in range(2):
            T.gemm_v2(left[k, :, :], right[k, :, :], total, turn_a, turn_b, T.GemmWarpPolicy.FullRow, k == 0, 1, 0)
        T.copy(total, C)

    assert torch.equal(out, ((a.mT if turn_a else a).float() @ (b.mT if turn_b else b).float()).sum(0))


def test_a_product_in_tensor_memory_arrives_at_its_barrier():
    @run(a := torch.randint(-3, 4, (16, 16)).half(), out := zeros(16, 16, dtype=torch.float32), threads=32)
    def _(A, C):
        tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_tmem((16, 16), "float32")
        done = T.alloc_barrier(1)
        T.copy(A, tile)
        T.tcgen05_gemm(tile, tile, total, clear_accum=True, mbar=done)
        T.mbarrier_wait_parity(done, 0)
        T.copy(total, C)

    assert torch.equal(out, a.float() @ a.float())


def test_sparse_gemm():
    kept, b = torch.randint(-3, 4, (16, 16)).half(), torch.randint(-3, 4, (32, 16)).half()
    places = torch.rand(16, 8, 4).argsort()[..., :2].sort().values
    dense = torch.zeros(16, 8, 4).scatter(2, places, kept.reshape(16, 8, 2).float()).reshape(16, 32)
    words = (places.reshape(16, 2, 8) << 2 * torch.arange(8)).sum(-1).to(torch.int16)

    @run(kept, words, b, out := zeros(16, 16, dtype=torch.float32), threads=32)
    def _(A, E, B, C):
        tiles = [T.alloc_shared(tensor.shape, tensor.dtype) for tensor in (A, E, B)]
        total = T.alloc_fragment((16, 16), "float32")
        for tensor, tile in zip((A, E, B), tiles, strict=True):
            T.copy(tensor, tile)
        T.gemm_sp(*tiles, total, clear_accum=True)
        T.copy(total, C)

    assert torch.equal(out, dense @ b.float())


REDUCTIONS = {
    "sum": lambda x: x.sum(),
    "max": lambda x: x.max(),
    "min": lambda x: x.min(),
    "absmax": lambda x: x.abs().max(),
    "abssum": lambda x: x.abs().sum(),
    "bitand": lambda x: x[0] & x[1] & x[2],
    "bitor": lambda x: x[0] | x[1] | x[2],
    "bitxor": lambda x: x[0] ^ x[1] ^ x[2],
}


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
def test_reductions_accumulate_in_the_outputs_type(allocate):
    data = torch.tensor([[100, -128], [101, -7], [102, -3]], dtype=torch.int8)

    @run(data, out := zeros(len(REDUCTIONS), 2))
    def _(X, Y):
        tile, total = allocate((3, 2), "int8"), allocate((1, 2), "int32")
        T.copy(X, tile)
        for row, kind in enumerate(REDUCTIONS):
            getattr(T, f"reduce_{kind}")(tile, total, dim=0)
            T.copy(total, Y[row, 0])

    assert out.tolist() == [[function(column) for column in data.T.int()] for function in REDUCTIONS.values()]


def test_scans_default_to_the_first_axis():
    @run(data := counting(3, 2) % 4, out := zeros(2, 3, 2))
    def _(X, Y):
        tile, peaks = T.alloc_fragment((3, 2), "int32"), T.alloc_shared((3, 2), "int32")
        T.copy(X, tile)
        T.cummax(tile, peaks, dim=-1, reverse=True)
        T.cumsum(tile)
        T.copy(tile, Y[0, :, :])
        T.copy(peaks, Y[1, :, :])

    assert out.tolist() == [data.cumsum(0).tolist(), data.flip(1).cummax(1).values.flip(1).tolist()]


def test_both_styles_of_reducer():
    @run(counting(2, 5), out := zeros(2, 2), threads=32)
    def _(X, Y):
        new, old = T.alloc_reducer((2,), "int32"), T.alloc_reducer((2,), "int32", "max", replication="all")
        total = T.alloc_fragment((2,), "int32")
        T.reducer_init(new, 100)
        T.fill(old, 6)
        for i, j in T.Parallel(2, 5):
            T.reducer_update(new[i], X[i, j])
            old[i] = T.max(X[i, j], old[i])
        T.finalize_reducer(new, total)
        T.finalize_reducer(old)
        T.copy(total, Y[0, :])
        T.copy(old, Y[1, :])

    assert out.tolist() == [[110, 135], [6, 9]]


def test_a_reducer_takes_only_updates_until_it_is_finalized():
    def started():
        T.reducer_init(total := T.alloc_reducer((1,), "int32"))
        return total

    @fails("before T.finalize_reducer", zeros(4))
    def _(X):
        X[0] = started()[0]  # here

    @fails("before T.finalize_reducer", zeros(4))
    def _(X):
        T.clear(started())  # here

    @fails("before T.finalize_reducer", zeros(4))
    def _(X):
        total = started()
        for i in T.Parallel(4):
            total[0] += X[i]  # here

    @fails("before T.finalize_reducer", zeros(4))
    def _(X):
        total = started()
        for _i in T.Parallel(4):
            T.reducer_update(total[0], total[0])  # here

    @fails("before T.reducer_init", zeros(4))
    def _(X):
        total = T.alloc_reducer((1,), "int32")
        for i in T.Parallel(4):
            T.reducer_update(total[0], X[i])  # here

    @fails("never finalized", zeros(4))
    def _(X):
        T.reducer_init(T.alloc_reducer((1,), "int32"))  # here


@pytest.mark.parametrize("width", [5, 80])
def test_each_warp_copies_and_fills_the_row_that_it_names(width):
    @run(data := counting(4, width), ints(3, 1), out := zeros(2, width), marks := zeros(2, width), threads=64)
    def _(X, Rows, Y, Marks):
        tile, warp = T.alloc_shared((2, width), "int32"), T.get_warp_idx()
        T.copy(X[Rows[warp], :], tile[warp, :])
        T.fill(Marks[warp, 1:], warp + 7)
        T.sync_threads()
        T.copy(tile, Y)

    assert torch.equal(out, data[[3, 1]])
    assert marks.tolist() == [[0] + [mark] * (width - 1) for mark in (7, 8)]


def test_a_warp_copies_the_row_that_it_has_looked_up():
    @run(data := counting(3, 40), ints(2, 0), out := zeros(3, 40), threads=64)
    def _(X, Rows, Y):
        row = Rows[T.get_warp_idx()]
        T.copy(X[row, :], Y[row, :])

    assert torch.equal(out, data * ints(1, 0, 1)[:, None])


def test_a_tma_copy_is_that_of_each_leader():
    @run(data := counting(64, 6), out := zeros(2, 6), threads=64)
    def _(X, Y):
        tile, ready, warp = T.alloc_shared((2, 6), "int32"), T.alloc_barrier(64), T.get_warp_idx()
        T.tma_copy(X[T.get_thread_binding(), :], tile[warp, :], barrier=ready, leader_scope_threads=32)
        T.mbarrier_arrive(ready)
        T.mbarrier_wait_parity(ready, 0)
        T.copy(tile, Y)

    assert torch.equal(out, data[[0, 32]])


def test_a_copy_stays_a_tile_operation_where_its_threads_agree():
    def body(X, Y):
        group = T.get_warp_group_idx()
        if group == 1:
            T.copy(X[group, :], Y)

    assert "parallel i < 8" in str(program(body, zeros(2, 8), zeros(8), threads=256))


def test_a_layout_that_reorders_the_axes_has_an_inverse():
    inverse = T.Layout((2, 3, 4), lambda i, j, k: (k, i, j)).inverse()
    assert (inverse.get_input_shape(), inverse(3, 1, 2)) == ([4, 2, 3], [1, 2, 3])
    with pytest.raises(UnsupportedError, match="without gaps"):
        T.Layout((2, 3), lambda i, j: i * 4 + j).inverse()


def test_any_of_and_all_of():
    @run(counting(40), out := zeros(4))
    def _(X, Y):
        Y[0], Y[1], Y[2], Y[3] = T.any_of(X[0:1]), T.all_of(X[1:4]), T.all_of(X), T.any_of(X)

    assert out.tolist() == [0, 1, 0, 1]


def test_atomics_on_elements_runs_and_tiles():
    @run(counting(4), out := zeros(4, 4), threads=2, blocks=3)
    def _(X, Y):
        tile = T.alloc_fragment((4,), "int32")
        T.copy(X, tile)
        T.atomic_add(Y[0, 0], tile)
        T.atomic_max(Y[1, :], 7)
        T.atomic_addx2(Y[2, 2], X[1])
        T.atomic_or(Y[3, 0], 1 << T.get_block_binding())
        T.atomic_store(Y[3, 1], T.atomic_load(X[3]))

    assert out.tolist() == [[0, 3, 6, 9], [7] * 4, [0, 0, 6, 12], [7, 3, 0, 0]]


def test_a_local_is_added_once_unless_each_thread_has_its_own_place():
    @run(ints(1, 2), out := zeros(5, 2), threads=4)
    def _(X, Y):
        own = T.alloc_local((2,), "int32")
        T.copy(X, own)
        T.atomic_add(Y[4, :], own)
        T.atomic_add(Y[T.get_thread_binding(), 0], own)

    assert out.tolist() == [[1, 2]] * 5


def test_persistent_visits_tiles_in_bands():
    @run(out := zeros(2, 3))
    def _(Y):
        turn = T.alloc_var("int32")
        for row, column in T.Persistent([2, 3], 1, 0, group_size=2):
            Y[row, column] = turn
            turn += 1

    assert out.tolist() == [[0, 1, 4], [2, 3, 5]]


def test_the_tile_scheduler_deals_each_tile_once():
    @run(out := zeros(2, 3), blocks=2)
    def _(Y):
        tiles = T.PersistentTileScheduler(2, 3, swizzle_size=2)
        tiles.init(T.get_block_binding())
        while tiles.valid():
            Y[tiles.m_idx, tiles.n_idx] += tiles.linear_idx + 1
            tiles.next_tile()

    assert out.tolist() == [[1, 2, 5], [3, 4, 6]]


def test_views_alias():
    @run(data := counting(4, dtype=torch.float32), out := zeros(2, 2))
    def _(X, Y):
        tile = T.alloc_shared((4,), "float32")
        T.copy(X, tile)
        T.reshape(tile, (2, 2))[1, 0] = -1
        T.copy(T.view(tile, (2, 2), "int32"), Y)
        T.reshape(X, (2, 2))[0, 1] = 8

    assert out.view(torch.float32).tolist() == [[0, 1], [-1, 3]]
    assert data.tolist() == [0, 8, 2, 3]


def test_safe_values_and_padding():
    @run(ints(1, 2), ints(1, 2), out := zeros(3, 3))
    def _(X, W, Y):
        padded = T.alloc_shared((3,), "int32")
        T.annotate_safe_value({X: 7})
        T.annotate_padding({padded: 9})
        for i in T.Parallel(3):
            padded[i] = W[i] + 10
            Y[0, i] = X[i] + 10
            Y[2, i] = T.reshape(X, (1, 2))[0, i]
        T.copy(padded, Y[1, :])

    assert out.tolist() == [[11, 12, 17], [11, 12, 9], [1, 2, 7]]


@pytest.mark.parametrize(
    "forward, expected",
    [(lambda i, j: (j, i), [[0, 2, 4], [1, 3, 5]]), (lambda i, j: (i, (j + i) % 3), [[0, 1, 2], [4, 5, 3]])],
)
def test_a_layout_on_a_tensor_changes_addresses(forward, expected):
    @run(counting(2, 3), out := zeros(2, 3))
    def _(X, Y):
        T.annotate_layout({X: T.Layout((2, 3), forward)})
        T.copy(X, Y)

    assert out.tolist() == expected


def test_a_fragment_layout_names_the_thread_of_each_element():
    @run(out := zeros(8), threads=4)
    def _(Y):
        tile = T.alloc_fragment((8,), "int32")
        T.annotate_layout({tile: T.Fragment((8,), lambda i: (3 - i // 2, i % 2))})
        for i in T.Parallel(8):
            tile[i] = T.get_thread_binding()
        T.copy(tile, Y)

    assert out.tolist() == [3, 3, 2, 2, 1, 1, 0, 0]


def test_layout_algebra():
    turned = T.Layout((2, 4), lambda i, j: (j, i))
    assert (turned.get_output_shape(), turned(1, 3), turned.map_linearized_forward_index([1, 3])) == ([4, 2], [3, 1], 7)
    assert (turned.repeat(1, 2)(1, 6), turned.expand(3)(2, 1, 0), turned.reshape(8)(6)) == (
        [1, 2, 1],
        [2, 0, 1],
        [2, 1],
    )
    assert turned.is_equal(T.Layout((2, 4), lambda a, b: (b, a))) and not turned.is_equal(turned.repeat(0, 2))
    warps = T.make_gemm_fragment_8x8().repeat([2, 1], repeat_on_thread=True)
    assert (warps.get_thread_size(), warps.map_forward_thread([9, 5]), warps.map_forward_index([9, 5])) == (
        64,
        [38],
        [1],
    )


def test_tensors_at_pointers_are_checked_like_others():
    @T.prim_func
    def indirect(source: T.ptr, Y: T.Tensor((2, 4), "int32"), n: T.int32):
        X = T.make_tensor(source, (n,), "int32")
        with T.Kernel(1, threads=4):
            tail = T.make_tensor_from_addr(T.cast(source, "int64") + 4, (2,), "int32")
            for i in T.Parallel(4):
                Y[0, i], Y[1, i] = X[i], tail[i]

    execute(indirect, ints(5, 6, 7, 8), out := zeros(2, 4), 4)
    assert out.tolist() == [[5, 6, 7, 8], [6, 7, 0, 0]]


def test_a_shared_buffer_of_a_run_time_shape():
    n = T.dynamic("n")

    @T.prim_func
    def reversed_rows(X: T.Tensor((2, n), "int32")):
        with T.Kernel(2) as row:
            line = T.alloc_shared((n,), "int32")
            T.copy(X[row, 0], line)
            for i in T.Parallel(n):
                X[row, i] = line[n - 1 - i]

    execute(reversed_rows, data := counting(2, 3))
    assert data.tolist() == [[2, 1, 0], [5, 4, 3]] and isinstance(n, T.Var) and not isinstance(n + 1, T.Var)


def test_annotations_reach_the_kernel():
    def body(X):
        T.use_swizzle(4, order="column")
        T.annotate_l2_hit_ratio({X: 0.5})
        T.annotate_compile_flags(["-O3", "--use_fast_math"])

    built = program(body, zeros(4))
    (kernel,) = built.program.kernels
    assert (kernel.swizzle.panel, kernel.swizzle.order, list(kernel.l2_hit_ratios.values())) == (4, "column", [0.5])
    assert tl2triton.compile(built).options.fast_math


def test_mismatched_tiles_are_reported():
    def tiles(*shapes, dtype="float16"):
        return [T.alloc_shared(shape, dtype) for shape in shapes]

    @fails("whole buffers need equal shapes", zeros(4))
    def _(X):
        T.copy(X, *tiles(8))  # here

    @fails("the source has 8 elements for 4", zeros(8))
    def _(X):
        T.copy(X[0:8], *tiles(4))  # here

    @fails("equal inner sizes, got 16 and 32")
    def _():
        T.gemm(*tiles((16, 16), (32, 16), (16, 16)))  # here

    @fails("cannot accumulate int8 in float16")
    def _():
        T.gemm(*tiles((16, 16), (16, 16), dtype="int8"), *tiles((16, 16)))  # here

    @fails("must be shared or a fragment", zeros(16, 16))
    def _(X):
        T.gemm(X, *tiles((16, 16), (16, 16)))  # here

    @fails(r"has the shape \(4,\)")
    def _():
        T.reduce_sum(*tiles((4, 8), (8,)))  # here

    @fails("cannot be inside T.Parallel")
    def _():
        for _i in T.Parallel(2):
            T.cumsum(*tiles(4))  # here

    @fails("has 64 bits")
    def _():
        T.reshape(*tiles(4), (2, 3))  # here

    @fails("no memory of scope", error=UnsupportedError)
    def _():
        T.alloc_shared(4, "float16", scope="wmma.matrix_a")  # here


def test_a_slice_of_one_element_is_added_to_a_whole_tile():
    @run(counting(4), out := counting(6), threads=32)
    def _(X, Y):
        T.atomic_add(Y[1:5], X[3:4])

    assert out.tolist() == [0, 4, 5, 6, 7, 5]

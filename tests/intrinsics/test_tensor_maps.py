"""Raw TMA descriptors and loads, and mbarriers by number and by address."""

import pytest
import torch

import tl2triton.language as T
from tests import support
from tests.backends import gluon
from tests.intrinsics.test_wgmma import evaluated
from tests.rewrites import whole_numbers
from tl2triton.errors import CompileError, UnsupportedError


def loaded(layout, swizzle, shape=(72, 40), strides=(2, 144), steps=(1, 1), corner=(16, 32), fill=0, start=0):
    rows = 16 // steps[1]

    @T.prim_func
    def main(X: T.Tensor((40, 72), "float16"), Y: T.Tensor((rows, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, ready = T.alloc_shared((2, rows, 64), "float16"), T.alloc_barrier([1, 1])
            if layout:
                T.annotate_layout({tile: layout(tile)})
            fields = *shape, *strides, 64, 16, *steps, 0, swizzle, 2, fill
            described = T.create_tma_descriptor(6, 2, T.address_of(X[start, 0]), *fields)
            if T.shuffle_elect(0):
                T.mbarrier_arrive_expect_tx(T.address_of(ready[1]), rows * 128)
                T.tma_load(described, T.access_ptr(ready, offset=1), T.access_ptr(tile[1, 0, 0], "w"), *corner, 0)
            T.mbarrier_wait_parity(ready[1], 0)
            T.copy(tile[1, :, :], Y)

    return main


def test_a_box_is_filled_with_zeros_outside_its_tensor():
    x = torch.randn(40, 72).half()
    kernel = gluon.check(loaded(T.make_swizzled_layout, 3), x, out_idx=[1])
    support.assert_same(kernel.result, torch.nn.functional.pad(x[32:, 16:], (0, 8, 0, 8)).float())


def test_a_swizzle_shows_in_a_buffer_of_plain_rows():
    x = torch.randn(40, 72).half()
    found = evaluated(loaded(T.make_linear_layout, 3, corner=(8, 3)), x, shape=(16, 64))
    support.assert_same(found, x[3:19, 8:].gather(1, torch.arange(64) ^ torch.arange(16)[:, None] % 8 * 8).float())


@pytest.mark.parametrize("start", [0, 1])
def test_a_descriptor_is_a_strided_view(start):
    x = torch.randn(40, 72).half()
    program = loaded(None, 0, shape=(32, 10), strides=(2, 288), steps=(1, 2), corner=(0, -2), start=start)
    expected = torch.nn.functional.pad(x[start:20:4, :32], (0, 32, 1, 2)).float()
    support.assert_same(support.check(program, x, out_idx=[1], compiles=False).result, expected)


def test_a_buffer_that_a_product_reads_takes_the_swizzle_of_its_load():
    @T.prim_func
    def main(X: T.Tensor((64, 128), "float16"), Y: T.Tensor((64, 64), "float32")):
        described = T.create_tma_descriptor(6, 2, X.data, 128, 64, 2, 256, 64, 64, 1, 1, 0, 3, 2, 0)
        with T.Kernel(1, threads=256):
            tile, total = T.alloc_shared((64, 128), "float16"), T.alloc_fragment((64, 64), "float32")
            ready = T.alloc_barrier(1)
            with T.ws(0):
                T.mbarrier_wait_parity(ready, 0)
                T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
                T.copy(total, Y)
            with T.ws(1):
                if T.shuffle_elect(128):
                    for panel in T.unroll(2):
                        T.tma_load(described, ready[0], T.address_of(tile[0, panel * 64]), panel * 64, 0, 0)
                    T.mbarrier_arrive_expect_tx(ready[0], 64 * 256)

    x = whole_numbers(64, 128, dtype=torch.half)
    kernel = gluon.check(main, x, out_idx=[1])
    support.assert_same(kernel.result, x.float() @ x.float().T)
    assert gluon.calls(kernel, r"tma_load\w*")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((None, 3), {}, UnsupportedError, "depends on a layout that is not stated"),
        ((T.make_swizzled_layout, 0), {}, UnsupportedError, "swizzled by 0 bytes, but the layout of tile by 128"),
        ((None, 2), {}, CompileError, "TMA has no box"),
        ((None, 0), {"fill": 1}, UnsupportedError, "fill with NaN"),
        ((None, 0), {"corner": (0,)}, CompileError, "takes 6 arguments, got 5"),
    ],
)
def test_a_load_with_no_exact_meaning_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        loaded(*arguments, **options)


def numbered(counted=2, repeats=False):
    @T.prim_func
    def main(X: T.Tensor((4, 16), "float32"), Y: T.Tensor((2, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile, thread = T.alloc_shared((2, 32), "float32"), T.get_thread_binding()
            T.create_barriers(2)
            for n in range(counted):
                if thread == 0:
                    T.ptx_init_barrier_thread_count(0 if repeats else n, 2)
            T.sync_threads()
            if thread < 2:
                T.ptx_cp_async_bulk("float32", tile.data, 16 * thread, X.data, 48 - 16 * thread, 64, 1)
                T.tma_load(T.address_of(tile[1, 16 * thread]), T.address_of(X[thread, 8]), 1, 64, 0)
                T.ptx_arrive_barrier_expect_tx(1, 128)
            T.ptx_wait_barrier(1)
            T.copy(tile, Y)

    return main


def test_threads_load_their_own_bytes_at_a_numbered_barrier():
    x = torch.randn(4, 16)
    found = gluon.check(numbered(), x, out_idx=[1]).result
    support.assert_same(found, torch.cat((x[3], x[2], x.view(-1)[8:40])).view(2, 32))


def test_a_barrier_needs_one_count():
    with pytest.raises(CompileError, match="this barrier has no count"):
        numbered(counted=1)
    with pytest.raises(UnsupportedError, match="may start it anew"):
        numbered(repeats=True)

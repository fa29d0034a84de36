"""Fragments and their layouts: copies, reductions, scans and products, beside per-thread code."""

import pytest
import torch

import tl2triton.language as T
from tests.backends.gluon import barriers, calls, check
from tests.rewrites import whole_numbers


@pytest.mark.parametrize(("rows", "columns", "threads"), [(1, 1000, 128), (64, 64, 128), (5, 7, 96), (200, 3, 32)])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_reduction_is_used_again_by_its_tile(rows, columns, threads, dim):
    @T.prim_func
    def main(X: T.Tensor((rows, columns), "float32"), Y: T.Tensor((rows, columns), "float32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((rows, columns), "float32")
            totals = T.alloc_fragment(((columns, rows)[dim],), "float32")
            T.copy(X, tile)
            T.reduce_sum(tile, totals, dim=dim)
            for i, j in T.Parallel(rows, columns):
                Y[i, j] = tile[i, j] - totals[(j, i)[dim]]

    kernel = check(main, whole_numbers(rows, columns), out_idx=[1], ahead="last")
    assert barriers(kernel) <= 1


@pytest.mark.parametrize(("dim", "reverse"), [(0, False), (1, False), (1, True)])
def test_scans(dim, reverse):
    @T.prim_func
    def main(X: T.Tensor((12, 70), "float32"), Y: T.Tensor((12, 70), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((12, 70), "float32")
            T.copy(X, tile)
            T.cumsum(tile, dim=dim, reverse=reverse)
            T.copy(tile, Y)

    check(main, whole_numbers(12, 70), out_idx=[1], ahead="first")


def test_layouts_that_disagree_are_converted_and_reported():
    @T.prim_func
    def main(X: T.Tensor((32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((32, 32), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = tile[i, j] * tile[j, i]

    assert "converted through shared memory" in check(main, whole_numbers(32, 32), out_idx=[1]).explain()


def test_an_annotated_fragment_is_held_by_the_threads_that_it_names():
    @T.prim_func
    def main(Y: T.Tensor((4, 16), "int32")):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_fragment((4, 16), "int32"), T.get_thread_binding()
            T.annotate_layout({tile: T.Fragment((4, 16), forward_thread_fn=lambda i, j: j * 2 + i % 2)})
            for i, j in T.Parallel(4, 16):
                tile[i, j] = t
            T.copy(tile, Y)

    kernel = check(main, out_idx=[0])
    assert torch.equal(kernel.result.cpu(), (torch.arange(16) * 2 + torch.arange(4)[:, None] % 2).int())


def product(dtype, m, n, k, turn_a=False, turn_b=False, threads=128):
    a_shape, b_shape = (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n)
    total = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def main(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((m, n), total)):
        with T.Kernel(1, threads=threads):
            a, b, c = T.alloc_shared(a_shape, dtype), T.alloc_shared(b_shape, dtype), T.alloc_fragment((m, n), total)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_A=turn_a, transpose_B=turn_b, clear_accum=True)
            for i, j in T.Parallel(m, n):
                C[i, j] = -c[i, j]

    return (
        main,
        whole_numbers(*a_shape, dtype=getattr(torch, dtype)),
        whole_numbers(*b_shape, dtype=getattr(torch, dtype)),
    )


@pytest.mark.parametrize(
    ("dtype", "turn_a", "turn_b"),
    [
        *(("float16", turn_a, turn_b) for turn_a in (False, True) for turn_b in (False, True)),
        *((dtype, False, True) for dtype in ("bfloat16", "float32", "int8", "float8_e4m3fn")),
    ],
)
def test_warp_groups_multiply_by_wgmma(dtype, turn_a, turn_b):
    kernel = check(*product(dtype, 64, 32, 64, turn_a, turn_b), out_idx=[2], ahead="last")
    assert calls(kernel, r"wgmma_\w+x\d+") == 1
    assert "wgmma" in kernel.with_options().build("sm_90").instructions


@pytest.mark.parametrize(
    ("dtype", "shape", "threads"),
    [
        ("float16", (32, 32, 32), 64),
        ("bfloat16", (20, 12, 24), 96),
        ("int8", (16, 16, 64), 32),
        ("float32", (16, 8, 8), 128),
    ],
)
def test_other_products_go_by_mma(dtype, shape, threads):
    kernel = check(*product(dtype, *shape, threads=threads), out_idx=[2], arch="sm_80")
    assert calls(kernel, r"mma\w*")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_result_feeds_the_next_product_from_its_registers(arch):
    @T.prim_func
    def main(Q: T.Tensor((64, 32), "float16"), K: T.Tensor((32, 32), "float16"), Y: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            q, k = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            scores, y = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            weights, top = T.alloc_fragment((64, 32), "float16"), T.alloc_fragment((64,), "float32")
            T.copy(Q, q)
            t = T.get_thread_binding()
            for i in T.serial(8):
                k[t // 4, t % 4 * 8 + i] = K[t // 4, t % 4 * 8 + i] + 1
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            T.reduce_max(scores, top, dim=1)
            for i, j in T.Parallel(64, 32):
                weights[i, j] = scores[i, j] - top[i]
            T.gemm(weights, k, y, clear_accum=True)
            T.copy(y, Y)

    kernel = check(
        main, whole_numbers(64, 32, dtype=torch.half), whole_numbers(32, 32, dtype=torch.half), out_idx=[2], arch=arch
    )
    # On sm_90, one more shows the threads the mbarrier of Q's load.
    assert "converted" not in kernel.explain() and barriers(kernel) == (2 if "sm_90" in kernel.explain() else 1)


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared])
def test_a_product_may_read_on_chip_whether_it_starts_from_zero(allocate):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), F: T.Tensor((64,), "int32"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            flags = allocate((64,), "int32")
            T.copy(A, a)
            T.fill(c, 7)
            T.sync_threads()
            T.copy(F, flags)
            T.gemm(a, a, c, transpose_B=True, clear_accum=flags[block + 40] > 40)
            T.copy(c, C[block, :, :])

    a = whole_numbers(64, 32).half()
    result = check(main, a, torch.arange(64, dtype=torch.int32), out_idx=[2]).result.cpu()
    assert torch.equal(result, a.float() @ a.float().T + torch.tensor([7.0, 0.0])[:, None, None])

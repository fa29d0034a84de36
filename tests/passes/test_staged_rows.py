"""Rows of a staged tile that an inner loop reads one by one are loaded ahead."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.rewrites import whole_numbers
from tests.support import check


def folded_rows(tall, wide=128, case=None):
    """Folds rows in an order that shows. The last tile reaches past the tensor."""

    @T.prim_func
    def main(
        X: T.Tensor((3 * tall - 5, wide), "int32"),
        Weight: T.Tensor((3 * tall,), "int32"),
        Y: T.Tensor((wide,), "int32"),
        tiles: T.int32,
    ):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((tall, wide), "int32"), T.alloc_fragment((wide,), "int32")
            T.clear(total)
            for k in T.Pipelined(T.max(T.min(tiles, 3), -1), num_stages=3):
                first = k * tall
                T.copy(X[first, 0], tile)
                for r in T.serial(tall):
                    for j in T.Parallel(wide):
                        if case == "temporary":
                            term = T.alloc_var("int32")
                            term = tile[r, j]
                            term += r
                            total[j] = (total[j] * 3 + term) % 1009
                        else:
                            total[j] = (total[j] * 3 + Weight[first + r] * tile[r, j] + r - k) % 1009
                if case == "output":
                    T.copy(total, Y)
            T.copy(total, Y)

    return main, *(whole_numbers(*shape, dtype=torch.int32) for shape in ((3 * tall - 5, wide), (3 * tall,), (wide,)))


def is_regrouped(kernel):
    return any("become one step" in note.decision for note in kernel.lowered("sm_90").notes)


@pytest.mark.parametrize(("tall", "tiles"), [(48, 3), (48, 1), (48, 0), (48, -1), (20, 3), (35, 2)])
def test_rows_keep_their_order(tall, tiles):
    assert is_regrouped(check(*folded_rows(tall), tiles, compiles=False))


@pytest.mark.parametrize("change", [{"tall": 37}, {"wide": 64}, {"case": "temporary"}, {"case": "output"}])
def test_other_nests_are_left_alone(change):
    assert not is_regrouped(check(*folded_rows(**{"tall": 48} | change), 3, compiles=False))


def test_the_rows_are_copied_asynchronously():
    assert tl2triton.compile(folded_rows(48)[0]).build("sm_90").assembly.count("cp.async.ca") >= 32

"""Where several iterations of a parallel loop update one element, each of them counts."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.rewrites import Rewritten, rewritten, whole_numbers
from tests.support import check
from tl2triton.ir import visit
from tl2triton.ir.stmt import Atomic
from tl2triton.passes.canonicalize.reductions import find_reductions

ROWS, COLUMNS, SLOTS = 32, 16, 512
COLLIDING = {
    "owner of a product's element": lambda i, j, shift, picks: 32 * (i // 16) + 4 * (i % 8) + j // 2 % 4,
    "diagonal": lambda i, j, shift, picks: i + j,
    "overlapping rows": lambda i, j, shift, picks: i * 15 + j,
    "shifted pairs": lambda i, j, shift, picks: (i * 16 + j + shift) // 2,
    "loaded": lambda i, j, shift, picks: picks[i, j],
}
APART = {
    "flat": lambda i, j, shift, picks: i * 16 + j,
    "swizzled": lambda i, j, shift, picks: i * 16 + (j ^ i % 16),
    "digits": lambda i, j, shift, picks: j // 4 * 128 + i * 4 + j % 4,
}


def scatter(slot, allocate, named=False):
    @T.prim_func
    def main(
        X: T.Tensor((ROWS, COLUMNS), "float32"),
        Picks: T.Tensor((ROWS, COLUMNS), "int32"),
        shift: T.int32,
        Y: T.Tensor((SLOTS,), "float32"),
    ):
        with T.Kernel(1, threads=128):
            sums = allocate((SLOTS,), "float32") if allocate else Y
            T.clear(sums)
            for i, j in T.Parallel(ROWS, COLUMNS):
                at = slot(i, j, shift, Picks)
                if named:
                    old = sums[at]
                    sums[at] = old + X[i, j]
                else:
                    sums[at] += X[i, j]
            if allocate:
                T.copy(sums, Y)

    return main


def arguments():
    return whole_numbers(ROWS, COLUMNS), torch.randint(0, 9, (ROWS, COLUMNS)).int(), 3, torch.zeros(SLOTS)


def assert_adds_every_term(slot, allocate, named=False):
    x, picks, shift, y = arguments()
    check(scatter(slot, allocate, named), x, picks, shift, y, compiles=False)
    at = slot(torch.arange(ROWS)[:, None], torch.arange(COLUMNS), shift, picks)
    assert torch.equal(y, torch.zeros(SLOTS).index_add(0, at.flatten().long(), x.flatten()))


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared])
@pytest.mark.parametrize("name", COLLIDING)
def test_each_term_reaches_its_slot(name, allocate):
    assert_adds_every_term(COLLIDING[name], allocate)


def test_so_it_does_in_a_tensor():
    assert_adds_every_term(COLLIDING["diagonal"], None)


def test_so_it_does_when_the_old_value_is_named():
    x, picks, shift, y = arguments()
    tl2triton.compile(scatter(lambda i, j, *_: i // 2, T.alloc_fragment, named=True))(x, picks, shift, y)
    assert torch.equal(y[:16], x.view(16, -1).sum(1))


@pytest.mark.parametrize("allocate", [T.alloc_shared, None])
@pytest.mark.parametrize("name", APART)
def test_iterations_that_stay_apart_keep_their_stores(name, allocate):
    assert not Rewritten(find_reductions, scatter(APART[name], allocate), *arguments()).all(Atomic)


def test_an_update_whose_order_shows_is_refused():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            state = T.alloc_fragment((32,), "float32")
            T.clear(state)
            for i in T.Parallel(64):
                state[i // 2] = state[i // 2] * 0.5 + X[i]
            T.copy(state, Y)

    with pytest.raises(tl2triton.UnsupportedError, match=r"test_reductions.py:\d+: several iterations"):
        tl2triton.compile(main).get_kernel_source()


@pytest.mark.parametrize(("spread", "collides"), [(2, False), (0, True)])
def test_an_index_that_depends_on_a_short_loop_is_tried_for_each_step(spread, collides):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            values = T.alloc_shared((64,), "float32")
            T.copy(X, values)
            for stage in T.serial(6):
                for i in T.Parallel(32):
                    values[i // (1 << stage) * (1 << stage) * spread + i % (1 << stage)] += 1
            T.copy(values, X)

    result = rewritten(find_reductions, main, whole_numbers(64))
    assert any(isinstance(stmt, Atomic) for stmt in visit.walk(result.kernel.body)) == collides

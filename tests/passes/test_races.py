"""Roles that race get the value that a GPU would give, with a warning, or an error that names both lines."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE, placed

HOPS, NODES, STEPS = 20, 7, 4
BOTH_LINES = r"race for gain: no barrier orders \S*test_races.py:\d+ and \S*test_races.py:\d+"


def amplifier(slow, gains=1):
    """Rows go through two cells, but their gains may share one. The `slow` role follows a chain of loads first."""

    @T.macro
    def follow(Links, node):
        for _ in T.serial(HOPS):
            node[0] = Links[node[0]]

    @T.prim_func
    def main(Links: T.Tensor((NODES,), "int32"), Y: T.Tensor((STEPS, 32), "int32")):
        with T.Kernel(1, threads=64):
            cells, gain = T.alloc_shared((2, 32), "int32"), T.alloc_shared((gains, 32), "int32")
            filled, drained = T.alloc_barrier([32] * 2), T.alloc_barrier([32] * 2)
            t, node = T.get_thread_binding(), T.alloc_local((1,), "int32")
            node[0] = 0
            if t < 32:
                for k in T.serial(STEPS):
                    T.barrier_wait(filled[k % 2], k // 2 & 1)
                    if slow == "reader":
                        follow(Links, node)
                    elif slow == "either":
                        for _ in T.serial(cells[k % 2, t]):
                            node[0] = node[0] * 3
                    Y[k, t] = cells[k % 2, t] * gain[k % gains, t] + node[0]
                    T.barrier_arrive(drained[k % 2])
            else:
                for k in T.serial(STEPS):
                    T.barrier_wait(drained[k % 2], (k // 2 & 1) ^ 1)
                    if slow in ("writer", "either"):
                        follow(Links, node)
                    cells[k % 2, t - 32] = 10 + node[0]
                    gain[k % gains, t - 32] = k + 1
                    T.barrier_arrive(filled[k % 2])

    return main


def gains_seen(program):
    links, y = placed((torch.zeros(NODES, dtype=torch.int32), torch.zeros(STEPS, 32, dtype=torch.int32)), DEVICE)
    tl2triton.compile(program)(links, y)
    return (y[:, 0] // 10).tolist()


def test_a_reader_that_wins_by_far_sees_its_own_gain():
    with pytest.warns(RuntimeWarning, match=BOTH_LINES):
        assert gains_seen(amplifier("writer")) == [1, 2, 3, 4]


def test_a_writer_that_wins_by_far_is_a_step_ahead():
    with pytest.warns(RuntimeWarning, match=BOTH_LINES):
        assert gains_seen(amplifier("reader")) == [2, 3, 4, 4]


@pytest.mark.parametrize("slow", ["neither", "either"])
def test_a_race_that_is_close_or_depends_on_data_is_refused(slow):
    with pytest.raises(tl2triton.UnsupportedError, match=BOTH_LINES):
        gains_seen(amplifier(slow))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_gain_for_each_cell_is_no_race():
    assert gains_seen(amplifier("reader", gains=2)) == [1, 2, 3, 4]


@pytest.mark.parametrize("writer_first", [True, False])
def test_a_write_after_the_last_barrier_beats_a_reader_that_multiplies_first(writer_first):
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            tile, gain = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64,), "float32")
            square, filled = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(128)

            @T.macro
            def writer():
                T.copy(X, tile)
                T.barrier_arrive(filled)
                T.fill(gain, 3)

            @T.macro
            def reader():
                T.barrier_wait(filled, 0)
                T.gemm(tile, tile, square, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    Y[i, j] = square[i, j] * gain[i]

            first, second = (writer, reader) if writer_first else (reader, writer)
            if T.get_thread_binding() < 128:
                first()
            else:
                second()

    x, y = placed((torch.ones(64, 64).half(), torch.zeros(64, 64)), DEVICE)
    with pytest.warns(RuntimeWarning, match=BOTH_LINES):
        tl2triton.compile(main)(x, y)
    assert y.unique().tolist() == [192]

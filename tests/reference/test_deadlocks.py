"""The sanitizer tells who waits at which line for what, in a faulty protocol of barriers."""

import re

import pytest
import torch

import tl2triton.language as T
from tl2triton import SanitizerError, reference


def ring(steps=3, frees=True, free_count=32, first_parity=1, stated=256, separately=False, expects_first=True):
    """A producer hands two rows of 128 bytes in each step to a consumer."""

    @T.prim_func
    def main(X: T.Tensor((6, 32), "float32"), Y: T.Tensor((3, 32), "float32")):
        with T.Kernel(1, threads=64):
            t, tile = T.get_thread_binding(), T.alloc_shared((2, 32), "float32")
            full, free = T.alloc_barrier(1), T.alloc_barrier(free_count)
            if t < 32:
                for k in T.serial(steps):
                    T.barrier_wait(full, k % 2)
                    Y[k, t] = tile[0, t] + tile[1, t]
                    if frees:
                        T.barrier_arrive(free)
            else:
                for k in T.serial(steps):
                    T.barrier_wait(free, k % 2 ^ first_parity)
                    if t == 32 and expects_first:
                        if separately:
                            T.mbarrier_expect_tx(full, stated)
                        else:
                            T.mbarrier_arrive_expect_tx(full, stated)
                    T.tma_copy(X[k, :], tile[0, :], barrier=full)
                    T.tma_copy(X[k + 3, :], tile[1, :], barrier=full)
                    if t == 32 and separately:
                        T.barrier_arrive(full)
                    if t == 32 and not expects_first:
                        T.mbarrier_arrive_expect_tx(full, stated)

    return main


def run(function, how=reference.sanitize):
    x, y = torch.arange(192.0).view(6, 32), torch.zeros(3, 32)
    how(function.program, [x, y])
    return torch.equal(y, x[:3] + x[3:])


def report(function):
    """The error, with `@` for each file and line."""
    with pytest.raises(SanitizerError) as caught:
        run(function)
    return re.sub(r"\S*test_deadlocks\.py:\d+:", "@", str(caught.value))


ORDERS = [{}, {"separately": True}, {"expects_first": False}]


@pytest.mark.parametrize("order", ORDERS)
def test_bytes_may_be_stated_before_or_after_their_copies(order):
    assert run(ring(**order))


def test_a_missing_arrival():
    assert report(ring(frees=False)).splitlines() == [
        "deadlock: every thread waits, and none is left to release it",
        "  threads 0 to 31 of block (0, 0, 0) wait at @ T.barrier_wait(full, k % 2)",
        "    for the end of a phase of parity 1",
        "    full[0] has ended 1 phase(s); the next has 0 of 1 arrivals",
        "    the last arrival was at @ T.mbarrier_arrive_expect_tx(full, stated)",
        "  threads 32 to 63 of block (0, 0, 0) wait at @ T.barrier_wait(free, k % 2 ^ first_parity)",
        "    for the end of a phase of parity 0",
        "    free[0] has ended 0 phase(s); the next has 0 of 32 arrivals",
        "    nothing has ever arrived at it",
    ]


@pytest.mark.parametrize(
    "count, state", [(64, "0 phase(s); the next has 32 of 64"), (16, "2 phase(s); the next has 0 of 16")]
)
def test_a_wrong_count_of_arrivals(count, state):
    text = report(ring(free_count=count))
    assert f"free[0] has ended {state} arrivals\n    the last arrival was at @ T.barrier_arrive(free)" in text


def test_a_wrong_parity():
    text = report(ring(first_parity=0))
    assert "first_parity)\n    for the end of a phase of parity 0\n    free[0] has ended 0 phase(s)" in text


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stated", [128, 200, 512])
def test_a_wrong_count_of_bytes(stated, order):
    text = report(ring(steps=1, stated=stated, **order))
    assert f"its copies bring 256 bytes, but {stated} are expected at @ T.mbarrier_" in text and "full[0]" in text


def test_bytes_change_no_value():
    assert run(ring(stated=512), reference.evaluate)


@pytest.mark.parametrize("stated", [512, 768])
def test_only_a_gathers_bytes_need_be_stated(stated):
    @T.prim_func
    def main(X: T.Tensor((6, 32), "float32"), Y: T.Tensor((3, 32), "float32")):
        with T.Kernel(1, threads=32):
            head, tail = T.alloc_shared((2, 32), "float32"), T.alloc_shared((4, 32), "float32")
            t, full = T.get_thread_binding(), T.alloc_barrier(32)
            if t == 0:
                T.mbarrier_expect_tx(full, stated)
            T.tma_copy(X[0, 0], head, barrier=full)
            T.tma_gather4(X, tail, 0, [3, 4, 5, 2], barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            Y[0, t], Y[1, t], Y[2, t] = head[0, t] + tail[0, t], head[1, t] + tail[1, t], tail[3, t] + tail[2, t]

    assert run(main)


def meeting(first, second):
    @T.prim_func
    def main(X: T.Tensor((6, 32), "float32"), Y: T.Tensor((3, 32), "float32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            if t < 32:
                T.sync_threads(3, 32)
                T.sync_threads(3, first)
                for k in T.serial(3):
                    Y[k, t] = X[k, t] + X[k + 3, t]
            else:
                T.named_barrier_arrive(3, second)

    return main


def test_a_numbered_barrier_may_serve_another_count_once_it_is_complete():
    assert run(meeting(64, 64))


def test_a_numbered_barrier_that_counts_too_many():
    text = report(meeting(96, 96))
    assert "threads 0 to 31 of block (0, 0, 0) wait at @ T.sync_threads(3, first)" in text
    assert "barrier 3 has ended 1 phase(s); the next has 64 of 96 arrivals" in text


def test_threads_that_differ_on_a_numbered_barriers_count():
    assert report(meeting(96, 64)).splitlines() == [
        "@ T.named_barrier_arrive(3, second)",
        "  deadlock: this counts 64 threads, and others differ",
        "  barrier 3 has ended 1 phase(s); the next has 32 of 96 arrivals",
        "  the last arrival was at @ T.sync_threads(3, first)",
    ]

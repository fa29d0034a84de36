"""Accesses to scratch that one hardware thread makes need no barrier; all others keep theirs."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests import ptx
from tests.rewrites import whole_numbers
from tests.support import check


def barriers(program, target="sm_90", **options):
    """Beside the one between the blocks of a program."""
    source = tl2triton.compile(program, **options).get_kernel_source(target=target)
    assert "_scratch" in source
    return source.count("debug_barrier") - 1


def check_with_a_warp_ahead(program, *args):
    fresh = [arg.clone() for arg in args]
    check(program, *args, compiles=False)
    with ptx.executing() as session:
        for session.ahead in ("first", "last"):
            copies = [arg.clone() for arg in fresh]
            tl2triton.compile(program, target="sm_90")(*copies)
            assert all(map(torch.equal, copies, args))


def tickets(between):
    """Each thread takes two tickets; the second at its own counter, or else at that of a thread in another warp."""

    @T.prim_func
    def main(Step: T.Tensor((128,), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            count = T.alloc_shared((128,), "int32")
            first, second = T.alloc_var("int32"), T.alloc_var("int32")
            count[127 - t] = 0
            T.sync_threads()
            for turn in T.serial(Step[0]):
                first += T.atomic_add(count[127 - t], Step[t], return_prev=True)
                if between == "sync":
                    T.sync_threads()
                if between == "vote":
                    second += T.syncthreads_count(turn == 1)
                second += T.atomic_add(count[t if between else 127 - t], 1, return_prev=True)
                if between:
                    T.sync_threads()
            Y[0, t] = first
            Y[1, t] = second

    return main, torch.arange(3, 131, dtype=torch.int32), torch.zeros(2, 128, dtype=torch.int32)


@pytest.mark.parametrize(("between", "count"), [(None, 1), ("sync", 3), ("vote", 3)])
def test_relaxed_atomics_are_ordered_only_where_the_program_orders_them(between, count):
    program, *args = tickets(between)
    assert barriers(program) == count
    check_with_a_warp_ahead(program, *args)


@pytest.mark.parametrize("options", [{"num_warps": 2}, {"num_warps": 8}, {"target": "portable"}, {"persistent": True}])
def test_barriers_stay_where_a_thread_may_not_be_a_lane(options):
    assert barriers(tickets(None)[0], **options) == 3


def private_array(threads, loop=T.serial, shuffles=False):
    @T.prim_func
    def main(X: T.Tensor((threads, 160), "int32"), Y: T.Tensor((threads, 160), "int32")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            mine = T.alloc_local((160,), "int32")
            for e in T.serial(160):
                mine[e] = X[t, e]
            for e in loop(100):
                other = T.shfl_xor(mine[e], 1) if shuffles else mine[e]
                if mine[(e * 7 + t) % 160] > 0:
                    mine[e + 1] = (mine[e + 1] + other) % 5
            for e in T.serial(160):
                Y[t, e] = mine[159 - e]

    return main, whole_numbers(threads, 160, dtype=torch.int32), torch.zeros(threads, 160, dtype=torch.int32)


@pytest.mark.parametrize(("threads", "shuffles"), [(128, False), (96, False), (128, True)])
def test_a_threads_own_array_needs_no_barrier(threads, shuffles):
    """The two that stay are beside the copies, which run over a second axis."""
    program, *args = private_array(threads, shuffles=shuffles)
    assert barriers(program) == 2
    assert tl2triton.compile(program).lowered("sm_90").kernels[0].num_warps == 4
    check_with_a_warp_ahead(program, *args)


def test_a_pipelined_loop_keeps_its_barriers():
    program, *args = private_array(128, lambda n: T.Pipelined(n, num_stages=3))
    assert barriers(program) > 2
    check_with_a_warp_ahead(program, *args)

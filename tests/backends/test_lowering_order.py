"""Barriers, pipelining and TMA, on the lowered IR: the interpreter would show none of their faults."""

import pytest

import tl2triton
import tl2triton.language as T
from tl2triton.lir.nodes import DescriptorArg, Loop
from tl2triton.lir.visit import op_of, operands, values_in, walk

EVENTS = {"load": "load", "store": "store", "barrier": "barrier", "grid_sync": "barrier"}
EVENTS |= {"descriptor_load": "load", "descriptor_store": "store", "atomic_add": "atomic", "atomic_or": "atomic"}


def lowered(program, **options):
    return tl2triton.compile(program, **options).lowered("sm_90").kernels[0]


def events(steps):
    """The memory operations and barriers, in order."""
    names = [op_of(value) for step in walk(steps) for value in reversed(list(values_in(operands(step))))]
    return [EVENTS[name] for name in names if name in EVENTS]


def loop_of(kernel):
    return next(step for step in walk(kernel.body) if isinstance(step, Loop))


def described(kernel):
    return {arg.buffer.name for arg in kernel.args if isinstance(arg, DescriptorArg)}


@T.macro
def square(A, C):
    tile, product = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
    T.copy(A, tile)
    T.gemm(tile, tile, product, clear_accum=True)
    T.copy(product, C)


@pytest.mark.parametrize(("shift", "ordered"), [(8, False), (7, True), (1, True)])
def test_a_loop_that_reads_what_an_earlier_step_wrote_has_a_barrier_and_no_stages(shift, ordered):
    @T.prim_func
    def chain(X: T.Tensor((16, 128), "float32")):
        with T.Kernel(1):
            for k in T.Pipelined(8, num_stages=3):
                for i in T.Parallel(128):
                    X[k + shift, i] = X[k, i] + 1

    loop = loop_of(lowered(chain, schedule="literal"))
    assert ("barrier" in events(loop.body)) == ordered
    assert ("num_stages" in dict(loop.options)) != ordered


@pytest.mark.parametrize("between", ["barrier", "grid"])
def test_a_tile_that_is_read_back_after_another_barrier_avoids_tma(between):
    @T.prim_func
    def reread(
        A: T.Tensor((64, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
        Other: T.Tensor((64,), "float32"),
        Y: T.Tensor((64,), "float32"),
    ):
        with T.Kernel(1):
            square(A, C)
            if between == "grid":
                T.sync_grid()
            else:
                T.fill(Other, 1)
                T.copy(Other, Y)
            T.copy(C[3, :], Other)

    assert described(lowered(reread, access="descriptor")) & {"A", "C"} == {"A"}


def test_a_barrier_before_a_relaxed_signal_is_kept():
    @T.prim_func
    def publish(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), Flag: T.Tensor((1,), "int32")):
        with T.Kernel(2) as bx:
            if bx == 0:
                square(A, C)
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.atomic_add(Flag[0], 1)
            else:
                while T.atomic_load(Flag[0], "acquire") == 0:
                    pass
                T.copy(C, A)

    kernel = lowered(publish)
    assert events(kernel.body)[:4] == ["load", "store", "barrier", "atomic"]
    assert "C" not in described(kernel)

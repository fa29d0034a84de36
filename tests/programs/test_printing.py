"""T.print writes the same lines wherever a program runs."""

import ctypes

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.backends.gluon import on_device
from tests.support import DEVICE
from tl2triton import reference

WAYS = ["evaluator", "interpreter", "triton", "gluon"]
X = torch.arange(6.0).view(2, 3) + 0.5


@pytest.fixture
def printed(capfd):
    def run(way, program, *args):
        capfd.readouterr()
        if way == "evaluator":
            reference.evaluate(tl2triton.compile(program).program, args)
        elif way == "interpreter":
            tl2triton.compile(program)(*args)
        else:
            with on_device():
                tl2triton.compile(program, backend=way)(*(arg.to(DEVICE) for arg in args))
            if DEVICE == "cuda":
                torch.cuda.synchronize()
                ctypes.CDLL(None).fflush(None)
        return sorted(capfd.readouterr().out.splitlines())

    return run


@T.prim_func
def everything(X: T.Tensor((2, 3), "float32")):
    with T.Kernel(1, 2, threads=32) as (_, row):
        tx = T.get_thread_binding()
        tile, staged = T.alloc_fragment((2, 3), "float32"), T.alloc_shared((3,), "float16")
        same, own = T.alloc_local((2,), "int32"), T.alloc_var("int32")
        T.copy(X, tile)
        T.copy(X[row, :], staged)
        same[0], same[1], own = row, -7, tx * 2
        T.print(tile)
        T.print(staged, "100% é")
        T.print(X[row, 1:3])
        T.print(same)
        T.print(X[row, 0] / 2**40, "tiny")
        T.print(msg="%s reached")
        if tx < 2:
            T.print(own, "own")
        for i in T.Parallel(3):
            if X[0, i] > 1:
                T.print(X[0, i] * 2, "twice")


@pytest.mark.parametrize("way", WAYS)
def test_each_value_is_shown_once_with_its_place(printed, way):
    def lines(row):
        yield from (f": tile[{i}, {j}] = {3 * i + j}.5" for i in range(2) for j in range(3))
        yield from (f": 100% é: staged[{j}] = {3 * row + j}.5" for j in range(3))
        yield from (f": X[{row}, {j}] = {3 * row + j}.5" for j in (1, 2))
        yield from (f": same[0] = {row}", ": same[1] = -7", f": tiny = {(3 * row + 0.5) / 2**40:.9g}", ": %s reached")
        yield from (", thread 0: own = 0", ", thread 1: own = 2", ", i=1: twice = 3", ", i=2: twice = 5")

    assert printed(way, everything, X) == sorted(f"block (0, {row}, 0){line}" for row in (0, 1) for line in lines(row))


VALUES = {
    "bool": 1,
    "int8": -128,
    "uint8": 255,
    "int16": -32768,
    "uint32": 2**32 - 1,
    "int64": -(2**63),
    "uint64": 2**64 - 1,
    "float8_e4m3fn": -448,
    "float8_e5m2": 57344,
    "bfloat16": 0.15625,
    "float16": float("-inf"),
    "float64": 0.30000000000000004,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_type_is_shown_whole(printed, way):
    @T.prim_func
    def types(X: T.Tensor((len(VALUES), 2), "int32")):
        with T.Kernel(1, threads=32):
            for at, name in enumerate(VALUES):
                T.print(T.view(X, (len(VALUES), 8 // getattr(torch, name).itemsize), name)[at, 0], name)

    words = torch.zeros(len(VALUES), 2, dtype=torch.int32)
    for row, (name, value) in zip(words, VALUES.items(), strict=True):
        row.view(getattr(torch, name))[:1] = torch.tensor([value], dtype=getattr(torch, name))
    assert printed(way, types, words) == sorted(f"block (0, 0, 0): {name} = {value}" for name, value in VALUES.items())


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_large_buffer_is_not_cut_short(printed, way):
    n = T.dynamic("n")

    @T.prim_func
    def long(X: T.Tensor((n,), "int32")):
        with T.Kernel(1):
            T.print(X)

    assert printed(way, long, torch.arange(1500).int()) == sorted(f"block (0, 0, 0): X[{i}] = {i}" for i in range(1500))


@pytest.mark.parametrize("way", WAYS[:2])
def test_threads_that_leave_early_make_the_rest_speak_for_themselves(printed, way):
    @T.prim_func
    def early(X: T.Tensor((2, 3), "float32")):
        with T.Kernel(1, threads=4):
            tx = T.get_thread_binding()
            for k in T.serial(2):
                T.print(k, "k")
                if tx < 3:
                    break
            T.print(X[0, 0], "after")

    steps = [f"block (0, 0, 0), thread {thread}: k = {k}" for thread, k in ((0, 0), (1, 0), (2, 0), (3, 0), (3, 1))]
    assert printed(way, early, X) == [*steps, "block (0, 0, 0): after = 0.5"]


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS[2:])
def test_the_result_of_a_pipelined_product(printed, way):
    @T.prim_func
    def product(A: T.Tensor((64, 256), "float16"), B: T.Tensor((256, 32), "float16")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 32), "float16")
            acc, top = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64,), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, acc)
                T.print(k, "step")
            T.reduce_max(acc, top, dim=1)
            T.print(top)
            T.print(acc[0:2, :])

    a, b = torch.randint(-3, 4, (64, 256)).half(), torch.randint(-3, 4, (256, 32)).half()
    assert printed(way, product, a, b) == printed("evaluator", product, a, b)

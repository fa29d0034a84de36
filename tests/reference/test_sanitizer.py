"""The sanitizer names each fault's buffer, element and source lines, and is silent on sound programs."""

import re

import pytest
import torch
import triton
import triton.language as tl

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton import SanitizerError
from tl2triton.runtime.kernel import Kernel

N = 64


def kernel_of(body, blocks=1):
    """A kernel whose block runs the macro `body(X, Y, bx, tx)`; `Y` is its output."""

    @T.prim_func
    def program(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")):
        with T.Kernel(blocks, threads=N) as bx:
            body(X, Y, bx, T.get_thread_binding())

    return tl2triton.compile(program, -1)


def counting():
    return torch.arange(1.0, N + 1, device=DEVICE)


def assert_reported(kernel, message, *lines):
    with pytest.raises(SanitizerError, match=message) as caught:
        kernel.sanitize(counting())
    with open(__file__) as file:
        source = file.read().splitlines()
    cited = {source[int(n) - 1].strip() for n in re.findall(r"test_sanitizer\.py:(\d+)", str(caught.value))}
    for line in lines:
        assert line in cited
        assert line in str(caught.value)


def test_iterations_that_write_one_element():
    @T.macro
    def body(X, Y, bx, tx):
        for i in T.Parallel(N):
            Y[i // 2] = X[i]

    assert_reported(kernel_of(body), r"race between T.Parallel iterations on Y\[0\]", "Y[i // 2] = X[i]")


def test_an_iteration_that_reads_what_another_writes():
    @T.macro
    def body(X, Y, bx, tx):
        tile = T.alloc_shared((N,), "float32")
        T.copy(X, tile)
        for i in T.Parallel(N - 1):
            left = tile[i]
            tile[i + 1] = left
        T.copy(tile, Y)

    message = r"race between T.Parallel iterations on tile\[1\]"
    assert_reported(kernel_of(body), message, "left = tile[i]", "tile[i + 1] = left")


def test_an_accumulation_into_global_memory():
    @T.macro
    def body(X, Y, bx, tx):
        T.clear(Y)
        for i in T.Parallel(N):
            Y[3] += X[i]

    assert_reported(kernel_of(body), r"race between T.Parallel iterations on Y\[3\]", "Y[3] += X[i]")


def test_threads_that_write_one_element():
    @T.macro
    def body(X, Y, bx, tx):
        Y[5] = X[tx]

    assert_reported(kernel_of(body), r"race between threads on Y\[5\]", "Y[5] = X[tx]")


def test_threads_that_pass_values_through_global_memory_with_no_barrier():
    @T.macro
    def body(X, Y, bx, tx):
        X[tx] = 0
        Y[tx] = X[N - 1 - tx]

    assert_reported(kernel_of(body), r"race between threads on X\[63\]", "X[tx] = 0", "Y[tx] = X[N - 1 - tx]")


def test_blocks_that_write_one_element():
    @T.macro
    def body(X, Y, bx, tx):
        T.fill(Y, bx)

    assert_reported(kernel_of(body, 2), r"race between blocks on Y\[0\]", "T.fill(Y, bx)")


def test_a_block_that_reads_what_another_writes():
    @T.macro
    def body(X, Y, bx, tx):
        if bx == 0:
            T.copy(X, Y)
        else:
            X[7] = 0

    assert_reported(kernel_of(body, 2), r"race between blocks on X\[7\]", "T.copy(X, Y)", "X[7] = 0")


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_read_of_unwritten_memory(allocate):
    @T.macro
    def body(X, Y, bx, tx):
        tile = allocate((N,), "float32")
        T.copy(X[0:40], tile[0:40])
        T.copy(tile, Y)

    assert_reported(kernel_of(body), r"tile\[40\] is read before anything has written it", "T.copy(tile, Y)")


def test_a_product_into_an_accumulator_that_was_not_cleared():
    @T.macro
    def body(X, Y, bx, tx):
        a, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
        T.clear(a)
        T.gemm(a, a, total)

    assert_reported(kernel_of(body), r"total\[0, 0\] is read before", "T.gemm(a, a, total)")


def test_an_on_chip_index_out_of_range():
    @T.macro
    def body(X, Y, bx, tx):
        tile = T.alloc_shared((N,), "float32")
        T.copy(X, tile)
        Y[tx] = tile[tx + 1]

    assert_reported(kernel_of(body), r"tile\[64\] is out of range", "Y[tx] = tile[tx + 1]")


def test_an_output_left_partly_unwritten():
    @T.macro
    def body(X, Y, bx, tx):
        T.copy(X[0:60], Y[0:60])

    message = r"output Y is left partly unwritten: 4 of 64 elements, first Y\[60\]"
    assert_reported(kernel_of(body), message, "T.copy(X[0:60], Y[0:60])")


def test_a_wait_that_nothing_ends():
    @T.macro
    def body(X, Y, bx, tx):
        ready = T.alloc_barrier(N)
        T.mbarrier_wait_parity(ready, 0)

    assert_reported(kernel_of(body), "deadlock", "T.mbarrier_wait_parity(ready, 0)")


@pytest.mark.parametrize("wrong", [10.5, float("nan")])
def test_generated_code_that_disagrees(monkeypatch, wrong):
    @T.macro
    def body(X, Y, bx, tx):
        Y[tx] = X[tx] * 1.0

    launch = Kernel.launch
    spoiled = torch.tensor([9], device=DEVICE)
    monkeypatch.setattr(Kernel, "launch", lambda *args: launch(*args).index_fill(0, spoiled, wrong))
    message = rf"(?s)disagrees with the reference evaluator on 1 of 64 .*Y\[9\] is {wrong}, but should be 10"
    assert_reported(kernel_of(body), message, "Y[tx] = X[tx] * 1.0")


@T.macro
def same_value(X, Y, bx, tx):
    for k in T.serial(N):
        Y[k] = X[k]


@T.macro
def exchange(X, Y, bx, tx):
    tile = T.alloc_shared((N,), "float32")
    tile[N - 1 - tx] = X[tx]
    T.sync_threads()
    Y[tx] = tile[N - 1 - tx]


@T.macro
def guarded_reads(X, Y, bx, tx):
    tile = T.alloc_shared((2 * N,), "float32")
    T.copy(X, tile[0:N])
    for i in T.Parallel(3 * N):
        if i < N and tile[i] > 0:
            Y[i] = T.if_then_else(i < N, tile[i], tile[i + N]) + X[i + N]


@triton.jit
def twice(x):
    return x + x


@triton.jit
def row_sums(tile):
    return tl.sum(tile, 1)


@T.macro
def through_triton(X, Y, bx, tx):
    tile, sums = T.alloc_fragment((N, 3), "float32"), T.alloc_fragment((N,), "float32")
    for i, j in T.Parallel(N, 3):
        tile[i, j] = T.call_triton(twice, X[i]) * j / 6
    T.call_triton(row_sums, tile, out=sums)
    T.copy(sums, Y)


@pytest.mark.parametrize("body", [same_value, exchange, guarded_reads, through_triton])
def test_a_sound_program_gives_what_a_call_gives(body):
    torch.testing.assert_close(kernel_of(body, 2).sanitize(counting()), counting())


def test_atomics_do_not_race_and_the_arguments_change_once():
    @T.prim_func
    def tickets(Count: T.Tensor((1,), "int32"), Y: T.Tensor((3 * N,), "int32")):
        with T.Kernel(3, threads=N) as bx:
            Y[T.atomic_add(Count[0], 1, return_prev=True)] = bx

    count = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    assert tl2triton.compile(tickets, -1).sanitize(count).bincount().tolist() == [N] * 3
    assert count.item() == 3 * N


def test_memory_behind_an_address_changes_once():
    @T.prim_func
    def increment(Table: T.Tensor((1,), "int64")):
        with T.Kernel(1):
            X = T.make_tensor(Table[0], (4,), "float32")
            for i in T.Parallel(4):
                X[i] += 1

    x = torch.zeros(4)
    tl2triton.compile(increment).sanitize(torch.tensor([x.data_ptr()]))
    assert x.tolist() == [1] * 4

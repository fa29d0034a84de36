"""The spellings that TileLang has from TVM's script."""

import pytest
import torch

import tl2triton.language as T
from tests.tracing import counting, execute, fails, ints, run, zeros
from tl2triton import UnsupportedError


def test_launched_threads_make_kernels():
    n = T.dynamic("n")

    @T.prim_func
    def twice(X: T.Tensor((n, 3, 8), "int32"), Y: T.Tensor((n, 3, 8), "int32")):
        ty = T.env_thread("threadIdx.y")
        with T.launch_thread("blockIdx.x", n) as b, T.launch_thread("threadIdx.x", 8) as tx:
            T.launch_thread(ty, 3)
            Y[b, ty, tx] = X[b, ty, tx] + 100
        tx = T.launch_thread("threadIdx.x", 24)
        b = T.launch_thread("blockIdx.y", n)
        X[b, tx // 8, tx % 8] = Y[n - 1 - b, tx // 8, tx % 8]

    execute(twice, x := counting(2, 3, 8), zeros(2, 3, 8))
    assert torch.equal(x, counting(2, 3, 8).flip(0) + 100)
    assert [kernel.threads for kernel in twice.program.kernels] == [24, 24]


def test_bound_loops_make_a_kernel():
    @T.prim_func
    def numbered(Y: T.Tensor((3, 4), "int32")):
        for b in T.thread_binding(1, 3, thread="blockIdx.x"):
            for t in T.thread_binding(4, thread="threadIdx.x"):
                Y[b, t] = b * 4 + t

    execute(numbered, out := zeros(3, 4))
    assert out.tolist() == [[0] * 4, [4, 5, 6, 7], [8, 9, 10, 11]]


def test_a_safe_value_lasts_for_its_block():
    @run(ints(5), ints(6), out := zeros(5, 2), threads=2)
    def _(X, Z, Y):
        T.copy(X[0:2], Y[0, :])
        with T.sblock("outer"):
            with T.sblock("inner"):
                T.copy(X[0:2], Y[1, :])
                T.annotate_safe_value({X: -2, Z: -3})
                T.copy(Z[0:2], Y[2, :])
            T.annotate_safe_value({X: -1})
            X[0] = 7
            T.sync_threads()
            T.copy(X[0:2], Y[3, :])
        T.copy(X[0:2], Y[4, :])

    assert out.tolist() == [[5, 0], [5, -2], [6, -3], [7, -1], [7, 0]]


def test_a_launch_must_agree_with_its_kernel():
    @run(out := zeros(32), threads=32)
    def _(Y):
        with T.launch_thread("threadIdx.x", 32) as tx:
            Y[tx] = tx

    assert torch.equal(out, counting(32))

    @fails("asks for 16 along threadIdx.x, the kernel has 32", threads=32, error=UnsupportedError)
    def _():
        T.launch_thread("threadIdx.x", 16)  # here

    @fails("before T.launch_thread", zeros(1))
    def _(Y):
        Y[0] = T.env_thread("blockIdx.x")  # here

    with pytest.raises(UnsupportedError, match="threadIdx.x is launched too late"):

        @T.prim_func
        def late():
            T.launch_thread("threadIdx.y", 2)
            T.launch_thread("threadIdx.x", 2)


def test_where_governs_the_whole_of_its_block():
    @run(out := zeros(2, 3, 4), threads=4, blocks=2)
    def _(Y):
        b, t = T.get_block_binding(), T.get_thread_binding()
        with T.sblock("part"):
            Y[b, 0, t] = 1
            T.where(t < 2)
            Y[b, 1, t] = 2
        Y[b, 2, t] = 3
        T.where(b == 1)

    assert out.tolist() == [[[0] * 4] * 3, [[1, 1, 0, 0], [2, 2, 0, 0], [3] * 4]]

    @fails("directly inside", zeros(1))
    def _(Y):
        for i in T.serial(2):
            T.where(i < 1)  # here

    @fails("share of a tile operation", zeros(64), threads=64, error=UnsupportedError)
    def _(Y):
        T.where(T.get_thread_binding() < 32)  # here
        T.fill(Y, 1)


def test_a_store_may_have_a_step():
    @run(counting(8), out := zeros(3, 10))
    def _(X, Y):
        Y[0, 1:8:2] = X[4:8]
        Y[1, ::3] = 9
        Y[2, 8:3:-2] = T.Ramp(1, 1, 4)

    assert out.tolist() == [[0, 4, 0, 5, 0, 6, 0, 7, 0, 0], [9, 0, 0] * 3 + [9], [0, 0, 4, 0, 3, 0, 2, 0, 1, 0]]

    @fails("has 4 element", zeros(8))
    def _(X):
        X[0:8:2] = X[0:2]  # here

    @fails("has a step", zeros(8), error=UnsupportedError)
    def _(X):
        X[0:4] = X[0:8:2]  # here


def test_expressions():
    @run(ints(7, -1000), out := zeros(8))
    def _(X, Y):
        v, first, part = T.var("int32"), X[0], X[0:2]
        Y[0] = T.Let(v * v, where={v: first + 1})
        Y[1] = T.Call("int32", "tirx.call_pure_extern", [T.StringImm("__popc"), first])
        Y[2] = T.Call("int32", "tirx.abs", [first - 8])
        Y[3] = T.q_multiply_shift(X[1], 3 << 29, 31, -2)
        Y[4] = T.q_multiply_shift(X[1], 3 << 29, 31, first)
        X[0] = 5
        Y[5] = T.get_let_value(first)
        T.copy(T.get_let_value(part), Y[6])
        assert T.has_let_value(first) and not T.has_let_value(T.get_thread_binding())

    assert out.tolist() == [64, 3, 1, -187, -96000, 5, 5, -1000]


def test_outputs_and_pass_configs_are_attributes():
    @T.prim_func
    def pair(X: T.Tensor((1,), "int32")):
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        A, B = T.empty((1,), "int32"), T.empty((1,), "int32")
        with T.Kernel(1, threads=1):
            A[0], B[0] = X[0], -X[0]
        return B, A

    assert pair.attrs["tilelang_out_idx"] == [-1, -2]
    assert pair.attrs["tilelang_pass_configs"] == {"tl.enable_fast_math": True}
    assert [out.item() for out in execute(pair, ints(3))] == [-3, 3]


def test_a_pointer_parameter():
    @T.prim_func
    def second(X: T.Ptr("int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            Y[0] = T.make_tensor(X, (2,), "int32")[1]

    execute(second, ints(3, 4), out := zeros(1))
    assert out.item() == 4


def test_which_types_a_product_may_mix():
    T.validate_gemm_ab_dtypes("float8_e5m2", T.float4_e2m1fn, allow_f8f6f4_mixed=True)
    assert T.is_f8f6f4_family("float6_e2m3fn") and not T.is_f8f6f4_family("float64")
    with pytest.raises(ValueError, match="cannot mix int8 with float8_e5m2"):
        T.validate_gemm_ab_dtypes("int8", "float8_e5m2", allow_f8f6f4_mixed=True)

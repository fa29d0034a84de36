"""Factories, eager-style functions and `kernel`."""

from typing import Any

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton import CompileError, Kernel
from tl2triton.profiler import KernelParam


def scaled_by(n, factor, dtype="int32"):
    @T.prim_func
    def scaled(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i] * factor

    return scaled


def row_sums(X, bias: T.int32 = 0, *, block=4):
    M, N = T.const("M, N")
    X: T.Tensor[[M, N], T.int32]
    total, copied = T.empty((M,), T.int32), T.empty(M, N, dtype="int32")
    with T.Kernel(T.ceildiv(M, block)) as b:
        tile, sums = T.alloc_fragment((block, N), "int32"), T.alloc_fragment((block,), "int32")
        T.copy(X[b * block, 0], tile)
        T.fill(sums, bias)
        T.reduce_sum(tile, sums, clear=False)
        T.copy(sums, total[b * block])
        T.copy(tile, copied[b * block, 0])
    return copied, total


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32, device=DEVICE).reshape(shape)


def test_a_factory_gives_one_kernel_for_each_set_of_arguments():
    make = tl2triton.jit(out_idx=-1, target="auto", execution_backend="cython")(scaled_by)
    assert make(3, 2)(counting(3)).tolist() == [0, 2, 4]
    assert make(3, 2) is make(factor=2, n=3) is make.compile(3, 2, "int32")
    assert len({make(3, 1), make(3, 1.0), make(3, True), make(3, 0.0), make(3, -0.0)}) == 5
    assert (make.missing(n=3), make.get_tir(3, 2).program.name) == (["factor"], "scaled")


def test_an_eager_function_is_built_once_for_each_shape():
    function = tl2triton.jit(row_sums)
    for shape in ((5, 3), (2, 6), (5, 3)):
        copied, total = function(data := counting(*shape), bias=shape[1])
        assert torch.equal(copied, data) and total.tolist() == (data.sum(1) + shape[1]).tolist()
    assert function.resolve(data)[0] is function.compile(M=5, N=3) is function.compile(T.Tensor((5, 3), "int32"))
    assert function.resolve(data, block=2)[0] is not function.resolve(data)[0]
    assert function.get_kernel_source() == function.compile(data).get_kernel_source()


def test_sizes_come_from_strides_and_keywords():
    @tl2triton.jit
    def column(X, Absent):
        n, step, value = T.const("n step value")
        Absent: T.Tensor((n,), T.int32)
        X: T.StridedTensor[[n], [step], T.int32]
        with T.Kernel(n, threads=1) as i:
            X[i] = value + step

    for value in (10, 20):
        column((data := counting(3, 2))[:, 1], None, value=value)
        assert data[:, 1].tolist() == [value + 2] * 3
    assert column.missing(n=3) == ["step", "value"]


def test_int_and_any_in_an_annotation_come_from_the_call():
    @tl2triton.jit
    def flattened(X: T.StridedTensor[[int, int], [int, 1], Any]):
        rows, columns = X.shape
        out = T.empty(rows * columns, dtype=X.dtype)
        with T.Kernel(rows) as row:
            T.copy(X[row, :], out[row * columns])
        return out

    for data in (counting(2, 3), counting(2, 3).half(), counting(2, 5)[:, 1:4]):
        assert torch.equal(result := flattened(data), data.flatten()) and result.dtype == data.dtype


def test_a_function_with_no_tensors_may_be_either_style():
    @tl2triton.jit
    def ramp(n: T.int32, step=1):
        out = T.empty((n,), "int32")
        with T.Kernel(n, threads=1) as i:
            out[i] = i * step
        return out

    assert [ramp(3).tolist(), ramp(2, 5).tolist()] == [[0, 1, 2], [0, 5]]
    assert isinstance(tl2triton.jit(lambda n: scaled_by(n, 2))(4), Kernel)


def test_kernel_takes_every_style():
    n = T.dynamic("n")

    @tl2triton.kernel(out_idx=[-1])
    def negated(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=1) as i:
            Y[i] = -X[i]

    assert isinstance(negated, Kernel) and negated(counting(2)).tolist() == [0, -1]
    assert tl2triton.kernel(out_idx=1)(scaled_by)(2, 3)(counting(2)).tolist() == [0, 3]
    assert tl2triton.kernel(row_sums)(counting(1, 3))[1].tolist() == [3]
    assert isinstance(tl2triton.jit(scaled_by(2, 3)), Kernel)


def test_par_compile_keeps_order_and_can_skip_failures():
    kernels = tl2triton.jit(scaled_by).par_compile([(2, 3), {"n": 2, "factor": "x"}], ignore_error=True)
    assert kernels[0].program.params[0].dims == (2,) and kernels[1] is None
    assert [kernel.out_idx for kernel in tl2triton.par_compile([scaled_by(2, 3)], out_idx=-1)] == [[1]]


@pytest.mark.parametrize("warm", [False, True])
def test_bad_calls_name_the_argument(warm):
    factory, eager = tl2triton.jit(scaled_by), tl2triton.jit(row_sums)
    if warm:
        factory(2, 3), eager.resolve(counting(2, 2))
    for error, message, call in [
        (TypeError, "factor", lambda: factory(2)),
        (TypeError, "'factr'", lambda: factory(2, 3, factr=3)),
        (TypeError, "factor .* hashable", lambda: factory(2, bytearray())),
        (TypeError, "X", lambda: eager()),
        (TypeError, "X must be a tensor, got list", lambda: eager([1])),
        (ValueError, "X must have 2 dimension", lambda: eager(counting(4))),
        (TypeError, "give N=", lambda: eager.compile(M=2)),
        (ValueError, "takes no out_idx", lambda: tl2triton.jit(row_sums, out_idx=0)(counting(2, 2))),
        (CompileError, "returned `None`", lambda: tl2triton.jit(lambda: None)()),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.warns(UserWarning, match="no parameter or T.const named blok"):
        eager.compile(M=2, N=2, blok=8)


def test_tilelangs_members_describe_the_function_and_its_kernel():
    make = tl2triton.jit(scaled_by, target="sm_80", verbose=True)
    assert (make.mode, make.target, make.verbose, make.compile_flags) == ("auto", "sm_80", True, None)
    kernel = make(4, 2)
    assert make.is_lazy_mode() and make.func_source.startswith("def scaled_by(")
    ((name, usage),) = kernel.resource_usage.items()
    assert (name, usage.n_spills) == ("scaled_kernel", 0) and usage.n_regs == kernel.n_regs > 0
    assert kernel.n_max_threads == 32 * kernel.lowered().kernels[0].num_warps
    assert [KernelParam.from_buffer(param) for param in kernel.prim_func.params] == kernel.params
    assert KernelParam.from_var(T.dynamic("n")) == KernelParam("int32", [], "n")
    assert kernel.get_profiler().with_default_adapter(make(4, 0)).func is make(4, 0)

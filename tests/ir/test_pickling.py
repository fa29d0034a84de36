"""A program that is pickled or copied compiles to the same code."""

import copy
import copyreg
import io
import pickle

import pytest

import tl2triton
import tl2triton.language as T
from tl2triton.ir import build
from tl2triton.ir.expr import Expr, Var


def matmul():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((rows, 64))):
        with T.Kernel(T.ceildiv(rows, 64)) as block:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[block * 64, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, total)
            T.copy(total, C[block * 64, 0])

    return main


class ReleasePickler(pickle.Pickler):
    """Writes an expression as the first release did: a plain object, with whatever it had remembered."""

    def reducer_override(self, item):
        if not isinstance(item, Expr):
            return NotImplemented
        state = {name: value for name, value in vars(item).items() if name not in ("depth", "size", "indirection")}
        return copyreg.__newobj__, (type(item),), state


def through_release_pickle(item):
    file = io.BytesIO()
    ReleasePickler(file).dump(item)
    return pickle.loads(file.getvalue())


def through_pickle(item):
    return pickle.loads(pickle.dumps(item))


@pytest.mark.parametrize("copied", [through_pickle, through_release_pickle, copy.deepcopy])
def test_a_copied_program_gives_the_same_source(copied):
    function = matmul()
    kernel = tl2triton.compile(function)
    source = kernel.get_kernel_source(target="sm_90")
    twin = tl2triton.compile(copied(function))
    assert twin.get_kernel_source(target="sm_90") == source
    assert twin.fingerprint == kernel.fingerprint
    assert copied(kernel).get_kernel_source(target="sm_90") == source


@pytest.mark.parametrize("copied", [through_pickle, copy.deepcopy])
def test_a_deep_expression_is_copied_and_interned(copied):
    def chain(x):
        for _ in range(2000):
            x = build.add(build.mul(x, x), 1)
        return x

    x = Var("x")
    y, twin = copied((x, chain(x)))
    assert y is not x
    assert twin is chain(y)

"""Triton gives each variable the type that the lowered IR says it has."""

from dataclasses import replace

import pytest
from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend
from triton.compiler.errors import CompileTimeAssertionFailure

import tl2triton
import tl2triton.language as T
from tests.lir.programs import op
from tl2triton.ir.dtypes import INT8
from tl2triton.lir.nodes import Assign, Do
from tl2triton.lir.types import Opaque
from tl2triton.lir.visit import map_blocks


def asserting(body, believed):
    """The body, with static assertions of its type after each assignment of numbers."""
    out = []
    for stmt in body:
        out.append(map_blocks(stmt, lambda block: asserting(block, believed)))
        if isinstance(stmt, Assign) and not isinstance(stmt.target.type.dtype, Opaque):
            wanted = believed(stmt.target.type)
            for query, answer in (("dtype_of", wanted.dtype), ("shape_of", wanted.shape)):
                out.append(Do(op("static_assert", op("==", op(query, stmt.target), answer), f"not {wanted}")))
    return tuple(out)


def check_types(kernel, believed=lambda type_: type_):
    """Runs only Triton's front end, which is what types the code."""
    variant = kernel.variant("sm_90")
    kernels = tuple(replace(each, body=asserting(each.body, believed)) for each in variant.lowered.kernels)
    variant.lowered = replace(variant.lowered, kernels=kernels)
    for request in variant.requests.values():
        backend, context = make_backend(request.gpu), ir.context()
        options = backend.parse_options(dict(request.options))
        ir.load_dialects(context)
        backend.load_dialects(context)
        parts = backend.get_codegen_implementation(options), backend.get_module_map()
        request.ast_source.make_ir(request.gpu, options, *parts, context)


def mixed(dtype):
    @T.prim_func
    def main(X: T.Tensor((24, 40), dtype), Y: T.Tensor((24,), dtype), Count: T.Tensor((1,), "int32")):
        with T.Kernel(2) as bx:
            tile, row = T.alloc_fragment((24, 40), dtype), T.alloc_fragment((24,), dtype)
            for i, j in T.Parallel(24, 40):
                low = T.min(X[i, j] * 3, X[i, 0] + 1)
                tile[i, j] = T.if_then_else(low < 2, low, -low) - T.cast(bx, dtype)
            T.reduce_max(tile, row, dim=1)
            for i in T.Parallel(24):
                Y[i] = row[i] + tile[i, 3] + T.cast(T.atomic_add(Count[0], 1, return_prev=True), dtype)

    return tl2triton.compile(main)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "bfloat16", "float32", "float64"])
def test_triton_agrees_with_the_types(dtype):
    check_types(mixed(dtype))


def test_a_wrong_type_would_show():
    with pytest.raises(CompileTimeAssertionFailure, match="not int8"):
        check_types(mixed("float32"), lambda type_: replace(type_, dtype=INT8))

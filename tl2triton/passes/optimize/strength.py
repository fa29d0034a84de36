"""Replaces slow instructions by faster ones: conversions by additions, and divisions by products."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir import build, dtypes, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32
from tl2triton.ir.expr import Expr, Op
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import For, Gemm, Stmt
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.context import Context

_MANTISSA_BITS = {FLOAT16: 10, FLOAT32: 23}


def share_reciprocals(kernel: Kernel, context: Context) -> Kernel:
    """Under fast math, `x[i, j] / y[i]` takes one reciprocal for each row."""

    def change(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.name != "div" or node.dtype is not FLOAT32:
            return node
        x, y = node.args
        return build.mul(x, build.binary("div", 1.0, y)) if y.variables and y.variables < x.variables else node

    return replace(kernel, body=visit.rewrite_block(kernel.body, change)) if context.options.fast_math else kernel


def cheapen_conversions(kernel: Kernel, context: Context) -> Kernel:
    """Beside a product, converts small integers to floats by addition, which is four times as fast.

    An integer added to the bits of 1.5 * 2**m, where m is the width of the mantissa, gives that float plus the integer.
    """

    def change(loop: Stmt, scope: Scope) -> Stmt:
        if not isinstance(loop, For) or not any(isinstance(stmt, Gemm) for stmt in loop.body):
            return loop
        return visit.map_blocks(loop, lambda body: visit.rewrite_block(body, lambda node: _by_addition(node, scope)))

    if not has_product(kernel.body) or context.planned_for.backend != "cuda" or context.options.schedule == "literal":
        return kernel
    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _by_addition(node: Expr, scope: Scope) -> Expr:
    if not isinstance(node, Op) or node.name != "cast" or not node.dtype.is_float or node.dtype is FLOAT64:
        return node
    whole = node.args[0]
    if not whole.dtype.is_integer or (not whole.loads and node.dtype is FLOAT32):
        return node
    dtype = FLOAT16 if node.dtype is FLOAT16 else FLOAT32
    (low, high), half = scope.bounds(whole), 1 << _MANTISSA_BITS[dtype] - 1
    if low < -half or high >= half:
        return node
    base, word = build.const(3.0 * half, dtype), dtypes.integer(dtype.bits)
    bits = build.add(build.cast(whole, INT32), build.cast(build.reinterpret(base, word), INT32))
    return build.cast(build.sub(build.reinterpret(build.cast(bits, word), dtype), base), node.dtype)

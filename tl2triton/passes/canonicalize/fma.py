"""Says which product of a sum of products is fused into the addition.

In `x = a * b; x += c * d`, the compiler below may fuse either, and its choice depends on the code around. Two kernels
with the same arithmetic would then round differently.
"""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import FLOAT32
from tl2triton.ir.expr import Expr, Op
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Stmt, Store
from tl2triton.passes.context import Context


def _is(name: str, node: Expr) -> bool:
    return isinstance(node, Op) and node.name == name and node.dtype is FLOAT32


def fuse_multiply_adds(kernel: Kernel, context: Context) -> Kernel:
    if not context.options.fp_fusion:
        return kernel
    stores = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Store) and stmt.target.buffer.on_chip]
    products = {stmt.target.buffer for stmt in stores if _is("mul", stmt.value)}

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and stmt.target.buffer in products and _is("add", stmt.value):
            for old, update in (stmt.value.operands, stmt.value.operands[::-1]):
                if old is stmt.target and _is("mul", update):
                    return replace(stmt, value=build.function("fma", *update.operands, old))
        return stmt

    return replace(kernel, body=visit.transform(kernel.body, change)) if products else kernel

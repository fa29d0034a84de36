"""Keeps `wgmma` from summing in fp16.

Triton unpacks such a sum's registers before it waits for the product, and ptxas may then drop whole products.
"""

from __future__ import annotations

from dataclasses import replace

from tl2triton.hardware.target import PORTABLE, Target
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import FLOAT16, FLOAT32
from tl2triton.ir.expr import Expr, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Gemm, Stmt, Store
from tl2triton.passes.context import Context


def can_sum_halves(target: Target) -> bool:
    return not target.has_wgmma and target is not PORTABLE


def widen_accumulators(kernel: Kernel, context: Context) -> Kernel:
    """Holds them as fp32, so that a loop of products need not convert in each step. A read still gives fp16."""
    if can_sum_halves(context.facts.target):
        return kernel
    stmts = list(visit.walk(kernel.body))
    others = visit.written(stmt for stmt in stmts if not (isinstance(stmt, Store | Gemm) or visit.blocks(stmt)))
    sums = (stmt.c.target.buffer for stmt in stmts if isinstance(stmt, Gemm))
    halves = (x for x in sums if x.dtype is FLOAT16 and x.space is Space.FRAGMENT and x not in others)
    wide = {buffer: replace(buffer, dtype=FLOAT32) for buffer in halves}
    for buffer in wide:
        context.note("buffer", buffer.name, "summed in fp32", "Triton's fp16 sums can be wrong on sm_90", buffer.loc)

    @visit.bottom_up
    def read(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in wide:
            return build.cast(Load(wide[node.buffer], node.indices), FLOAT16)
        return node

    def place(target: Load) -> Load:
        return Load(wide[target.buffer], tuple(map(read, target.indices)))

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and stmt.target.buffer in wide:
            return replace(stmt, target=place(stmt.target), value=build.cast(read(stmt.value), FLOAT32))
        if isinstance(stmt, Gemm) and stmt.c.target.buffer in wide:
            stmt = replace(stmt, c=replace(stmt.c, element=place(stmt.c.target)))
        return visit.map_expressions(stmt, read)

    return replace(kernel, body=visit.transform(kernel.body, change)) if wide else kernel

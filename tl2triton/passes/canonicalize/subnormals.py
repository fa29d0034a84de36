"""Gives fp32 arithmetic the meaning of nvcc's `--ftz=true`: a subnormal operand or result is a zero of its sign.

As on the GPU, a value that is only moved keeps its bits, and the tensor cores flush nothing.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tl2triton.ir import build, ops, visit
from tl2triton.ir.dtypes import FLOAT32, FLOAT64
from tl2triton.ir.expr import Expr, Op, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, Let, Reduce, Scan, Stmt, While
from tl2triton.passes.analysis.rewriting import copy_tile
from tl2triton.passes.context import Context

_SMALLEST_NORMAL = 2.0**-126
_LARGEST_REPEATED = 32
_MOVES = ("select", "reinterpret", "address", "copysign", "fast_copysign")


def flush_subnormals(kernel: Kernel, context: Context) -> Kernel:
    if not context.options.flush_subnormals:
        return kernel
    return replace(kernel, body=visit.transform(kernel.body, lambda stmt: _Flusher(stmt).statements()))


class _Flusher:
    """Rewrites one statement. Flushing uses a value twice, so a large one is bound to a variable first."""

    def __init__(self, stmt: Stmt) -> None:
        self.stmt, self.lets = stmt, list[Let]()
        self.rewritten = cache(self._rewritten)

    def statements(self) -> Block:
        stmt = self.stmt
        if isinstance(stmt, Reduce | Scan) and stmt.target.element.dtype is FLOAT32:
            # The largest or smallest value needs flushing only once it is found.
            terms = self.operand(stmt.source.element, build.TRUE) if stmt.op == "add" else stmt.source.element
            totals = replace(stmt.target, element=_flushed(stmt.target.element))
            return replace(stmt, source=replace(stmt.source, element=terms)), copy_tile(totals, stmt.target, stmt)
        changed = visit.map_expressions(stmt, lambda node: self.rewritten(node, build.TRUE))
        if isinstance(changed, Atomic | Collective) and changed.op in ops.COLLECTIVES:
            changed = replace(changed, value=_flushed(changed.value))
        return (*self.lets, changed)

    def operand(self, node: Expr, reached: Expr) -> Expr:
        rewritten = self.rewritten(node, reached)
        return rewritten if _computes(node) else _flushed(self.named(rewritten, reached))

    def _rewritten(self, node: Expr, reached: Expr) -> Expr:
        """`reached` holds where the selections around the node choose it."""
        if isinstance(node, Op) and node.name == "select":
            test = self.rewritten(node.args[0], reached)
            arms = zip(node.args[1:], (test, build.unary("not", test)), strict=True)
            guarded = ((arm, build.select(reached, chosen, False) if arm.loads else build.TRUE) for arm, chosen in arms)
            return build.select(test, *(self.rewritten(*arm) for arm in guarded))
        if not _computes(node):
            return build.rebuild(node, [self.rewritten(operand, reached) for operand in node.operands])
        result = build.rebuild(node, [self.operand(operand, reached) for operand in node.operands])
        return _flushed(self.named(result, reached))

    def named(self, node: Expr, reached: Expr) -> Expr:
        is_pinned = isinstance(self.stmt, While) or visit.tiles(self.stmt)
        if node.dtype is not FLOAT32 or node.size <= _LARGEST_REPEATED or is_pinned:
            return node
        self.lets.append(Let(Var("value", FLOAT32), build.select(reached, node, 0.0), loc=self.stmt.loc))
        return self.lets[-1].var


def _computes(node: Expr) -> bool:
    if not isinstance(node, Op) or node.name in _MOVES:
        return False
    narrow = [side.dtype for side in (node, *node.args) if side.dtype.is_float and side.dtype not in (FLOAT32, FLOAT64)]
    return not (node.name == "cast" and narrow)


def _flushed(node: Expr) -> Expr:
    if node.dtype is not FLOAT32:
        return node
    is_normal = build.binary("ge", build.unary("abs", node), _SMALLEST_NORMAL)
    return node if is_normal is build.TRUE else build.mul(node, build.cast(is_normal, FLOAT32))

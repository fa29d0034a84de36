"""C's integer promotion: arithmetic on 8- and 16-bit integers is done in int32 until its result is kept.

The user still sees the narrow type, so the widening is a rewrite of the finished body.
"""

from __future__ import annotations

from functools import cache

from tl2triton.ir import build, ops, visit
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Expr, Op
from tl2triton.ir.stmt import Block

_OVERFLOWING = frozenset(("add", "sub", "mul", "shl", "neg", "abs", "not"))
_SEES_HIGH_BITS = frozenset(
    ("cast", "shr", "abs", "min", "max", "floordiv", "floormod", "truncdiv", "truncmod", "ceildiv", *ops.COMPARISONS)
)
_PASSING = (_SEES_HIGH_BITS - {"cast"}) | {"and", "or", "xor"}


def is_narrow_arithmetic(node: Expr) -> bool:
    is_narrow = node.dtype.is_integer and node.dtype.bits < 32
    return is_narrow and isinstance(node, Op) and (node.name in _OVERFLOWING or node.name in _PASSING)


def promote_integers(body: Block) -> Block:
    @cache
    def may_overflow(node: Expr) -> bool:
        return is_narrow_arithmetic(node) and (node.name in _OVERFLOWING or any(map(may_overflow, node.operands)))  # type: ignore[attr-defined]

    @cache
    def widened(node: Expr) -> Expr:
        if may_overflow(node):
            return build.rebuild(node, [widened(operand) for operand in node.operands])
        return build.cast(rewritten(node), INT32)

    @cache
    def rewritten(node: Expr) -> Expr:
        if isinstance(node, Op) and node.name in _SEES_HIGH_BITS and any(map(may_overflow, node.args)):
            return build.cast(build.rebuild(node, [widened(operand) for operand in node.args]), node.dtype)
        return build.rebuild(node, [rewritten(operand) for operand in node.operands])

    return visit.transform(body, lambda stmt: visit.map_expressions(stmt, rewritten))

"""C's integer promotion: arithmetic on 8- and 16-bit integers is done in int32 until its result is kept.

The user still sees the narrow type, so the widening is a rewrite of the finished body.
"""

from __future__ import annotations

from tl2triton.ir import build, ops, visit
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Expr, Op, post_order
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
    promoted = promoter()
    return visit.transform(body, lambda stmt: visit.map_expressions(stmt, promoted))


def promoter() -> visit.Rewrite:
    """The rewrite of one expression. Any part of its result may be kept in a variable of that part's type."""
    rewritten: dict[Expr, Expr] = {}
    overflowing: dict[Expr, Expr] = {}
    """Each narrow node that may overflow, computed in int32."""

    def in_int32(node: Expr) -> Expr:
        return build.rebuild(node, [overflowing.get(x) or build.cast(rewritten[x], INT32) for x in node.operands])

    def promoted(root: Expr) -> Expr:
        for node in post_order(root, skip=rewritten.__contains__):
            name, inherits = getattr(node, "name", ""), not overflowing.keys().isdisjoint(node.operands)
            if is_narrow_arithmetic(node) and (inherits or name in _OVERFLOWING):
                overflowing[node] = in_int32(node)
            if inherits and name in _SEES_HIGH_BITS:
                rewritten[node] = build.cast(in_int32(node), node.dtype)
            else:
                rewritten[node] = build.rebuild(node, [rewritten[operand] for operand in node.operands])
        return rewritten[root]

    return promoted

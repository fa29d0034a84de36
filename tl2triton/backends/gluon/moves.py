"""Turns selections of floats into predicated moves, in code that does little but compare and select.

Both of those run on a multiprocessor's integer unit, at half rate, while a move can run on the idle multiplier.
Leaving the integers as they are keeps the two about level.
"""

from __future__ import annotations

from collections import Counter

from tl2triton.backends.gluon import ptx, ssa
from tl2triton.ir import ops, visit
from tl2triton.ir.dtypes import FLOAT32
from tl2triton.ir.expr import Apply, Expr, Op, post_order

_FEWEST = 128
_FREE = ("cast", "reinterpret", "and", "or", "not")
"""These mostly take no instruction of their own."""


def move_instead_of_selecting(body: ssa.Block) -> ssa.Block:
    nodes = list(post_order(*(x for node in ssa.walk(body) for x in ssa.operands(node))))
    names = Counter(node.name for node in nodes if isinstance(node, Op) and node.name not in _FREE)
    if names["select"] < _FEWEST or sum(names[name] for name in ("select", *ops.COMPARISONS)) < 0.75 * names.total():
        return body

    def change(node: Expr) -> Expr:
        if isinstance(node, Op) and node.name == "select" and node.dtype is FLOAT32 and node.args[2].variables:
            test, new, old = node.args
            return Apply(ptx.MOVE_IF, (old, new, test), node.dtype)
        return node

    return ssa.map_values(body, visit.bottom_up(change))

"""Moves the long conditions of while loops into assignments, where their parts can be given names."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.lir.nodes import Assign, Block, Lowered, Stmt, Symbol, Value, While, parts
from tl2triton.lir.visit import map_blocks, post_order

_LONG_CONDITION = 200


def assign_long_conditions(lowered: Lowered) -> Lowered:
    """`while long: body` becomes `more = long; while more: body; more = long`."""
    return replace(lowered, body=_rotated(lowered.body))


def _rotated(body: Block) -> Block:
    out: list[Stmt] = []
    for old in body:
        stmt = map_blocks(old, _rotated)
        if isinstance(stmt, While) and _is_long(stmt.condition):
            test = Assign(Symbol("more", stmt.condition.type), stmt.condition, loc=stmt.loc)
            out += [test, replace(stmt, condition=test.target, body=(*stmt.body, replace(test)))]
        else:
            out.append(stmt)
    return tuple(out)


def _is_long(condition: Value) -> bool:
    """Counts a shared part each time that it would be written."""
    sizes: dict[int, int] = {}
    for value in post_order([condition]):
        sizes[id(value)] = 1 + sum(sizes[id(part)] for part in parts(value))
        if sizes[id(value)] > _LONG_CONDITION:
            return True
    return False

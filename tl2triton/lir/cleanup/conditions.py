"""Moves the long conditions of while loops into assignments, where their parts can be given names."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.lir.nodes import Lowered, Stmt, Value, While, parts
from tl2triton.lir.rewrite import map_statements, with_flag
from tl2triton.lir.visit import post_order

_LONG_CONDITION = 200


def assign_long_conditions(lowered: Lowered) -> Lowered:
    return replace(lowered, body=map_statements(lowered.body, _shortened))


def _shortened(_: Stmt, stmt: Stmt) -> list[Stmt]:
    return with_flag(stmt) if isinstance(stmt, While) and _is_long(stmt.condition) else [stmt]


def _is_long(condition: Value) -> bool:
    """Counts a shared part each time that it would be written."""
    sizes: dict[int, int] = {}
    for value in post_order([condition]):
        sizes[id(value)] = 1 + sum(sizes[id(part)] for part in parts(value))
        if sizes[id(value)] > _LONG_CONDITION:
            return True
    return False

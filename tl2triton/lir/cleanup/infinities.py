"""Drops a maximum with minus infinity, or a minimum with infinity, where no result depends on it.

All that it does is to replace NaN, which a row of nothing but NaN reduces to. So it can go if its result only meets a
number in another maximum, as a running maximum does, or meets that row again in arithmetic, as in a softmax.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tl2triton.lir.cleanup.known import number_in
from tl2triton.lir.definitions import Definitions
from tl2triton.lir.nodes import Assign, Block, Call, Do, Expand, Literal, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import Trait
from tl2triton.lir.rewrite import map_values
from tl2triton.lir.visit import (
    assigned,
    blocks,
    has_trait,
    op_of,
    operands,
    post_order,
    reads_in,
    symbols_in,
    unconverted,
    values_in,
    walk,
)

_IDENTITIES = {"maximum": Literal(-math.inf), "minimum": Literal(math.inf)}
_KEEP_NAN = ("+", "-", "*", "/", "divide", "fma", "exp", "fast_exp", "exp2", "log", "fast_log", "log2", "fast_log2")
_MOST_FOLLOWED = 64
"""How many statements a difference is followed through."""


class _Holds(enum.Enum):
    """What a value holds in the rows that are all NaN."""

    NAN = enum.auto()
    BOUND = enum.auto()
    """The infinity; or NaN, were the operation dropped."""
    DIFFERENCE = enum.auto()


class _Rows(NamedTuple):
    holds: _Holds
    axes: tuple[int, ...] | None
    """The value's axes that number those rows, if they are known."""


def drop_infinite_bounds(lowered: Lowered) -> Lowered:
    bounds = [
        (value, block, position)
        for block in (lowered.body, *(inner for stmt in walk(lowered.body) for inner in blocks(stmt)))
        for position, stmt in enumerate(block)
        for value in values_in(operands(stmt) if isinstance(stmt, Assign) else ())
        if isinstance(value, Call) and value.op in _IDENTITIES and value.args[1] == _IDENTITIES[value.op]
    ]
    if not bounds:
        return lowered
    follower = _Follower(lowered)
    idle = {id(bound) for bound, block, position in bounds if follower.is_idle(bound, block[position:])}
    return replace(lowered, body=map_values(lowered.body, lambda old, new: parts(new)[0] if id(old) in idle else new))


def _float_source(value: Value) -> Value:
    while _converts(value):
        value = parts(value)[0]
    return value


def _converts(value: Value) -> bool:
    source = unconverted(value)
    return source is not value and all(x.type.dtype.is_float and x.type.dtype.bits >= 16 for x in (value, source))


class _Follower:
    def __init__(self, lowered: Lowered) -> None:
        self._definitions = Definitions(lowered.body)
        self._changed: set[Stmt] = set()
        """The assignments whose values change with the bounds dropped so far."""
        assignments = self._definitions.assignments
        self._numbers = {symbol for symbol in assignments if symbol.type.dtype.is_float} - set(lowered.params)
        """The variables that never hold NaN."""
        while lost := {x for x in self._numbers if not all(self._is_number(stmt.value) for stmt in assignments[x])}:
            self._numbers -= lost

    def _is_number(self, value: Value, depth: int = 4) -> bool:
        value = _float_source(value)
        if depth and op_of(value) in (*_IDENTITIES, "where"):
            found = (self._is_number(part, depth - 1) for part in parts(value)[-2:])
            return all(found) if op_of(value) == "where" else any(found)
        if isinstance(value, Symbol):
            return value in self._numbers
        return (number := number_in(value)) is not None and not math.isnan(number)

    def is_idle(self, bound: Call, rest: Block) -> bool:
        """`rest` is the statement that holds the bound, and what follows it in its block."""
        if bound.args[0].type != bound.type:
            return False
        rows: dict[Symbol, _Rows] = {}
        match _float_source(bound.args[0]):
            case Call("reduce_max" | "reduce_min", _, (tile, Literal(axis))):
                if isinstance(tile := _float_source(tile), Symbol):
                    rows[tile] = _Rows(_Holds.NAN, tuple(n for n in range(len(tile.type.shape)) if n != axis))
        changed: list[Assign] = []
        for stmt in rest[:_MOST_FOLLOWED]:
            if isinstance(stmt, Do):
                if _differs(self._rows_of(stmt, rows, bound)):
                    return False
                continue
            if isinstance(stmt, Assign):
                found = self._rows_of(stmt, rows, bound)
                rows.pop(stmt.target, None)
                rows.update({stmt.target: found} if found else {})
                changed += [stmt] if _differs(found) else []
                continue
            read = [rows.get(symbol) for symbol in reads_in((stmt,))]
            if any(map(_differs, [*read, *(rows.pop(symbol, None) for symbol in assigned((stmt,)))])):
                return False
        readers, followed = self._definitions.readers, set(rest[:_MOST_FOLLOWED])
        if any(not followed.issuperset(readers[stmt]) for stmt in changed):
            return False
        if any(_differs(found) and readers[symbol] for symbol, found in rows.items()):
            return False
        self._changed.update(changed)
        return True

    def _rows_of(self, stmt: Assign | Do, rows: dict[Symbol, _Rows], bound: Call) -> _Rows | None:
        found: dict[int, _Rows | None] = {}
        for value in post_order([stmt.value]):
            inner = [found[id(part)] for part in parts(value)]
            if value is bound:
                found[id(value)] = _Rows(_Holds.BOUND, tuple(range(len(bound.type.shape))))
            elif isinstance(value, Symbol):
                found[id(value)] = rows.get(value)
            elif op_of(value) == bound.op and self._meets_a_number(stmt, value, inner):
                found[id(value)] = None
            else:
                found[id(value)] = _passed_on(value, inner) if any(inner) else None
        return found[id(stmt.value)]

    def _meets_a_number(self, stmt: Stmt, value: Value, inner: Sequence[_Rows | None]) -> bool:
        for rows, other_rows, other in zip(inner, inner[::-1], parts(value)[::-1], strict=True):
            if rows and rows.holds is _Holds.BOUND and not other_rows and self._is_number(other, depth=0):
                return not any(self._definitions.only(stmt, x) in self._changed for x in symbols_in([other]))
        return False


def _differs(rows: _Rows | None) -> bool:
    return rows is not None and rows.holds is not _Holds.NAN


def _passed_on(value: Value, inner: Sequence[_Rows | None]) -> _Rows | None:
    first, given = inner[0], [rows for rows in inner if rows]
    if _converts(value):
        return first
    if first and first.axes is not None:
        if isinstance(value, Expand):
            places = [n for n, kept in enumerate(value.kept) if kept]
            return first._replace(axes=tuple(places[axis] for axis in first.axes))
        match value:
            case Call("reduce_add", _, (_, Literal(int() as axis))) if not _differs(first) and axis not in first.axes:
                return first._replace(axes=tuple(n - (n > axis) for n in first.axes))
    axes = given[0].axes if all(rows.axes == given[0].axes for rows in given) else None
    if op_of(value) in _KEEP_NAN or has_trait(value, Trait.COMPARES):
        if axes is not None and not all(map(_differs, given)):
            return _Rows(_Holds.NAN, axes) if op_of(value) in _KEEP_NAN else None
    else:
        axes = None
    return _Rows(_Holds.DIFFERENCE, axes) if any(map(_differs, given)) else None

"""Drops the bounds checks that always hold, where only the values given to a mutable variable show it.

As in the index algebra, sums and small multiples of a block's id or a loop's index are taken not to overflow.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.lir.cleanup.selections import both
from tl2triton.lir.definitions import Definitions
from tl2triton.lir.nodes import Assign, Call, Expand, Literal, Loop, Lowered, LoweredKernel, Stmt, Symbol, Value, parts
from tl2triton.lir.rewrite import map_statements, rewritten
from tl2triton.lir.visit import all_values, map_operands, op_of, operands, post_order, walk

Range = tuple[float, float]
"""An end is infinite where it depends on the size of the grid or of a loop."""

_MOST_CHANGES = 4
_LARGEST_STRIDE = 1 << 16


def drop_true_masks(lowered: Lowered) -> Lowered:
    if not any(_mask_of(value) for value in all_values(lowered.body)):
        return lowered
    true = _Ranges(lowered).true

    def kept(mask: Value) -> Value | None:
        if isinstance(mask, Expand):
            inner = kept(mask.value)
            return Expand(inner, mask.kept) if inner and inner.type.shape else inner
        if op_of(mask) == "&":
            a, b = map(kept, parts(mask))
            return both(a, b) if a and b else a or b
        return None if id(mask) in true else mask

    def access(old: Value, new: Value) -> Value:
        mask = _mask_of(old)
        if not (mask and isinstance(new, Call)) or true.isdisjoint(map(id, post_order([mask]))):
            return new
        if rest := kept(mask):
            return replace(new, keywords=tuple((name, rest if name == "mask" else x) for name, x in new.keywords))
        return replace(new, keywords=tuple(pair for pair in new.keywords if pair[0] not in ("mask", "other")))

    def statement(_: Stmt, stmt: Stmt) -> list[Stmt]:
        return [map_operands(stmt, lambda root: rewritten(root, access))]

    return replace(lowered, body=map_statements(lowered.body, statement)) if true else lowered


def _mask_of(value: Value) -> Value | None:
    return dict(value.keywords).get("mask") if isinstance(value, Call) and value.keywords else None


def _whole(value: Value) -> Range:
    return value.type.dtype.lowest, value.type.dtype.highest


class _Ranges:
    def __init__(self, lowered: Lowered) -> None:
        grid = lowered.grid if isinstance(lowered, LoweredKernel) else ()
        self._grid = [build.as_int(extent) or math.inf for extent in grid]
        self._definitions = Definitions(lowered.body)
        self._known: dict[Assign | Symbol, Range] = {x: _whole(x) for x in lowered.params if x.type.dtype.is_integer}
        self._changes: Counter[Symbol] = Counter()
        self.true: set[int] = set()
        """The ids of the comparisons that always hold."""
        self._changed = True
        while self._changed:
            self._changed, self.true = False, set()
            for stmt in walk(lowered.body):
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        found: dict[int, Range] = {}
        for value in post_order(operands(stmt)):
            inner = [found.get(id(part)) for part in parts(value)]
            match op_of(value), inner:
                case ("<", [(_, high), (low, _)]) if high < low:
                    self.true.add(id(value))
                case (">=", [(low, _), (_, high)]) if low >= high:
                    self.true.add(id(value))
            if value.type.dtype.is_integer:
                found[id(value)] = self._range(stmt, value, inner)
        if isinstance(stmt, Assign) and id(stmt.value) in found:
            self._known[stmt] = found[id(stmt.value)]
            self._learn(stmt.target, self._known[stmt])
        elif isinstance(stmt, Loop):
            (low, _), (_, stop), (step, _) = (found[id(bound)] for bound in (stmt.start, stmt.stop, stmt.step))
            high = math.inf if stop >= INT32.highest else max(low, stop - 1)
            self._known[stmt.index] = (low, high) if step > 0 and low >= 0 else _whole(stmt.index)

    def _learn(self, symbol: Symbol, new: Range) -> None:
        old = self._known.setdefault(symbol, new)
        joined = min(old[0], new[0]), max(old[1], new[1])
        if joined != old and old != _whole(symbol):
            self._changes[symbol] += 1
            self._known[symbol] = joined if self._changes[symbol] < _MOST_CHANGES else _whole(symbol)
            self._changed |= bool(self._definitions.readers[symbol])

    def _range(self, stmt: Stmt, value: Value, inner: list[Range | None]) -> Range:
        lowest, highest = whole = _whole(value)
        if isinstance(value, Symbol):
            return self._known.get(self._definitions.only(stmt, value) or value, whole)
        low, high = self._exact(value, inner) or whole
        is_open = high == math.inf and low >= 0 and value.type.dtype in (INT32, INT64)
        return (low, high) if lowest <= low and (high <= highest or is_open) else whole

    def _exact(self, value: Value, inner: list[Range | None]) -> Range | None:
        if isinstance(value, Literal) and isinstance(value.value, int):
            return value.value, value.value
        match "to" if isinstance(value, Expand) else op_of(value), inner:
            case "to" | "cast", [(a, b), *_] if b < math.inf or value.type.dtype in (parts(value)[0].type.dtype, INT64):
                return a, b
            case "arange", [(start, _), (stop, _)]:
                return start, stop - 1
            case "program_id", [(axis, _)]:
                return 0, (self._grid[int(axis)] if axis < len(self._grid) else math.inf) - 1
            case "where", [_, (a, b), (c, d)]:
                return min(a, c), max(b, d)
            case "minimum", [(a, b), (c, d)]:
                return min(a, c), min(b, d)
            case "maximum", [(a, b), (c, d)]:
                return max(a, c), max(b, d)
            case "+", [(a, b), (c, d)]:
                return a + c, b + d
            case "*", [(a, b), (c, d)] if a >= 0 and 0 < c == d < _LARGEST_STRIDE:
                return a * c, b * c
            case "//", [(a, b), (c, _)] if a >= 0 and c > 0:
                return 0, b if b == math.inf else b // c
            case "%", [(a, _), (c, d)] if a >= 0 and c > 0:
                return 0, d - 1
        return None

"""Index expressions as tables of their values, and tables as expressions again. That is how a layout is inverted."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tl2triton.frontend import values
from tl2triton.frontend.builder import active, current
from tl2triton.ir import ops, visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Const, Expr, Op, Space, Var, post_order
from tl2triton.ir.stmt import For, Jump, Stmt

_MOST_CASES = 1 << 16
_OPERATIONS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "xor", "neg", *ops.COMPARISONS)},
    **{"floormod": operator.mod, "and": operator.and_, "or": operator.or_, "not": np.logical_not},
    **{"shl": operator.lshift, "shr": operator.rshift, "min": np.minimum, "max": np.maximum, "select": np.where},
    "cast": np.asarray,
}


def tabulated(node: Expr, given: Mapping[Var, np.ndarray]) -> np.ndarray | None:
    """An expression's values, if it is plain integer arithmetic on the given variables."""
    found: dict[Expr, Any] = {}
    for part in post_order(node):
        if isinstance(part, Const) and not part.dtype.is_float:
            found[part] = np.int64(part.value)
        elif isinstance(part, Var) and part in given:
            found[part] = given[part]
        elif isinstance(part, Op) and part.name in _OPERATIONS and (part.dtype is BOOL or part.dtype.bits >= 32):
            result = _OPERATIONS[part.name](*(found[operand] for operand in part.operands))
            found[part] = np.asarray(result != 0 if part.dtype is BOOL else result, np.int64)
            if part.dtype.is_float or (part.dtype is not BOOL and found[part].min() < part.dtype.lowest):
                return None
        else:
            return None
    return np.broadcast_to(found[node], np.broadcast_shapes(*(table.shape for table in given.values())))


def grid(axes: Sequence[Var], extents: Sequence[int]) -> dict[Var, np.ndarray]:
    return dict(zip(axes, np.indices(extents, sparse=True), strict=True))


def possible(node: Expr) -> list[int] | None:
    """The values that an expression may have here, in order, unless they are too many or unknown."""
    builder = current()
    node = builder.expanded(node)
    ranges = {var: builder.scope.bounds(var) for var in node.variables}
    if math.prod(high - low + 1 for low, high in ranges.values()) > _MOST_CASES:
        return None
    steps = (np.arange(low, high + 1) for low, high in ranges.values())
    given = dict(zip(ranges, np.meshgrid(*steps, indexing="ij"), strict=True))
    if (table := tabulated(node, given)) is None:
        return None
    reached = np.ones(table.shape, bool)
    for var in ranges:
        reached &= given[var] % max(builder.scope.divisor(var), 1) == 0
    for test in (part for frame in builder.frames for part in conjuncts(builder.expanded(frame.condition))):
        if (holds := tabulated(test, given)) is not None:
            reached &= holds != 0
    return np.unique(table[reached]).tolist()


def teams() -> Iterator[list[int]]:
    """The block's threads, and those that remain inside each open branch."""
    builder, kernel = current(), current().launched().kernel
    given = grid([kernel.thread], [kernel.threads])
    reached = np.ones(kernel.threads, bool)
    for frame in builder.frames:
        for test in conjuncts(builder.expanded(frame.condition)):
            if (holds := tabulated(test, given)) is not None:
                reached &= holds != 0
        yield np.flatnonzero(reached).tolist()


def active_threads() -> list[int]:
    """Those that the open branches on the thread index let through."""
    return list(teams())[-1]


def is_common(node: Expr, *also: Var) -> bool:
    """Whether threads are sure to give an expression one value, but for the variables `also`."""
    builder = current()
    node, known = builder.expanded(node), {*builder.launched().kernel.blocks, *builder.free, *also}
    for head in (frame.head for frame in builder.frames if isinstance(frame.head, For)):
        if all(not x.loads and builder.expanded(x).variables <= known - {*also} for x in visit.expressions(head)):
            known.add(head.var)
    return node.variables <= known and not any(x.buffer.space in (Space.LOCAL, Space.FRAGMENT) for x in node.loads)


def come_together() -> bool:
    """Whether all of the active threads are sure to come here, if any does."""
    builder, thread = current(), current().launched().kernel.thread
    frames = [frame for frame in builder.frames if frame.kind not in ("function", "kernel")]
    tests = [part for frame in frames for part in conjuncts(builder.expanded(frame.condition))]
    loops = [frame.head for frame in frames if frame.kind != "branch"]
    earlier = visit.walk(item for frame in builder.frames for item in frame.items if isinstance(item, Stmt))
    return (
        all(is_common(test) or tabulated(test, grid([thread], [1])) is not None for test in tests)
        and all(isinstance(loop, For) and is_common(loop.var) for loop in loops)
        and not any(isinstance(stmt, Jump) for stmt in earlier)
    )


def simplified(index: Any) -> Expr:
    builder = active()
    return (builder.scope if builder else Scope()).simplify(values.integer(index, "an index"))


@dataclass(frozen=True)
class Digits:
    """A weighted sum of digits of its arguments, which may be numbers, arrays or run-time values."""

    base: int
    terms: tuple[tuple[int, int, int | None, int], ...]
    """Of each digit: its argument, its unit, its radix unless it is the highest, and its weight."""

    def __call__(self, *at: Any) -> Any:
        digits = ((at[n] // unit % radix if radix else at[n] // unit) * weight for n, unit, radix, weight in self.terms)
        return sum(digits, self.base)


def runs(table: np.ndarray, axis: int) -> Iterator[tuple[int, int]]:
    """The extents and strides, fastest first, that one axis of a table has if it has any."""
    line = np.moveaxis(table, axis, -1)[(0,) * (table.ndim - 1)] - table.flat[0]
    while len(line) > 1:
        extent = int(np.argmax(line != np.arange(len(line)) * line[1])) or len(line)
        yield extent, int(line[1])
        line = line[::extent]


def fitted(table: np.ndarray) -> Digits | None:
    """The sum of digits that gives a table, if there is one."""
    base, terms = int(table.flat[0]), []
    for axis, extent in enumerate(table.shape):
        unit = 1
        for radix, weight in runs(table, axis):
            if weight:
                terms.append((axis, unit, radix if unit * radix < extent else None, weight))
            unit *= radix
    digits = Digits(base, tuple(terms))
    return digits if (digits(*np.indices(table.shape, sparse=True)) == table).all() else None


def inverted(places: Sequence[np.ndarray], indices: Sequence[np.ndarray]) -> list[Digits] | None:
    """Each index as a function of the places, if those fill a box and name each of its points once."""
    tables = [table.reshape(-1) for table in np.broadcast_arrays(*places, *indices)]
    at, shape = tuple(tables[: len(places)]), [int(place.max()) + 1 for place in places]
    if min(place.min() for place in places) < 0 or math.prod(shape) != len(at[0]):
        return None
    found = []
    for index in tables[len(places) :]:
        table = np.full(shape, -1)
        table[at] = index
        if table.min() < 0 or not (digits := fitted(table)):
            return None
        found.append(digits)
    return found


def row_major(places: Sequence[np.ndarray]) -> np.ndarray:
    """Several indices as one, each with the extent that it needs."""
    flat: Any = 0
    for place in places:
        flat = flat * (int(place.max()) + 1) + place
    return flat

"""The places where buffers are accessed under one layout, and the elements that each thread touches there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tl2triton.backends.gluon.divergence import Divergence, Region
from tl2triton.backends.gluon.layouts import Layout, each_thread, row_major
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.stmt import Atomic, Block, For, Gemm, If, Parallel, Stmt, Tile
from tl2triton.passes.analysis.rewriting import covered_by, inlined
from tl2triton.passes.analysis.threads import Unknown, Value, evaluate

MAX_POINTS = 1 << 21


@dataclass(frozen=True, eq=False)
class Access:
    """A read or a write, with the serial loops around it and the conditions inside its site."""

    stmt: Stmt
    load: Load
    writes: bool
    loops: tuple[For, ...]
    conditions: tuple[Expr, ...] = ()

    @property
    def is_atomic(self) -> bool:
        """Whether it is the read or the write of an atomic's own element."""
        return isinstance(self.stmt, Atomic) and self.load is self.stmt.target


@dataclass(frozen=True, eq=False)
class Site:
    """A parallel loop, an operand of a product, or a statement that each thread runs, which has no axes."""

    stmt: Stmt
    region: Region
    axes: tuple[Var, ...]
    extents: tuple[int, ...]
    accesses: tuple[Access, ...]

    @property
    def key(self) -> Var:
        """Names the site in a plan. Unlike the statement, it outlasts rewriting."""
        return self.axes[0]

    @cached_property
    def count(self) -> int:
        return math.prod(self.extents)

    def layout(self, layouts: Mapping[Var | Buffer, Layout]) -> Layout:
        return layouts[self.key] if self.axes else each_thread(self.region.active)


def _guarded_loads(node: Expr, conditions: tuple[Expr, ...]) -> Iterator[tuple[Load, tuple[Expr, ...]]]:
    if isinstance(node, Op) and node.name == "address":
        node = Op("address", node.args[0].operands, node.dtype)
    for position, operand in enumerate(node.operands):
        extra: Sequence[Expr] = ()
        if position and isinstance(node, Op) and node.name == "select":
            extra = conjuncts(node.args[0] if position == 1 else build.unary("not", node.args[0]))
        yield from _guarded_loads(operand, (*conditions, *extra)) if operand.loads else ()
    if isinstance(node, Load):
        yield node, conditions


def _own(stmt: Stmt, nodes: Sequence[Expr], loops: tuple[For, ...], conditions: tuple[Expr, ...]) -> list[Access]:
    target, read = visit.target_of(stmt), visit.loads_of(stmt)
    found = dict.fromkeys(pair for node in nodes for pair in _guarded_loads(node, conditions))
    reads = [Access(stmt, load, False, loops, tests) for load, tests in found if load in read]
    written = visit.targets_of(stmt) if target is None else [target] * (target in nodes)
    return reads + [Access(stmt, element, True, loops, conditions) for element in written]


def _inside(body: Block, loops: tuple[For, ...], conditions: tuple[Expr, ...]) -> Iterator[Access]:
    for stmt in body:
        yield from _own(stmt, visit.expressions(stmt), loops, conditions)
        if isinstance(stmt, If):
            yield from _inside(stmt.body, loops, (*conditions, *conjuncts(stmt.condition)))
            yield from _inside(stmt.orelse, loops, (*conditions, *conjuncts(build.unary("not", stmt.condition))))
        else:
            for block in visit.blocks(stmt):
                yield from _inside(block, (*loops, stmt) if isinstance(stmt, For) else loops, conditions)


def extents_of(loop: Parallel) -> tuple[int, ...]:
    return tuple(build.as_int(extent) or 0 for extent in loop.extents)


def long_extents(extents: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(extent for extent in extents if extent > 1)


def offset_of(element: Load, scope: Scope) -> Linear:
    """In elements, from the start of its buffer."""
    return scope.linear(build.flatten(element.indices, build.strides_of(element.buffer)))


def runs_over(element: Load, axes: tuple[Var, ...], extents: tuple[int, ...]) -> bool:
    """Whether a loop's iterations are the elements of a buffer, in their order."""
    long = {axis: extent for axis, extent in zip(axes, extents, strict=True) if extent > 1}
    indices = [index for index, size in zip(element.indices, element.buffer.dims, strict=True) if size > 1]
    return indices == list(long) and len(covered_by(element, long)) == len(element.indices)


def sites_of(stmt: Stmt, region: Region) -> list[Site]:
    """Those of a statement itself. A parallel loop's has all that is inside it."""

    def operand(tile: Tile) -> Site:
        return Site(stmt, region, tile.axes, tile.extents, tuple(_own(stmt, (tile.element,), region.loops, ())))

    if isinstance(stmt, Parallel):
        return [Site(stmt, region, stmt.axes, extents_of(stmt), tuple(_inside(stmt.body, region.loops, ())))]
    if isinstance(stmt, Gemm):
        return [operand(stmt.a), operand(stmt.b), operand(stmt.c)]
    accesses = _own(stmt, visit.expressions(stmt), region.loops, ())
    return [Site(stmt, region, (), (), tuple(accesses))] if accesses else []


@dataclass(frozen=True, eq=False)
class Points:
    """The elements of an access, for each value of the serial loops' indices that it uses: [step, thread, slot]."""

    counters: tuple[Var, ...]
    steps: list[tuple[int, ...]]
    index: list[np.ndarray]
    active: np.ndarray
    flat: np.ndarray
    strays: bool
    """Whether some are surely outside the buffer."""


def unrollable(loops: Sequence[For], divergence: Divergence) -> dict[Var, For]:
    """The loops whose bounds are constant once the earlier ones of them are unrolled."""
    found: dict[Var, For] = {}
    for loop in loops:
        bounds = [inlined(bound, divergence.scope) for bound in (loop.start, loop.stop, loop.step)]
        if build.as_int(loop.step) and all(not bound.loads and bound.variables <= found.keys() for bound in bounds):
            found[loop.var] = loop
    return found


def values_at(node: Expr, values: dict[Var, Value]) -> Value | None:
    """None where more than `values` decides."""

    def leaf(part: Expr) -> Value:
        if part not in values:
            raise Unknown
        return values[part]  # type: ignore[index]

    try:
        return evaluate(node, leaf)
    except Unknown:
        return None


def coordinates(site: Site, layout: Layout, divergence: Divergence) -> dict[Var, Value]:
    """The axes and the thread index, as [thread, slot]."""
    return {
        divergence.kernel.thread: divergence.threads.index[:, None],
        **dict(zip(site.axes, layout.index, strict=True)),
    }


def running(access: Access, layout: Layout, values: dict[Var, Value], divergence: Divergence) -> np.ndarray:
    """The slots that are not known to skip an access."""
    active = layout.valid
    for condition in access.conditions:
        if (holds := values_at(inlined(condition, divergence.scope), values)) is not None:
            active = active & (holds != 0)
    return active


def points(site: Site, access: Access, layout: Layout, divergence: Divergence) -> Points | None:
    """None where an index is known only at run time."""
    scope, loops = divergence.scope, unrollable(access.loops, divergence)
    indices = [inlined(index, scope) for index in access.load.indices]
    counters = tuple(var for var in loops if any(var in index.variables for index in indices))
    ranges = [
        range(low, high + 1, abs(scope.divisor(var)) or 1) for var in counters for low, high in [_ends(var, divergence)]
    ]
    if math.prod(map(len, ranges)) * layout.valid.size > MAX_POINTS or not all(ranges):
        return None
    steps, values = list(itertools.product(*ranges)), coordinates(site, layout, divergence)
    values |= {
        var: np.array(column)[:, None, None] for var, column in zip(counters, zip(*steps, strict=True), strict=True)
    }
    found = [values_at(index, values) for index in indices]
    if any(column is None for column in found):
        return None
    shape, dims = (len(steps), *layout.valid.shape), access.load.buffer.dims
    index, active = [np.broadcast_to(column, shape) for column in found], running(access, layout, values, divergence)  # type: ignore[arg-type]
    reached = np.broadcast_to(active, shape)
    for column, extent in zip(index, dims, strict=True):
        active = active & (column >= 0) & (column < extent)
    strays = not (counters or access.conditions) and bool((reached & ~active).any())
    return Points(
        counters, steps, index, np.broadcast_to(active, shape), np.broadcast_to(row_major(index, dims), shape), strays
    )


def _ends(var: Var, divergence: Divergence) -> tuple[int, int]:
    (low, high), step = divergence.scope.bounds(var), abs(divergence.scope.divisor(var)) or 1
    return -(-low // step) * step, high

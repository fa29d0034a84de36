"""Merges a pipelined loop with an inner one that reads its tile a row at a time, so that the rows are loaded ahead.

Such a tile is read from its source, which moves the loads into the inner loop. Triton runs only a loop's own ahead.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, padded, transform_scoped
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Load, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import For, Let, Parallel, Stmt
from tl2triton.passes.analysis.liveness import locals_in
from tl2triton.passes.analysis.moves import Staleness, only_stores
from tl2triton.passes.analysis.trips import constant_trips, counted, on_chip_accesses
from tl2triton.passes.analysis.uniformity import axes_inside
from tl2triton.passes.context import Context

_LEAST_ASYNC_BYTES = 4
"""What a thread must load at once for the copy to be asynchronous."""
_MAX_LOADS_IN_A_STEP = 16
_MAX_LOADS_IN_FLIGHT = 64
"""Triton's compile time grows much faster than this number."""
_MIN_ROWS = 4
"""With fewer rows in a step, its barriers cost more than its loads."""
_MIN_STEPS = 3
_MAX_INNER_TRIPS = 256
_MAX_ROW_BYTES = 2048
"""A wider row keeps enough bytes in flight by itself."""


def unroll_staged_rows(kernel: Kernel, context: Context) -> Kernel:
    options = context.options
    if not context.planned_for.has_async_copy or options.step_down or options.schedule == "literal":
        return kernel
    if not any(isinstance(stmt, For) and stmt.kind == "pipelined" for stmt in visit.walk(kernel.body)):
        return kernel
    stale = Staleness(kernel, context.facts)

    def change(outer: Stmt, scope: Scope) -> Stmt:
        if not isinstance(outer, For) or outer.kind != "pipelined" or (options.num_stages or outer.stages) < 2:
            return outer
        if not outer.body or not isinstance(inner := outer.body[-1], For) or not _is_plain_nest(outer, inner):
            return outer
        if visit.read(outer.body[:-1]) & stale.after(outer) or not (loads := _streamed(inner, kernel.threads)):
            return outer
        trips = constant_trips(inner) or 0
        rows = max((n for n in range(1, _MAX_LOADS_IN_A_STEP // loads + 1) if trips % n == 0), default=0)
        if rows < _MIN_ROWS or (constant_trips(outer) or _MIN_STEPS) * trips < _MIN_STEPS * rows:
            return outer
        if max(map(abs, scope.bounds(outer.stop))) * (trips // rows) > INT32.highest:
            return outer
        ahead = min((max(outer.stages, 2) - 1) * trips // rows, _MAX_LOADS_IN_FLIGHT // (rows * loads))
        decision = f"{rows} steps become one step of {outer.var.name}"
        context.note("loop", inner.var.name, decision, "their loads can then run ahead", inner.loc)
        return replace(_regrouped(outer, inner, rows), kind="pipelined", stages=ahead + 1)

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _is_plain_nest(outer: For, inner: For) -> bool:
    """Whether only bindings precede the inner loop, and both count up from zero."""
    counts = all((build.as_int(loop.start), build.as_int(loop.step)) == (0, 1) for loop in (outer, inner))
    short = 1 < (constant_trips(inner) or 0) <= _MAX_INNER_TRIPS
    narrow = outer.var.dtype is INT32 and inner.var.dtype is INT32
    return counts and short and narrow and all(isinstance(stmt, Let) for stmt in outer.body[:-1])


def _streamed(loop: For, threads: int) -> int:
    """How many loads each step has, if it loads whole rows and updates the same elements on chip with them; else 0."""
    if not only_stores(loop, lambda buffer: buffer.on_chip) or any(isinstance(s, For) for s in visit.walk(loop.body)):
        return 0
    # A parallel loop's temporaries take its axes, so two copies of it could not share them.
    if locals_in(visit.written(stmt for stmt in visit.walk(loop.body) if isinstance(stmt, Parallel))):
        return 0
    moving = {loop.var, *(stmt.var for stmt in visit.walk(loop.body) if isinstance(stmt, Let))}
    if any(load.variables & moving for load in on_chip_accesses(loop.body)):
        return 0
    sizes = [
        _bytes(load, axes_inside(stmt, {}))
        for stmt in loop.body
        for load in {x for inner in visit.walk((stmt,)) for x in visit.loads_of(inner) if not x.buffer.on_chip}
    ]
    return len(sizes) if _LEAST_ASYNC_BYTES * threads <= max(sizes, default=0) <= _MAX_ROW_BYTES else 0


def _bytes(load: Load, axes: Mapping[Var, int]) -> int:
    return math.prod(padded(axes.get(var, 1)) for var in load.variables) * load.dtype.bits // 8


def _regrouped(outer: For, inner: For, rows: int) -> For:
    """The nest as one loop, each of whose steps is `rows` steps of the inner loop."""
    step, groups = Var(outer.var.name), (constant_trips(inner) or 0) // rows
    first = build.mul(build.binary("floormod", step, groups), rows)
    copies = (stmt for n in range(rows) for stmt in visit.clone(inner.body, {inner.var: build.add(first, n)}))
    body = visit.clone((*outer.body[:-1], *copies), {outer.var: build.binary("floordiv", step, groups)})
    return counted(step, build.mul(build.cast(outer.stop, INT32), groups), body, outer)

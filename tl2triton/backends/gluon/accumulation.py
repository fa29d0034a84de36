"""Finds the reductions whose results a loop only accumulates. Threads then exchange their parts only after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.sites import extents_of, runs_over
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, For, Parallel, Reduce, Stmt
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.canonicalize.reductions import as_accumulation
from tl2triton.passes.context import Context


def gather_over_loops(kernel: Kernel, context: Context) -> Kernel:
    """Each becomes a parallel loop of updates, which `split_reductions` gathers over the whole loop."""

    def change(stmt: Stmt) -> Stmt:
        return visit.map_blocks(stmt, lambda body: _as_updates(body, kernel)) if isinstance(stmt, For) else stmt

    if has_product(kernel.body) or context.options.schedule != "auto":
        return kernel
    return replace(kernel, body=visit.transform(kernel.body, change))


def _as_updates(body: Block, kernel: Kernel) -> Iterator[Stmt]:
    absorbed: Stmt | None = None
    for stmt, after in zip(body, (*body[1:], None), strict=False):
        if stmt is absorbed:
            continue
        if isinstance(stmt, Reduce) and (total := _total_of(stmt, after, kernel)):
            takers = (stmt, after) if stmt.clear else (stmt,)
            if total.buffer not in visit.buffers(other for other in body if other not in takers):
                source, absorbed = stmt.source, takers[-1]
                update = Atomic(stmt.op, total, source.element, loc=stmt.loc)
                stmt = Parallel(source.axes, tuple(map(build.const, source.extents)), (update,), loc=stmt.loc)
        yield stmt


def _total_of(stmt: Reduce, after: Stmt | None, kernel: Kernel) -> Load | None:
    """The element of a fragment that each term ends in, by the reduction itself or by the statement after it."""
    result, source = stmt.target.target, stmt.source
    if stmt.propagate_nan or stmt.start is not build.identity(stmt.op, result.dtype) or result.dtype.bits < 32:
        return None
    if not result.buffer.on_chip or not runs_over(result, stmt.target.axes, stmt.target.extents):
        return None
    total = result.buffer
    if stmt.clear:
        if not isinstance(after, Parallel) or len(after.body) > 1 or not (update := as_accumulation(after.body[0])):
            return None
        is_taken = update.op == stmt.op and update.value is Load(result.buffer, update.target.indices)
        users = (x for x in visit.walk(kernel.body) if any(load.buffer is result.buffer for load in own_loads(x)))
        if not is_taken or set(users) != {stmt, *after.body} or update.target.buffer.dims != total.dims:
            return None
        if not runs_over(update.target, after.axes, extents_of(after)):
            return None
        total = update.target.buffer
    if total.space is not Space.FRAGMENT or any(load.buffer is total for load in source.element.loads):
        return None
    kept = [
        x for n, (x, size) in enumerate(zip(source.axes, source.extents, strict=True)) if n != stmt.axis and size > 1
    ]
    return build.load(total, [kept.pop(0) if size > 1 else 0 for size in total.dims])

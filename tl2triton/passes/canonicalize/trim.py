"""Ends a parallel loop where the condition around its whole body stops holding."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import If, Let, Parallel, Stmt
from tl2triton.passes.analysis.rewriting import thread_bound
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context


def trim_loops(kernel: Kernel, context: Context) -> Kernel:
    """Expects parallel loops with constant extents, and iterations that need no particular thread."""
    if not any(map(_guard_of, visit.walk(kernel.body))):
        return kernel
    bound = {var for stmt in thread_bound(kernel, Uniformity(kernel)) for var in visit.bound_by(stmt)}
    trimmed = []

    def trim(loop: Stmt, scope: Scope) -> Stmt:
        if not isinstance(loop, Parallel) or not (guard := _guard_of(loop)) or not bound.isdisjoint(loop.axes):
            return loop
        inside = scope.assuming(guard.condition)
        extents = tuple(build.const(inside.bounds(axis)[1] + 1) for axis in loop.axes)
        if list(map(build.as_int, extents)) == list(map(build.as_int, loop.extents)):
            return loop
        trimmed.append(loop)
        return replace(loop, extents=extents)

    body = transform_scoped(kernel.body, context.scope(kernel), trim)
    for loop in trimmed:
        context.note("loop", loop.axes[0].name, "shortened", "its last iterations do nothing", loop.loc)
    return replace(kernel, body=body) if trimmed else kernel


def _guard_of(loop: Stmt) -> If | None:
    work = [stmt for stmt in loop.body if not isinstance(stmt, Let)] if isinstance(loop, Parallel) else []
    return work[0] if len(work) == 1 and isinstance(work[0], If) and not work[0].orelse else None

"""Brings loops into the shapes that tiles need: constant parallel extents and uniform serial bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, padded, transform_scoped
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Expr, Load, Op, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.access_maps import place
from tl2triton.passes.analysis.trips import counted, on_chip_accesses
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside
from tl2triton.passes.context import Context

_MAX_WHOLE_LOOP = 16384
"""A parallel loop over global memory alone is cut into strips when it has more iterations than this."""
_STRIP = 4096


def bound_parallel_loops(kernel: Kernel, context: Context) -> Kernel:
    """Gives each parallel loop constant extents that fit one tile, with a guard or a serial loop for the rest."""

    def change(stmt: Stmt, scope: Scope) -> Stmt | Block:
        if not isinstance(stmt, Parallel):
            return stmt
        atoms = (atom for extent in stmt.extents for atom in scope.expanded(scope.linear(extent)).terms)
        if not stmt.per_thread and any(kernel.thread in atom.variables for atom in atoms):
            hint = "the threads share its iterations; use T.serial for a loop of each thread's own"
            raise UnsupportedError("the extent of T.Parallel differs between threads", stmt.loc, hint)
        return _bounded(stmt, scope)

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _are_free_of(nodes: Sequence[Expr], loop: Parallel) -> bool:
    written = visit.written(loop.body)
    return all(n.variables.isdisjoint(loop.axes) and written.isdisjoint(x.buffer for x in n.loads) for n in nodes)


def _certain_accesses(body: Block) -> list[Load]:
    """The on-chip elements that every run of a block touches, and that must therefore be in range."""

    def certain(node: Expr) -> Iterator[Load]:
        lazy = isinstance(node, Op) and (node.name == "select" or (node.dtype is BOOL and node.name in ("and", "or")))
        for operand in node.operands[: 1 if lazy else None] if node.loads else ():
            yield from certain(operand)
        if isinstance(node, Load) and node.buffer.on_chip:
            yield node

    return [load for stmt in body for node in visit.expressions(stmt) for load in certain(node)]


def _bounded(loop: Parallel, scope: Scope) -> Block:
    inner = loop.body[0] if len(loop.body) == 1 else None
    if isinstance(inner, Parallel) and not inner.per_thread and _are_free_of(inner.extents, loop):
        loop = replace(loop, axes=loop.axes + inner.axes, extents=loop.extents + inner.extents, body=inner.body)
    nested = visit.transform(loop.body, lambda s: replace(s, per_thread=True) if isinstance(s, Parallel) else s)
    accesses, certain = on_chip_accesses(loop.body), _certain_accesses(loop.body)
    limits: list[int] = []
    for axis, extent in zip(loop.axes, loop.extents, strict=True):
        dims = [n for load in certain for i, n in zip(load.indices, load.buffer.dims, strict=True) if i is axis]
        limit = scope.bounds(extent)[1]
        limits.append(limit if build.as_int(extent) is not None or not dims else min(limit, max(dims)))
    sizes = list(limits)
    if math.prod(map(padded, limits)) > _MAX_WHOLE_LOOP:
        held = {var for load in accesses for var in load.variables}
        free = [n for n, axis in enumerate(loop.axes) if axis not in held or limits[n] > _MAX_WHOLE_LOOP * 4]
        room = max(_STRIP // math.prod(padded(size) for n, size in enumerate(sizes) if n not in free), 1)
        for n in reversed(free):
            unbounded = limits[n] > _MAX_WHOLE_LOOP * 64
            sizes[n] = min(limits[n], room, 1024 if unbounded else room)
            room //= padded(sizes[n])
    if all(build.as_int(extent) == size for extent, size in zip(loop.extents, sizes, strict=True)):
        return (replace(loop, body=nested),)
    ends = [Var(f"{axis.name}_end", extent.dtype) for axis, extent in zip(loop.axes, loop.extents, strict=True)]
    lanes = [Var(axis.name, axis.dtype) for axis in loop.axes]
    strips = {n: Var(f"{axis.name}_strip", axis.dtype) for n, axis in enumerate(loop.axes) if sizes[n] < limits[n]}
    indices = [build.add(build.mul(strips.get(n, 0), sizes[n]), lane) for n, lane in enumerate(lanes)]
    inside = build.all_of(build.binary("lt", axis, end) for axis, end in zip(loop.axes, ends, strict=True))
    lets = (Let(axis, build.cast(index, axis.dtype)) for axis, index in zip(loop.axes, indices, strict=True))
    body = (*lets, If(inside, nested, loc=loop.loc))
    result: Stmt = replace(loop, axes=tuple(lanes), extents=tuple(map(build.const, sizes)), body=body)
    for n, strip in reversed(strips.items()):
        result = counted(strip, build.binary("ceildiv", ends[n], sizes[n]), (result,), loop)
    return (*(Let(end, extent, loc=loop.loc) for end, extent in zip(ends, loop.extents, strict=True)), result)


def even_out_loops(kernel: Kernel, context: Context) -> Kernel:
    """Runs a loop whose bounds are arithmetic on axes for as long as its longest lane, under a guard."""
    varies = Uniformity(kernel)

    def change(loop: Stmt, scope: Scope) -> Stmt | Block:
        if not isinstance(loop, For) or not varies(loop.start) | varies(loop.stop) or varies(loop.step):
            return loop
        varying, uniform = scope.linear(build.sub(loop.stop, loop.start)).partition(lambda atom: bool(varies(atom)))
        on_axes = all(not atom.loads and atom.variables == varies(atom) for atom in varying.terms)
        if not on_axes or scope.bounds(loop.step)[0] <= 0:
            return loop
        dtype, name = loop.var.dtype, loop.var.name
        first, end, step, trip = (Var(f"{name}_{part}", dtype) for part in ("first", "end", "step", "trip"))
        count = build.binary("ceildiv", (uniform + scope.range_of(varying)[1]).expr(), step)
        guarded = If(build.binary("lt", loop.var, end), loop.body, loc=loop.loc)
        body = Let(loop.var, build.add(build.mul(trip, step), first)), guarded
        even = replace(counted(trip, count, body, loop), kind=loop.kind, stages=loop.stages)
        return Let(first, loop.start), Let(end, loop.stop), Let(step, loop.step), even

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def align_writes(kernel: Kernel, context: Context) -> Kernel:
    """Re-indexes a parallel loop that writes `x[i + c]` or `x[c - i]` to run over x itself, under a guard."""
    varies = Uniformity(kernel)

    def change(loop: Stmt, scope: Scope) -> Stmt:
        if isinstance(loop, Parallel) and not loop.per_thread:
            for position in range(len(loop.axes)):
                loop = _aligned(loop, position, scope, varies)
        return loop

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _aligned(loop: Parallel, position: int, scope: Scope, varies: Uniformity) -> Parallel:
    axis, axes = loop.axes[position], axes_inside(loop, {})
    targets = [s.target for s in visit.walk(loop.body) if isinstance(s, Store) and s.target.buffer.on_chip]
    uses = [(t, i, n) for t in targets for i, n in zip(t.indices, t.buffer.dims, strict=True) if axis in i.variables]
    if len({index for _, index, _ in uses}) != 1 or uses[0][1] is axis:
        return loop
    target, index, extent = uses[0]
    form = scope.linear(index)
    sign = form.terms.get(axis, 0)
    shift = form - Linear({axis: sign} if sign else {})
    inner = {var for stmt in visit.walk(loop.body) for var in visit.bound_by(stmt)} | set(loop.axes)
    if abs(sign) != 1 or any(atom.loads or varies(atom) or atom.variables & inner for atom in shift.terms):
        return loop
    if place(target, {**dict.fromkeys(inner, 1), **axes}, scope).kind != "gather":
        return loop
    lane = Var(axis.name, axis.dtype)
    inside = build.all_of((build.binary("ge", axis, 0), build.binary("lt", axis, loop.extents[position])))
    body = Let(axis, ((Linear({lane: 1}) - shift) * sign).expr(axis.dtype)), If(inside, loop.body, loc=loop.loc)
    new_axes = tuple(lane if old is axis else old for old in loop.axes)
    extents = tuple(build.const(extent) if n == position else old for n, old in enumerate(loop.extents))
    return replace(loop, axes=new_axes, extents=extents, body=body)

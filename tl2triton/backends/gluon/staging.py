"""Sends a product's result to memory by way of a shared buffer, since each thread holds only pairs of a row."""

from __future__ import annotations

import math
from dataclasses import replace

from tl2triton.backends.gluon.boxes import find_box
from tl2triton.backends.gluon.bulk import FEWEST_BYTES
from tl2triton.backends.gluon.divergence import Divergence
from tl2triton.backends.gluon.fills import spelt_out
from tl2triton.backends.gluon.masked import only_write, unmasked
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.speculation import is_harmless
from tl2triton.backends.gluon.stages import after_products, least_bytes, spare_bytes
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Buffer, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Gemm, Parallel, Stmt, Store
from tl2triton.passes.analysis.rewriting import allocate
from tl2triton.passes.context import Context


def stage_results(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Where there is room. After the last product, the operands' buffers are free."""
    results = {stmt.c.target.buffer for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm)}
    for stmt in visit.walk(kernel.body):
        if isinstance(stmt, Store) and stmt.target.buffer.space is Space.FRAGMENT and visit.read((stmt,)) & results:
            results.add(stmt.target.buffer)
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    room, freed = spare_bytes(kernel, context), max(least_bytes(kernel), context.facts.target.shared_bytes // 4)
    last = set(visit.walk(kernel.body[after_products(kernel.body) :]))
    for loop, region in divergence.regions(kernel.body):
        if not isinstance(loop, Parallel) or len(loop.axes) != 2 or loop.axes[0] in plan.owned:
            continue
        if region.active.all() and (parts := _staged(loop, results, kernel, divergence.scope, context)):
            (buffer,) = visit.written(parts[:1])
            if FEWEST_BYTES <= buffer.nbytes <= max(room, freed * (loop in last)):
                change[loop], room = parts, room - buffer.nbytes
    return divergence.rewritten(change)


def _staged(loop: Parallel, results: set[Buffer], kernel: Kernel, scope: Scope, context: Context) -> Block | None:
    """For narrow elements, whose pairs fill no sector, and for the sums that TMA can add."""
    if not (found := only_write(loop)):
        return None
    write, tests = found
    target, value = write.target, spelt_out(write.value, loop)
    if target.buffer.space is not Space.GLOBAL or not value or (tests and not is_harmless(value, scope)):
        return None
    if isinstance(write, Atomic) and (write.op != "add" or write.result):
        return None
    if not any(x.buffer in results and set(x.indices) == set(loop.axes) for x in value.loads):
        return None
    axes = tuple(sorted(loop.axes, key=lambda axis: axis in target.indices[-1].variables))
    dims = [extents_of(loop)[loop.axes.index(axis)] for axis in axes]
    if not math.prod(dims) or scope.linear(target.indices[-1]).terms.get(axes[-1]) != 1:
        return None
    place = Load(allocate(f"{target.buffer.name}_staged", target.dtype, dims, Space.SHARED, loop), axes)
    moved = visit.transform(loop.body, lambda stmt: replace(write, value=place) if stmt is write else stmt)
    (send,) = visit.clone((Parallel(axes, tuple(map(build.const, dims)), moved, loc=loop.loc),))
    scope.bind(send)
    if any(buffer.space in (Space.FRAGMENT, Space.LOCAL) for buffer in visit.read((send,))):
        return None
    bare = unmasked(send, scope) if isinstance(write, Atomic) else None
    if target.dtype.bits > 16 and not (bare and find_box(bare[0], kernel, scope, context)):
        return None
    return replace(loop, body=(Store(place, value, loc=write.loc),)), send

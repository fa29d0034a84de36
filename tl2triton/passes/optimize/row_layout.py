"""Keeps each row of a tile in a few threads, where a kernel reduces along short rows again and again.

Triton spreads a loaded row over as many as 32 threads, and each reduction then takes five shuffles for every four
elements. It follows the shape of the load, so a [rows, columns] tile is moved in short runs of each row.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tl2triton.hardware import triton_version
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Let, Parallel, Reduce, Stmt, While
from tl2triton.passes.analysis.footprint import has_product, warps_for_tile
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context

_MIN_REDUCTIONS = 4
"""With fewer, memory is the limit."""
_MIN_THREADS_IN_ROW = 4
"""They then move 64 bytes together."""


def narrow_rows(kernel: Kernel, context: Context) -> Kernel:
    if context.options.schedule == "literal" or context.planned_for.backend != "cuda":
        return kernel
    counts = _row_reductions(kernel.body)
    if not counts or has_product(kernel.body) or kernel.thread in visit.variables(kernel.body):
        return kernel
    (rows, columns), count = counts.most_common(1)[0]
    moves = [s for s in visit.walk(kernel.body) if isinstance(s, Parallel) and _moves(s, (rows, columns))]
    if count < _MIN_REDUCTIONS or not moves or columns != padded(columns):
        return kernel
    width = 128 // min(buffer.dtype.bits for buffer in visit.buffers(moves) if not buffer.on_chip)
    threads = 32 * (context.options.num_warps or warps_for_tile(padded(rows) * columns, kernel.threads))
    run = max(threads // padded(rows), _MIN_THREADS_IN_ROW) * width
    if run >= min(columns, 32 * width):
        return kernel

    def change(loop: Stmt) -> Stmt:
        if not isinstance(loop, Parallel) or loop not in moves:
            return loop
        row, column = loop.axes
        outer, inner = Var(f"{column.name}_run", column.dtype), Var(column.name, column.dtype)
        index = Let(column, build.add(build.mul(outer, run), inner))
        extents = {row: rows, outer: columns // run, inner: run}
        axes = (row, outer, inner) if triton_version.spreads_outer_axes_first() else (outer, row, inner)
        return replace(
            loop,
            axes=axes,
            extents=tuple(build.const(extents[axis]) for axis in axes),
            body=(index, *loop.body),
            layout=None,
        )

    reason = f"each row stays in {run // width} threads, so its reductions need fewer shuffles"
    context.note("access", kernel.name, f"rows move in runs of {run} elements", reason, moves[0].loc)
    return replace(kernel, body=visit.transform(kernel.body, change))


def _moves(loop: Parallel, shape: tuple[int, int]) -> bool:
    """Whether a loop over a tile of this shape touches global memory with both its axes."""
    loads = (load for stmt in visit.walk(loop.body) for load in own_loads(stmt))
    whole = (load for load in loads if not load.buffer.on_chip and load.variables.issuperset(loop.axes))
    return tuple(map(build.as_int, loop.extents)) == shape and not loop.per_thread and any(whole)


def _row_reductions(body: Block, repeats: int = 1) -> Counter[tuple[int, int]]:
    """How often a block reduces along the rows of a tile, by the tile's shape."""
    counts: Counter[tuple[int, int]] = Counter()
    for stmt in body:
        if isinstance(stmt, Reduce) and len(stmt.source.axes) == 2 and stmt.axis == 1:
            counts[stmt.source.extents[0], stmt.source.extents[1]] += repeats
        loops = isinstance(stmt, For | While) and not any(b for b in visit.read(stmt.body) if not b.on_chip)
        trips = (constant_trips(stmt) if isinstance(stmt, For) else None) or _MIN_REDUCTIONS
        for block in visit.blocks(stmt):
            counts += _row_reductions(block, repeats * (trips if loops else 1))
    return counts

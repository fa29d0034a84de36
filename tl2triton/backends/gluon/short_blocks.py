"""Merges the blocks of an elementwise kernel whose threads have less than one wide access each."""

from __future__ import annotations

import math
from dataclasses import replace

from tl2triton.backends.gluon.shared import CHUNK
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.threads import shows_threads
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import If, Let, Parallel, Store
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.footprint import most_blocks_per_sm
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.context import Context

_FEWEST_BLOCKS = 16
"""That a multiprocessor keeps when blocks are merged."""


def merging_factor(kernel: Kernel, context: Context) -> int:
    """How many blocks of one short parallel loop over tensors it takes to give each thread a whole vector."""
    loops = [stmt for stmt in kernel.body if not isinstance(stmt, Let)]
    if len(loops) != 1 or not isinstance(loop := loops[0], Parallel) or shows_threads(kernel):
        return 1
    stmts, buffers = list(visit.walk(loop.body)), visit.buffers(kernel.body)
    if context.options.schedule != "auto" or kernel.swizzle or any(buffer.on_chip for buffer in buffers):
        return 1
    if not all(isinstance(stmt, Let | If | Store) for stmt in stmts) or not all(extents_of(loop)):
        return 1
    before = visit.read(stmt for stmt in kernel.body if stmt is not loop)
    if any(may_alias(buffer, other, context.facts) for buffer in before for other in visit.written(stmts)):
        return 1
    loads = (load for stmt in stmts for load in own_loads(stmt) if not load.variables <= set(kernel.blocks))
    size = max((load.dtype.bits // 8 for load in loads), default=0) * math.prod(extents_of(loop))
    resident = most_blocks_per_sm(kernel, context)
    most = min(build.as_int(kernel.grid[0]) or CHUNK, CHUNK if resident is None else resident // _FEWEST_BLOCKS)
    factor = min(CHUNK * kernel.threads // size, most) if size else 1
    return 1 << max(factor, 1).bit_length() - 1


def merge_short_blocks(kernel: Kernel, context: Context) -> Kernel:
    """The blocks that one takes over become the first axis of its loop."""
    if (factor := merging_factor(kernel, context)) == 1:
        return kernel
    (old, *others), (count, *rest) = kernel.blocks, kernel.grid
    (loop,) = (stmt for stmt in kernel.body if isinstance(stmt, Parallel))
    block, axis = Var(old.name, old.dtype), Var(f"{old.name}_part", old.dtype)
    inside = If(build.binary("lt", old, count), (*kernel.body[: kernel.body.index(loop)], *loop.body), loc=loop.loc)
    body = (Let(old, build.add(build.mul(block, factor), axis), loc=loop.loc), inside)
    merged = replace(loop, axes=(axis, *loop.axes), extents=(build.const(factor), *loop.extents), body=body)
    context.note("launch", kernel.name, f"{factor} blocks merged", "each has too little to load", kernel.loc)
    grid = (build.binary("floordiv", build.add(count, factor - 1), factor), *rest)
    return simplify(replace(kernel, grid=grid, blocks=(block, *others), body=(merged,)), context)  # type: ignore[arg-type]

"""Gives a block more threads than the program names, where the grid is too small to fill the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.sites import extents_of
from tl2triton.ir import visit
from tl2triton.ir.algebra import is_power_of_two
from tl2triton.ir.expr import Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, For, Gemm, Intrinsic, Parallel, Stmt
from tl2triton.passes.analysis.footprint import most_blocks_per_sm
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

_MOST_THREADS = 1024
_FEWEST_ELEMENTS = 32
"""That each thread keeps of the busiest loop."""
_VECTOR = 4


def add_threads(kernel: Kernel, context: Context) -> Kernel:
    """Only where no value shows how many there are. A pipelined loop has enough loads under way as it is."""
    if most_blocks_per_sm(kernel, context) != 1:
        return kernel
    if shows_threads(kernel) or context.options.schedule != "auto" or not is_power_of_two(kernel.threads):
        return kernel
    if any(isinstance(stmt, Gemm) or (isinstance(stmt, For) and stmt.stages) for stmt in visit.walk(kernel.body)):
        return kernel
    if any(buffer.space is Space.LOCAL for buffer in visit.buffers(kernel.body)):
        return kernel
    work, count = max(_loops(kernel.body, 1), default=(0, 0))
    threads = kernel.threads
    while threads < _MOST_THREADS and work >= 2 * threads * _FEWEST_ELEMENTS and count > threads * _VECTOR:
        threads *= 2
    if threads > kernel.threads:
        context.note("launch", kernel.name, f"{threads} threads", "its few blocks leave the GPU room", kernel.loc)
    return replace(kernel, threads=threads)


def shows_threads(kernel: Kernel) -> bool:
    """Whether some value may depend on how many threads a block has."""
    stmts = list(visit.walk(kernel.body))
    in_loops = {inner for stmt in stmts if isinstance(stmt, Parallel) for inner in visit.walk(stmt.body)}
    has_layouts = kernel.owners or any(layout.thread for layout in kernel.layouts)
    carries = any(buffer.space is Space.LOCAL for buffer in visit.written(in_loops))
    counts = any(_counts_threads(stmt, stmt in in_loops) for stmt in stmts)
    return bool(has_layouts or carries or counts) or kernel.thread in visit.variables(kernel.body)


def _loops(body: Block, runs: int) -> Iterator[tuple[int, int]]:
    """The iterations of each parallel loop: in all, and in one run of it."""
    for stmt in body:
        if isinstance(stmt, Parallel):
            yield runs * math.prod(extents_of(stmt)), math.prod(extents_of(stmt))
        else:
            trips = constant_trips(stmt) or 1 if isinstance(stmt, For) else 1
            yield from (loop for block in visit.blocks(stmt) for loop in _loops(block, runs * trips))


def _counts_threads(stmt: Stmt, in_loop: bool) -> bool:
    is_stated = isinstance(stmt, Parallel) and bool(stmt.layout or stmt.per_thread)
    if isinstance(stmt, Intrinsic):
        return stmt.op.varies
    return is_stated or is_event(stmt) or isinstance(stmt, Collective) or (isinstance(stmt, Atomic) and not in_loop)

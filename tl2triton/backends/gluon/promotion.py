"""Keeps in registers the shared buffers that only stage a tile, in kernels with no product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tl2triton.backends.gluon.prefetch import inside_copies
from tl2triton.backends.gluon.sites import extents_of, long_extents, runs_over
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Parallel, Reduce
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

_STAGED_BYTES = 256
"""The most that a thread takes over from shared memory, or a quarter of its registers if that is less."""


def _staging_buffers(kernel: Kernel) -> list[Buffer]:
    """The shared buffers through which nothing passes from one thread to another, if all of a shape have one layout."""
    has_layouts = kernel.owners or any(layout.thread for layout in kernel.layouts)
    stmts = list(visit.walk(kernel.body))
    if has_product(kernel.body) or has_layouts or any(map(is_event, stmts)):
        return []
    is_plain, copies = defaultdict[Buffer, bool](lambda: True), inside_copies(kernel)
    inside = {inner: stmt for stmt in stmts if isinstance(stmt, Parallel) for inner in visit.walk(stmt.body)}
    for stmt in stmts:
        loop = inside.get(stmt)
        for load in (load for load in own_loads(stmt) if load.buffer.space in (Space.SHARED, Space.FRAGMENT)):
            if isinstance(stmt, Reduce) and load in stmt.source.element.loads:
                is_plain[load.buffer] &= runs_over(load, stmt.source.axes, stmt.source.extents)
            elif (
                loop
                and not loop.layout
                and stmt not in copies
                and not (isinstance(stmt, Atomic) and load is stmt.target)
            ):
                is_plain[load.buffer] &= runs_over(load, loop.axes, extents_of(loop))
            else:
                is_plain[load.buffer] = False
    irregular = {long_extents(x.dims) for x, plain in is_plain.items() if not plain and x.space is Space.FRAGMENT}
    shared = (buffer for buffer, plain in is_plain.items() if plain and buffer.space is Space.SHARED)
    return [x for x in shared if x.count >= kernel.threads and long_extents(x.dims) not in irregular]


def stage_in_registers(kernel: Kernel, context: Context) -> Kernel:
    """That saves their barriers, which would keep the loads of a loop's steps apart."""
    if context.options.schedule != "auto":
        return kernel
    room = min(_STAGED_BYTES * kernel.threads, context.facts.target.registers)
    homes: dict[Buffer, Buffer] = {}
    for buffer in sorted(_staging_buffers(kernel), key=lambda buffer: buffer.nbytes):
        if (room := room - buffer.nbytes) >= 0:
            homes[buffer] = replace(buffer, space=Space.FRAGMENT)
    body = visit.rewrite_block(
        kernel.body, lambda x: Load(homes[x.buffer], x.indices) if isinstance(x, Load) and x.buffer in homes else x
    )
    return replace(kernel, body=body) if homes else kernel

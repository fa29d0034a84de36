"""Chooses each on-chip buffer's storage: one Triton tile, or global scratch, which fits any access."""

from __future__ import annotations

import math

from tl2triton import limits
from tl2triton.errors import UnsupportedError
from tl2triton.ir import ops, visit
from tl2triton.ir.expr import Buffer, Const, Load
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Stmt
from tl2triton.passes.analysis.access_maps import Placement, place, tile_shape
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.analysis.uniformity import Uniformity, sites
from tl2triton.passes.context import Context

_MAX_ONE_HOT_ELEMENTS = 8192
_MAX_GATHERED_BYTES = 32 << 10
"""`tl.gather` stages its whole source in shared memory."""
_MAX_PICKED_ELEMENTS = 8192
_MAX_PICK_WASTE = 8


def choose_storage(kernel: Kernel, context: Context) -> list[Buffer]:
    """The buffers that go to scratch."""
    varies = Uniformity(kernel)
    reasons: dict[Buffer, tuple[str, Stmt]] = {}
    for stmt, scope, axes in sites(kernel.body, context.scope(kernel), {kernel.thread: kernel.threads}):
        for load in own_loads(stmt):
            undecided = load.buffer.on_chip and load.buffer not in reasons
            if undecided and (reason := _needs_memory(stmt, load, place(load, axes, scope, varies))):
                reasons[load.buffer] = reason, stmt
    for buffer in visit.buffers(kernel.body):
        if buffer in reasons:
            reason, stmt = reasons[buffer]
            context.note("buffer", buffer.name, "global scratch", reason, stmt.loc or buffer.loc)
        elif buffer.on_chip and buffer.loc:
            shape = " x ".join(map(str, tile_shape(buffer)))
            reason = "every access is a rearrangement, a selection or a gather of one value"
            context.note("buffer", buffer.name, f"one {shape} tile" if shape else "a scalar", reason, buffer.loc)
    size = sum(buffer.nbytes for buffer in reasons)
    if size > limits.MAX_SCRATCH_BYTES:
        largest = max(reasons, key=lambda buffer: buffer.count)
        message = f"a block needs {size} bytes of scratch; the limit is {limits.MAX_SCRATCH_BYTES}"
        raise UnsupportedError(message, largest.loc or kernel.loc, f"make {largest.name} smaller")
    return list(reasons)


def _needs_memory(stmt: Stmt, load: Load, placement: Placement) -> str | None:
    elements = math.prod(tile_shape(load.buffer))
    if load is visit.target_of(stmt):
        if isinstance(stmt, Atomic) and (stmt.result or stmt.op not in ops.COMBINERS):
            return f"the atomic on {show(load)} needs an order among its updates"
        if placement.kind == "gather" and placement.lanes > _MAX_ONE_HOT_ELEMENTS:
            return f"the write to {show(load)} scatters"
    elif placement.kind == "gather" and elements * max(load.buffer.dtype.bits, 8) // 8 > _MAX_GATHERED_BYTES:
        return f"{show(load)} gathers from a large tile"
    wasteful = math.prod(gap.size for gap in placement.gaps if not isinstance(gap.value, Const)) > _MAX_PICK_WASTE
    if placement.kind == "pick" and elements > _MAX_PICKED_ELEMENTS and wasteful:
        return f"{show(load)} selects a small part of a large tile"
    return None

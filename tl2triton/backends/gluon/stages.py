"""Shares a multiprocessor's memory between blocks, and a block's between the slots of its rings."""

from __future__ import annotations

import math
from collections.abc import Callable

from tl2triton.backends.gluon.liveness import fragment_words
from tl2triton.backends.gluon.prefetch import source_of
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Plan, Storage
from tl2triton.hardware.target import RESERVED_SHARED_BYTES
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, Store
from tl2triton.passes.analysis.footprint import blocks_per_sm, has_product
from tl2triton.passes.context import Context

_BYTES_IN_FLIGHT = 128 << 10
_MOST_SLOTS = 30
"""Of all the rings together. One thread sets up their barriers before the block can start."""
_FEW_WORDS = 72 * WARP_GROUP
"""Fragments that leave a third block its registers."""


def _fewest_stages(kernel: Kernel) -> int:
    """The step of a lone product is too short to hide a load."""
    return 3 if sum(isinstance(stmt, Gemm) for stmt in visit.walk(kernel.body)) == 1 else 2


def _is_long_and_unpipelined(kernel: Kernel) -> bool:
    """Whether a step is mostly waits for its own work, and its author chose a second block over a second slot."""
    stmts = list(visit.walk(kernel.body))
    is_long = sum(isinstance(stmt, Gemm) for stmt in stmts) > 2
    return is_long and all(stmt.stages < 2 for stmt in stmts if isinstance(stmt, For))


def after_products(body: Block) -> int:
    """The position of the first statement that no product is in or after."""
    return max((n for n, stmt in enumerate(body, 1) if has_product((stmt,))), default=0)


def _bytes(kernel: Kernel) -> tuple[int, int]:
    """Roughly, the shared memory that is in use until the last product, and that which only later statements use."""
    loops = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, For) and has_product(stmt.body)]
    rings = {x.target.buffer for x in visit.walk(loops) if isinstance(x, Store) and source_of(x.value)}
    end = after_products(kernel.body)
    first, later = (
        {x for x in visit.buffers(part) if x.space is Space.SHARED} for part in (kernel.body[:end], kernel.body)
    )
    stages = _fewest_stages(kernel)
    return sum(x.nbytes * (stages if x in rings else 1) for x in first), sum(x.nbytes for x in later - first)


def least_bytes(kernel: Kernel) -> int:
    """What a block needs for its rings to hide their loads."""
    return max(_bytes(kernel)) + RESERVED_SHARED_BYTES


def spare_bytes(kernel: Kernel, context: Context) -> int:
    """What one block then leaves of a multiprocessor, if no two of its buffers share a place."""
    return context.facts.target.shared_bytes - sum(_bytes(kernel)) - RESERVED_SHARED_BYTES // 2


def deepen_rings(kernel: Kernel, context: Context, plan: Plan, pack: Callable[[], dict[Buffer, Storage]]) -> None:
    """Takes as many blocks as leave each enough slots, and then as many slots as those blocks have room for."""
    total = context.facts.target.shared_bytes + RESERVED_SHARED_BYTES
    most = 1 if kernel.threads > WARP_GROUP else 3 if fragment_words(kernel.body) <= _FEW_WORDS else 2

    def fits(blocks: int) -> bool:
        plan.storage = pack()
        return blocks * (plan.shared_bytes + RESERVED_SHARED_BYTES) <= total

    grid = max(math.ceil(blocks_per_sm(kernel, context)), 1)
    for blocks in range(min(most, grid), 0, -1):
        # A second block hides more than a third slot does.
        plan.stages = {x: min(x.steps, _fewest_stages(kernel) if blocks > 2 else 2) for x in plan.stages}
        if fits(blocks):
            break
        if blocks == 2 and _is_long_and_unpipelined(kernel):
            plan.stages = dict.fromkeys(plan.stages, 1)
            if fits(blocks):
                break
    plan.stages = {channel: channel.steps for channel in plan.stages}
    is_straight = all(channel.fills == 1 for channel in plan.stages)
    # Threads take long to start many copies, and would start their own work late.
    is_short = all(x.fills <= (min(x.steps, 2) if x.by_threads else x.steps) for x in plan.stages)
    plan.loads_first = is_short and fits(min(grid, 2) if is_straight else blocks)
    if is_straight and not plan.loads_first:
        raise Inexpressible("its loads would not fit in shared memory all at once", kernel.loc)
    if not plan.loads_first:
        plan.resident_blocks, plan.stages = blocks, dict.fromkeys(plan.stages, 1)
        step = sum(buffer.nbytes for channel in plan.stages if channel.steps > 1 for buffer in channel.buffers)
        deepest = min(max(_BYTES_IN_FLIGHT // max(step, 1), 4), max(_MOST_SLOTS // len(plan.stages), 3))
        for stages in range(2, deepest + 1):
            for channel in (x for x in plan.stages if x.steps >= stages and plan.stages[x] == stages - 1):
                plan.stages[channel] = stages
                plan.stages[channel] -= not fits(blocks)
    plan.storage = pack()


def note_rings(context: Context, plan: Plan) -> None:
    for channel, stages in plan.stages.items():
        names, unit = ", ".join(x.name for x in channel.buffers), "cp.async" if channel.by_threads else "TMA"
        decision = f"a producer warp loads it by {unit}"
        context.note("buffer", names, decision, f"into a ring of {stages}" * (stages > 1), channel.buffers[0].loc)

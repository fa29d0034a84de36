"""A thread's side of the channels between the producer and the consumers."""

from __future__ import annotations

from collections.abc import Callable

from tl2triton.backends.gluon import hopper, ptx, ssa
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.memory import SHARED, Memory
from tl2triton.backends.gluon.stmts import Acquire, Channel, Fill, Release
from tl2triton.ir import build
from tl2triton.ir.expr import Expr
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Parallel


def _barrier(builder: Memory, channel: Channel, slot: build.Operand, is_empty: bool = False) -> Expr:
    start = builder.plan.storage[channel.barriers].offset + 8 * channel.steps * is_empty
    return build.add(build.add(SHARED, build.mul(slot, 8)), start)


def initialize(builder: Memory) -> None:
    """By one thread."""
    plan = builder.plan
    assert plan.producer
    for channel, stages in plan.stages.items():
        for slot in range(stages):
            fillers = plan.producer.threads if channel.by_threads else 1
            builder.run(ptx.INIT_MBARRIER, _barrier(builder, channel, slot), fillers, build.TRUE)
            if channel.is_refilled and not plan.loads_first:
                warps = builder.kernel.threads // WARP
                builder.run(ptx.INIT_MBARRIER, _barrier(builder, channel, slot, True), warps, build.TRUE)


def start(builder: Memory) -> None:
    """Each side stands just before the first slot."""
    for channel, stages in builder.plan.stages.items():
        builder.registers[channel.slot, 0], builder.registers[channel.phase, 0] = (
            build.const(stages - 1),
            build.const(1),
        )


def _advance(builder: Memory, channel: Channel) -> tuple[Expr, Expr]:
    slot, phase = builder.register((channel.slot, 0)), builder.register((channel.phase, 0))
    stages = builder.plan.stages[channel]
    if stages == 1:
        slot, phase = build.const(0), build.binary("xor", phase, 1)
    else:
        wraps = build.binary("eq", slot, stages - 1)
        slot, phase = (
            build.select(wraps, 0, build.add(slot, 1)),
            build.select(wraps, build.binary("xor", phase, 1), phase),
        )
    for buffer, value in ((channel.slot, slot), (channel.phase, phase)):
        builder.registers[buffer, 0] = builder.defined(value, buffer.name)
    return builder.register((channel.slot, 0)), builder.register((channel.phase, 0))


def fill(builder: Memory, stmt: Fill, copy: Callable[[Expr], None]) -> None:
    """`copy` starts the copies, given the barrier that counts their bytes."""
    channel, boxes = stmt.channel, builder.plan.boxes
    slot, phase = _advance(builder, channel)
    full = _barrier(builder, channel, slot)
    loops = (loop for part in stmt.body if isinstance(part, Copy) for loop in part.body if isinstance(loop, Parallel))
    size = sum(boxes[loop.axes[0]].nbytes for loop in loops if loop.axes[0] in boxes)

    def expect() -> None:
        builder.run(hopper.expect_bytes(arrives=not channel.by_threads), full, size)

    def work() -> None:
        if channel.is_refilled and not builder.plan.loads_first:
            builder.run(ptx.wait_mbarrier(False), _barrier(builder, channel, slot, True), build.binary("xor", phase, 1))
        if size or not channel.by_threads:
            builder.in_first_warp(expect)
        copy(full)
        if channel.by_threads:
            builder.run(ptx.TRACK_COPIES, full)
            builder.run(ptx.ARRIVE, full)

    if channel.by_threads:
        work()
    else:
        builder.in_first_warp(work)


def acquire(builder: Memory, stmt: Acquire) -> None:
    slot, phase = _advance(builder, stmt.channel)
    builder.run(ptx.wait_mbarrier(False), _barrier(builder, stmt.channel, slot), phase)
    if stmt.channel.by_threads and not builder.asynchronously_read.isdisjoint(stmt.channel.buffers):
        builder.run(ptx.PROXY_FENCE)
    builder.recent = {}


def _follows_fence(builder: Memory) -> bool:
    """Whether only other releases stand between here and a proxy fence."""
    codes = (getattr(node, "assembly", None) for node in reversed(builder.nodes) if not isinstance(node, ssa.Define))
    return next((x for x in codes if x not in (hopper.ARRIVE_IF, ptx.SYNC_WARP)), None) is ptx.PROXY_FENCE


def release(builder: Memory, stmt: Release) -> None:
    channel = stmt.channel
    if builder.plan.loads_first:
        return
    slot, stages = builder.register((channel.slot, 0)), builder.plan.stages[channel]
    if stmt.lag:
        slot = build.select(
            build.binary("lt", slot, stmt.lag), build.add(slot, stages - stmt.lag), build.sub(slot, stmt.lag)
        )
    kinds = {box.kind for box in builder.plan.boxes.values() if box.buffer in channel.buffers}
    if kinds - {"load"}:
        builder.run(hopper.DRAIN_STORES)
    if "load" in kinds and not builder.touched_by_threads.isdisjoint(channel.buffers) and not _follows_fence(builder):
        builder.run(ptx.PROXY_FENCE)
    builder.run(ptx.SYNC_WARP, builder.lanes)
    is_first = build.binary("eq", build.binary("and", builder.kernel.thread, WARP - 1), 0)
    builder.run(hopper.ARRIVE_IF, _barrier(builder, channel, slot, True), is_first)

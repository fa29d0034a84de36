"""The run-time loops."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import flow, values
from tl2triton.frontend.arrays import ONE, ZERO
from tl2triton.frontend.builder import Builder
from tl2triton.frontend.flow import DeviceLoop
from tl2triton.ir import build
from tl2triton.ir.expr import Expr
from tl2triton.ir.stmt import Pipeline
from tl2triton.language import launch, scopes
from tl2triton.language.annotating import among, annotated
from tl2triton.language.layout import owner_rule

__all__ = [
    "Parallel",
    "Persistent",
    "Pipelined",
    "Serial",
    "Unroll",
    "Vectorized",
    "grid",
    "loop_break",
    "parallel",
    "serial",
    "thread_binding",
    "unroll",
    "vectorized",
]


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> DeviceLoop:
    """A loop in order, with the arguments of `range`."""
    annotated("T.serial", annotations)
    return flow.counted(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> DeviceLoop:
    """A serial loop that is worth unrolling."""
    annotated("T.unroll", annotations, explicit=explicit, unroll_factor=unroll_factor)
    return flow.counted(start, stop, step, "unroll")


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> DeviceLoop:
    """A serial loop whose accesses are worth joining into wide ones."""
    annotated("T.vectorized", annotations)
    return flow.counted(start, stop, None, "vectorized")


Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, serial


def _stages(count: Any) -> int:
    stages = values.static(count or 0, "num_stages")
    if stages < 0:
        raise CompileError(f"num_stages is negative: {stages}")
    return stages


def _numbers(given: Any) -> Any:
    """Nested lists of integers, as tuples."""
    if isinstance(given, list | tuple | range):
        return tuple(map(_numbers, given))
    return values.static(given, "an entry of order, stage, group or sync")


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> DeviceLoop:
    """A serial loop whose loads may run `num_stages` iterations ahead."""
    annotated("T.Pipelined", annotations or among(sync))
    laid_out = [_numbers(part or ()) for part in (order, stage, group, None if isinstance(sync, Mapping) else sync)]
    pipeline = Pipeline(*laid_out) if any(laid_out) else None
    return flow.counted(start, stop, None, "pipelined", _stages(num_stages), pipeline)


def _extents(given: Sequence[Any], what: str) -> list[Expr]:
    if not given:
        raise CompileError(f"{what} needs at least one extent")
    return [values.integer(extent, f"an extent of {what}") for extent in given]


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
) -> DeviceLoop:
    """A nest of loops whose iterations are unordered and are shared among the block's threads."""
    sizes = _extents(extents, "T.Parallel")
    keywords = {"coalesced_width": coalesced_width, "prefer_async": prefer_async}
    given = annotated("T.Parallel", annotations, ["parallel_loop_layout", "parallel_loop_predicate"], **keywords)
    layout = loop_layout or given.get("parallel_loop_layout")

    def enter(builder: Builder) -> Sequence[Expr]:
        # A thread that the predicate keeps out leaves its iterations undone, so the test is inside the loop.
        wanted = builder.settled(values.truth(given.get("parallel_loop_predicate", True)))
        axes = flow.open_parallel(builder, sizes, owner_rule(layout, len(sizes)))
        builder.guard(wanted)
        return axes

    return DeviceLoop(enter)


def grid(*extents: Any) -> DeviceLoop:
    """A nest of serial loops, the last one fastest."""
    sizes = _extents(extents, "T.grid")
    known: list[Any] = [build.as_int(size) for size in sizes]
    unrolled = None if None in known else range(*known) if len(known) == 1 else itertools.product(*map(range, known))
    return DeviceLoop(lambda builder: flow.open_nest(builder, sizes, "serial"), unrolled)


def Persistent(
    domain: Any, wave_size: Any, index: Any, group_size: Any = 8, num_stages: int = 0, *, annotations: Any = None
) -> DeviceLoop:
    """The tiles of `domain` that fall to worker `index` of `wave_size`, taken in bands of `group_size` columns."""
    annotated("T.Persistent", annotations)
    *outer, columns = _extents(domain if isinstance(domain, tuple | list) else [domain], "T.Persistent")
    wave, worker, group = _extents((wave_size, index, group_size), "T.Persistent")
    width = build.binary("max", 1, build.binary("min", group, columns))
    shape = (build.binary("ceildiv", columns, width), *outer, width)
    total, stages = reduce(build.mul, shape), _stages(num_stages)

    def enter(builder: Builder) -> list[Expr]:
        waves = build.binary("ceildiv", total, wave)
        turn = flow.open_for(builder, ZERO, waves, ONE, "pipelined" if stages else "serial", stages)
        builder.christen(turn, "wave")
        slot = builder.snapshot(build.add(build.mul(turn, wave), worker))
        builder.christen(slot, "slot")
        builder.guard(build.binary("lt", slot, total))
        band, *indices, member = build.unflatten(slot, shape)
        tile = [builder.snapshot(node) for node in (*indices, build.add(build.mul(band, width), member))]
        builder.guard(build.binary("lt", tile[-1], columns))
        return tile

    return DeviceLoop(enter)


def thread_binding(start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> DeviceLoop:
    """A loop with one iteration for each thread or block along "threadIdx.x", "blockIdx.y" and so on."""
    annotated("T.thread_binding", annotations)
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    first, end = _extents((0, start) if stop is None else (start, stop), "T.thread_binding")
    names = [f"threadIdx.{axis}" for axis in "xyz"]

    def enter(builder: Builder) -> list[Expr]:
        if thread not in names or scopes.takes_launches(builder):
            return [build.add(first, values.expr(scopes.launch_thread(thread, build.sub(end, first))))]
        dim, count = names.index(thread), values.static(build.sub(end, first), "the extent of T.thread_binding")
        if count > (threads := launch.get_thread_extent(dim)):
            raise UnsupportedError(f"T.thread_binding needs {count} threads along {thread}, the kernel has {threads}")
        own = values.expr(launch.get_thread_binding(dim))
        builder.guard(build.binary("lt", own, count))
        return [build.add(first, own)]

    return DeviceLoop(enter, assignable=True, launches=True)


def loop_break() -> None:
    """Leaves the innermost run-time loop, as `break` does."""
    flow.jump("break")

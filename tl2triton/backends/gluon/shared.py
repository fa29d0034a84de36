"""Lays out each shared buffer, and gives it a place. Buffers that are never live together may have the same."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tl2triton.backends.gluon.boxes import panel_bytes
from tl2triton.backends.gluon.divergence import WARP, Divergence, Team
from tl2triton.backends.gluon.layouts import row_major
from tl2triton.backends.gluon.mbarriers import mbarriers_of
from tl2triton.backends.gluon.prefetch import whole_stores
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sites import Access, Site, coordinates, sites_of, values_at
from tl2triton.backends.gluon.stages import deepen_rings, note_rings
from tl2triton.backends.gluon.stmts import Acquire, Plan, Storage
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space
from tl2triton.ir.program import BufferLayout, Kernel
from tl2triton.ir.schedule import AsyncWait, Copy
from tl2triton.ir.stmt import Block, For, Gemm, If, Intrinsic, Parallel, Stmt, While
from tl2triton.passes.analysis.rewriting import inlined, own_loads
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

CHUNK = 16
"""The bytes of the widest access. A swizzle moves whole chunks."""
_BANK_BYTES = 128
_SMALL_BYTES = 512

Interval = tuple[int, int]


def swizzled(offset: np.ndarray | int, width: int) -> np.ndarray | int:
    """Where the hardware's swizzle for panels of `width` bytes puts a byte."""
    return offset ^ (offset >> 3 & width - CHUNK)


def element_offset(load: Load, storage: Storage) -> Expr:
    """An element's position in its buffer, before any swizzle."""
    indices, dims = list(load.indices), list(load.buffer.dims)
    if storage.swizzle:
        width = storage.swizzle * 8 // load.dtype.bits
        row, column = indices[-2:]
        indices[-2:] = build.binary("floordiv", column, width), row, build.binary("floormod", column, width)
        dims[-2:] = dims[-1] // width, dims[-2], width
    elif layout := storage.layout:
        rank = len(dims) - len(layout.axes)
        at = {axis: build.cast(index, axis.dtype) for axis, index in zip(layout.axes, indices[rank:], strict=True)}
        indices[rank:], dims[rank:] = (visit.substitute(place, at) for place in layout.index), storage.extents
    return build.flatten(indices, build.row_major(dims))


def place_shared(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    divergence, users = Divergence(kernel, context), defaultdict[Buffer, list[tuple[Site, Access]]](list)
    for site in (site for pair in divergence.regions(kernel.body) for site in sites_of(*pair)):
        for access in (access for access in site.accesses if access.load.buffer.space is Space.SHARED):
            users[access.load.buffer].append((site, access))
    shapes = {buffer: _shape(buffer, uses, divergence, context, plan) for buffer, uses in users.items()}
    shapes |= {barrier: Storage(0, barrier.nbytes) for barrier in mbarriers_of(kernel)}
    teams = {buffer: {site.region.team for site, _ in uses} for buffer, uses in users.items()}
    shapes |= {channel.barriers: Storage(0, channel.barriers.nbytes) for channel in plan.stages}
    renewed = (x for x in users if x not in plan.channels and _is_renewed(kernel.body, x))
    for is_tight in (False, True):
        pack = _packer(shapes, teams, plan.temporaries.union(renewed if is_tight else ()), divergence, plan)
        plan.storage = pack()
        if plan.stages:
            deepen_rings(kernel, context, plan, pack)
        is_shallow = any(stages < min(channel.steps, 2) for channel, stages in plan.stages.items())
        if plan.shared_bytes <= context.facts.target.shared_bytes and not is_shallow:
            break
    note_rings(context, plan)
    for buffer in (buffer for buffer in users if buffer.loc and buffer not in plan.temporaries):
        place = plan.storage[buffer]
        how = (
            f"swizzled in panels of {place.swizzle} bytes"
            if place.swizzle
            else "as annotated"
            if place.layout
            else "row-major"
        )
        context.note("buffer", buffer.name, "shared memory", f"{place.size} bytes at {place.offset}, {how}", buffer.loc)
    if plan.shared_bytes > (target := context.facts.target).shared_bytes:
        message = f"it needs {plan.shared_bytes} bytes of shared memory, and {target.name} has {target.shared_bytes}"
        raise Inexpressible(message, kernel.loc)
    return kernel


def _is_renewed(body: Block, buffer: Buffer) -> bool:
    """Whether all of a buffer is written before any is read, each time that the block which holds its uses runs."""
    first, *later = (stmt for stmt in body if buffer in visit.buffers((stmt,)))
    if not later and isinstance(first, For | While | If):
        arms = [block for block in visit.blocks(first) if buffer in visit.buffers(block)]
        is_tested = any(load.buffer is buffer for load in own_loads(first))
        return not is_tested and all(_is_renewed(arm, buffer) for arm in arms)
    return buffer not in visit.read((first,)) and any(x.target.buffer is buffer for x in whole_stores(first))


def _packer(
    shapes: dict[Buffer, Storage],
    teams: dict[Buffer, set[Team]],
    brief: set[Buffer],
    divergence: Divergence,
    plan: Plan,
) -> Callable[[], dict[Buffer, Storage]]:
    """First fit, largest first, for the plan's stages. No loop carries the contents of the `brief` buffers round."""
    live, channels = _intervals(divergence, brief, plan), plan.channels
    by_tma = {box.buffer for box in plan.boxes.values()}
    has_roles = any(map(is_event, visit.walk(divergence.kernel.body)))

    def meet(a: Buffer, b: Buffer) -> bool:
        if Space.BARRIER in (a.space, b.space):
            return True
        if has_roles and not ({a, b} <= brief and len(teams[a] | teams[b]) == 1):
            return True
        return live[a][0] <= live[b][1] and live[b][0] <= live[a][1]

    def alignment_of(buffer: Buffer) -> int:
        storage = shapes[buffer]
        return 8 * storage.swizzle or (_BANK_BYTES if storage.size >= _BANK_BYTES or buffer in by_tma else CHUNK)

    def whole(buffer: Buffer) -> Storage:
        if buffer not in channels:
            return shapes[buffer]
        stride = -(-shapes[buffer].size // alignment_of(buffer)) * alignment_of(buffer)
        return replace(shapes[buffer], size=stride * plan.stages[channels[buffer]], stride=stride)

    def pack() -> dict[Buffer, Storage]:
        placed: dict[Buffer, Storage] = {}
        for buffer in sorted(shapes, key=lambda buffer: -whole(buffer).size):
            taken, alignment = [place for other, place in placed.items() if meet(buffer, other)], alignment_of(buffer)
            ends = sorted({0, *(-(-(place.offset + place.size) // alignment) * alignment for place in taken)})
            places = (replace(whole(buffer), offset=offset) for offset in ends)
            placed[buffer] = next(place for place in places if not any(map(place.overlaps, taken)))
        return placed

    return pack


def _intervals(divergence: Divergence, brief: set[Buffer], plan: Plan) -> dict[Buffer, Interval]:
    """From each buffer's first statement to its last, and over the loops that may carry its contents round.

    Sharing a place costs a barrier, so the arms of a branch that parts threads do not, and nor do small buffers.
    """
    body = divergence.kernel.body
    stmts = list(visit.walk(body))
    position = {stmt: n for n, stmt in enumerate(stmts)}
    waits = [n for n, stmt in enumerate(stmts) if isinstance(stmt, AsyncWait)]
    live: dict[Buffer, Interval] = {}

    def span(stmt: Stmt) -> Interval:
        return position[stmt], position[stmt] + len(list(visit.walk((stmt,)))) - 1

    def block(body: Block, loop: Interval | None, operation: Interval | None) -> None:
        for stmt in body:
            own = operation or (span(stmt) if isinstance(stmt, Parallel | While) else (position[stmt],) * 2)
            parts = isinstance(stmt, If) and divergence(stmt.condition)
            around = loop or (span(stmt) if isinstance(stmt, For | While) or parts else None)
            if isinstance(stmt, Copy) and not stmt.awaited:
                # It may be under way until the last wait.
                around = (around or span(stmt))[0], max([(around or span(stmt))[1], *waits])
            for buffer in (load.buffer for load in own_loads(stmt) if load.buffer.space is Space.SHARED):
                start, end = own if buffer in brief else around or own
                if buffer in plan.private or (buffer.nbytes <= _SMALL_BYTES and not plan.frugal):
                    start, end = 0, len(stmts)
                live[buffer] = min(start, live.get(buffer, (start,))[0]), max(end, live.get(buffer, (0, end))[1])
            for inner in visit.blocks(stmt):
                block(inner, around, own if operation or isinstance(stmt, Parallel) else None)

    block(body, None, None)
    # C code may keep an address, or start a copy to it.
    reached = (node.loads[-1].buffer for stmt in stmts if isinstance(stmt, Intrinsic) for node in stmt.reads)
    live |= dict.fromkeys(reached, (0, len(stmts)))
    # The producer may fill a ring at any time before the consumers last acquire it.
    for stmt in (stmt for stmt in stmts if isinstance(stmt, Acquire)):
        last = max(span(outer)[1] for outer in body if stmt in visit.walk((outer,)))
        live |= {buffer: (0, max(last, live[buffer][1])) for buffer in stmt.channel.buffers}
    # A brief buffer that is filled before a loop and read in it lives through the whole loop.
    for start, end in (span(stmt) for stmt in stmts if isinstance(stmt, For | While)):
        live |= {buffer: (a, end) for buffer, (a, b) in live.items() if a < start <= b < end}
    return live


def _shape(
    buffer: Buffer, users: list[tuple[Site, Access]], divergence: Divergence, context: Context, plan: Plan
) -> Storage:
    size, width = buffer.dtype.bits // 8, panel_bytes(buffer)
    plain = Storage(0, -(-buffer.count * size // CHUNK) * CHUNK)
    products = [plan.products[s.stmt.c.axes[0]] for s, _ in users if isinstance(s.stmt, Gemm)]
    stated = next((x for x in reversed(divergence.kernel.layouts) if x.buffer is buffer and x.thread is None), None)
    if any(box.buffer is buffer for box in plan.boxes.values()):
        return replace(plain, swizzle=width)
    if stated and not stated.swizzle:
        extents = _extents(stated)
        if extents and not any(product.instruction == "wgmma" for product in products):
            count = math.prod(buffer.dims[: len(buffer.dims) - len(stated.axes)]) * math.prod(extents)
            return Storage(0, -(-count * size // CHUNK) * CHUNK, layout=stated, extents=extents)
        reason = (
            "wgmma reads only the hardware's swizzles" if extents else "it gives two elements one place, or is sparse"
        )
        context.note("annotation", buffer.name, "its layout is replaced", reason, stated.loc)
    if any(visit.takes_addresses(access.stmt) for _, access in users):
        # C code sees the bytes as they lie, so they lie as they would in TileLang.
        return replace(plain, swizzle=stated.swizzle if stated and stated.swizzle else width * bool(products))
    if width and (
        products
        or (stated and stated.swizzle)
        or _conflicts(users, width, divergence, plan) < _conflicts(users, 0, divergence, plan)
    ):
        return replace(plain, swizzle=width)
    return plain


def _extents(layout: BufferLayout) -> tuple[int, ...] | None:
    """Those of a layout's places, if it is one to one and wastes little."""
    dims = layout.buffer.dims[len(layout.buffer.dims) - len(layout.axes) :]
    values = dict(zip(layout.axes, np.indices(dims).reshape(len(dims), -1), strict=True))
    places = [values_at(place, values) for place in layout.index]
    if not places or any(place is None or np.min(place) < 0 for place in places):
        return None
    extents = tuple(int(np.max(place)) + 1 for place in places)  # type: ignore[arg-type]
    distinct = len(np.unique(row_major(places, extents))) == math.prod(dims)  # type: ignore[arg-type]
    return extents if distinct and math.prod(extents) <= 4 * math.prod(dims) else None


def _conflicts(users: list[tuple[Site, Access]], width: int, divergence: Divergence, plan: Plan) -> int:
    """Roughly, the passes that shared memory needs for each access's first warp."""
    return sum(_passes(users, Storage(0, 0, width), divergence, plan))


def _passes(users: list[tuple[Site, Access]], storage: Storage, divergence: Divergence, plan: Plan) -> Iterator[int]:
    for site, access in users:
        layout = site.layout(plan.layouts)
        offset = inlined(element_offset(access.load, storage), divergence.scope)
        values = dict.fromkeys(offset.variables, 0) | coordinates(site, layout.taking([0]), divergence)
        if (found := values_at(offset, values)) is not None:
            first = int(layout.valid[:, 0].argmax())
            offsets = (
                np.broadcast_to(found, (len(layout.valid), 1))[first : first + WARP, 0] * access.load.dtype.bits // 8
            )
            chunks = np.unique((swizzled(offsets, storage.swizzle) if storage.swizzle else offsets) // CHUNK)
            yield int(np.bincount(chunks % (_BANK_BYTES // CHUNK)).max()) * layout.slots

"""Scans, and reductions over more threads than a warp's shuffles reach, as per-thread code on shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tl2triton.backends.emit.scalars import working_type
from tl2triton.backends.gluon.divergence import WARP, Divergence, Region, Team
from tl2triton.backends.gluon.reductions import combined
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build
from tl2triton.ir.algebra import is_power_of_two
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Collective, If, Let, Parallel, Scan, Stmt, Store, Tile
from tl2triton.passes.analysis.rewriting import allocate, copy_tile, whole_tile
from tl2triton.passes.analysis.trips import counted
from tl2triton.passes.canonicalize.jumps import variable
from tl2triton.passes.context import Context

_RUN = 4
"""The elements of a long row that a lane scans by itself."""


def expand_scans(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    for stmt, region in divergence.regions(kernel.body):
        if isinstance(stmt, Scan):
            change[stmt] = tuple(_scan(stmt, region.team, kernel.thread, plan))
        elif isinstance(stmt, Collective) and stmt.op not in ("shuffle", "match") and not _fits_a_warp(stmt):
            change[stmt] = tuple(_through_memory(stmt, region, kernel, plan))
    return divergence.rewritten(change)


def _scan(stmt: Scan, team: Team, thread: Var, plan: Plan) -> Iterator[Stmt]:
    extents, loc = stmt.source.extents, stmt.loc
    dtype, length = working_type(stmt.target.element.dtype), extents[stmt.axis]
    buffer = stmt.target.target.buffer
    is_source = _is_all_of(stmt.source, buffer)
    is_apart = all(load.buffer is not buffer for load in stmt.source.element.loads)
    in_place = buffer.space is Space.SHARED and buffer.dtype is dtype and _is_all_of(stmt.target, buffer)
    if not (in_place := in_place and (is_source or is_apart)):
        buffer = allocate(f"{buffer.name}_scan", dtype, extents, Space.SHARED, stmt)
        plan.temporaries.add(buffer)
    others = [n for position, n in enumerate(extents) if position != stmt.axis]
    rows, total = math.prod(others), variable("total", dtype)
    row, step = Var("row"), Var("step")

    def element(place: Expr) -> Load:
        indices = list(build.unflatten(row, others))
        indices.insert(stmt.axis, build.sub(length - 1, place) if stmt.reverse else place)
        return build.load(buffer, indices)

    start = Store(total, build.identity(stmt.op, dtype), loc=loc)
    if not (in_place and is_source):
        yield copy_tile(stmt.source, whole_tile(buffer), stmt)
    is_last = math.prod(extents[stmt.axis + 1 :]) == 1
    if not team.is_aligned() or length <= 8 or rows >= (team.count if is_last else WARP):
        here = element(step)
        add = Store(total, combined(stmt.op, total, here), loc=loc), Store(here, total, loc=loc)
        yield Parallel((row,), (build.const(rows),), (start, counted(step, length, add, stmt)), loc=loc)
    else:
        turn, warps = Var("turn"), team.count // WARP
        warp = build.binary("floordiv", build.sub(thread, team.first), WARP)
        run = _RUN if is_last and length % (_RUN * WARP) == 0 else 1
        steps = tuple(_warp_step(stmt, element, total, step, thread, run))
        body = start, counted(step, -(-length // (run * WARP)), steps, stmt)
        mine = (
            Let(row, build.add(build.mul(turn, warps), warp), loc=loc),
            *(body if rows <= warps else (If(build.binary("lt", row, rows), body, loc=loc),)),
        )
        turns = counted(turn, -(-rows // warps), mine, stmt)
        yield If(build.binary("lt", thread, team.first + min(rows, warps) * WARP), (turns,), loc=loc)
    if not in_place:
        yield copy_tile(whole_tile(buffer), stmt.target, stmt)


def _is_all_of(tile: Tile, buffer: Buffer) -> bool:
    return tile.extents == buffer.dims and tile.element is Load(buffer, tile.axes)


def _warp_step(
    stmt: Scan, element: Callable[[Expr], Load], total: Load, step: Var, thread: Var, run: int
) -> Iterator[Stmt]:
    """A warp scans the next part of its row, of which each lane takes `run` neighbours."""
    length, dtype, loc = stmt.source.extents[stmt.axis], total.dtype, stmt.loc
    lane, identity = build.binary("floormod", thread, WARP), build.identity(stmt.op, dtype)
    places = [build.add(build.mul(build.add(build.mul(step, WARP), lane), run), n) for n in range(run)]
    inside, own = build.binary("lt", places[0], length), [Var("value", dtype) for _ in places]

    def from_below(below: Var, value: Expr, distance: int) -> Collective:
        source = build.binary("floormod", build.add(thread, WARP - distance), WARP)
        return Collective("shuffle", below, value, lane=source, loc=loc)

    yield Let(own[0], build.select(inside, element(places[0]), identity), loc=loc)
    for before, value, place in zip(own, own[1:], places[1:], strict=False):
        yield Let(value, combined(stmt.op, before, element(place)), loc=loc)
    value = own[-1]
    for distance in (1 << n for n in range(5) if 1 << n < length):
        yield from_below(below := Var("below", dtype), value, distance)
        chosen = build.select(build.binary("ge", lane, distance), combined(stmt.op, below, value), value)
        yield Let(value := Var("value", dtype), chosen, loc=loc)
    yield Let(result := Var("value", dtype), combined(stmt.op, total, value), loc=loc)
    if run > 1:
        yield from_below(below := Var("below", dtype), result, 1)
        start = build.select(build.binary("ge", lane, 1), below, total)
        yield from (
            Store(element(x), combined(stmt.op, start, y), loc=loc) for x, y in zip(places[:-1], own, strict=False)
        )
    last_store = Store(element(places[-1]), result, loc=loc)
    yield last_store if run > 1 else If(inside, (last_store,), loc=loc)
    if length > run * WARP:
        yield Collective("shuffle", last := Var("total", dtype), result, lane=build.const(WARP - 1), loc=loc)
        yield Store(total, last, loc=loc)


def _fits_a_warp(stmt: Collective) -> bool:
    return is_power_of_two(stmt.group) and is_power_of_two(stmt.stride) and stmt.group * stmt.stride <= WARP


def _through_memory(stmt: Collective, region: Region, kernel: Kernel, plan: Plan) -> Iterator[Stmt]:
    span, thread, dtype, loc = stmt.group * stmt.stride, kernel.thread, stmt.result.dtype, stmt.loc
    team, index = region.team, np.arange(kernel.threads)
    groups = index // span * stmt.stride + index % stmt.stride
    if not region.is_converged or (np.isin(groups, groups[region.active]) != team.mask(kernel.threads)).any():
        raise Inexpressible("only some threads of a group of several warps reach this reduction", loc)
    value, size = stmt.value, WARP if stmt.stride == 1 and stmt.group % WARP == 0 else 1
    if size == WARP:
        value = Var(stmt.result.name, dtype)
        yield replace(stmt, result=value, group=WARP)
    count = -(-kernel.threads // size)
    buffer = allocate(f"{stmt.result.name}s", dtype, [count], Space.SHARED, stmt)
    plan.temporaries.add(buffer)
    post = Store(build.load(buffer, [build.binary("floordiv", thread, size)]), value, loc=loc)
    yield If(build.binary("eq", build.binary("floormod", thread, size), 0), (post,), loc=loc)
    total, member = variable(stmt.result.name, dtype), Var("member")
    first = build.mul(build.binary("floordiv", thread, span), span // size)
    place = build.add(build.add(first, build.binary("floormod", thread, stmt.stride)), build.mul(member, stmt.stride))
    add = Store(total, combined(stmt.op, total, build.load(buffer, [place])), loc=loc)
    yield Store(total, build.identity(stmt.op, dtype), loc=loc)
    yield counted(
        member, min(stmt.group // size, count), (If(build.binary("lt", place, count), (add,), loc=loc),), stmt
    )
    yield Let(stmt.result, total, loc=loc)

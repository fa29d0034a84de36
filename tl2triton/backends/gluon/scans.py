"""Scans, and reductions over more threads than a warp's shuffles reach, as per-thread code on shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tl2triton.backends.emit.scalars import working_type
from tl2triton.backends.gluon.divergence import WARP, Divergence, Region, Team
from tl2triton.backends.gluon.reductions import combined
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build
from tl2triton.ir.algebra import is_power_of_two
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Collective, If, Let, Parallel, Scan, Stmt, Store
from tl2triton.passes.analysis.rewriting import allocate, copy_tile, whole_tile
from tl2triton.passes.analysis.trips import counted
from tl2triton.passes.canonicalize.jumps import variable
from tl2triton.passes.context import Context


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
    buffer = allocate(f"{stmt.target.target.buffer.name}_scan", dtype, extents, Space.SHARED, stmt)
    plan.temporaries.add(buffer)
    others = [n for position, n in enumerate(extents) if position != stmt.axis]
    rows, total = math.prod(others), variable("total", dtype)

    def element(row: Expr, step: Expr) -> Load:
        indices = list(build.unflatten(row, others))
        indices.insert(stmt.axis, build.sub(length - 1, step) if stmt.reverse else step)
        return build.load(buffer, indices)

    start = Store(total, build.identity(stmt.op, dtype), loc=loc)
    yield copy_tile(stmt.source, whole_tile(buffer), stmt)
    row, step = Var("row"), Var("step")
    is_last = math.prod(extents[stmt.axis + 1 :]) == 1
    if not team.is_aligned() or length <= 8 or rows >= (team.count if is_last else WARP):
        here = element(row, step)
        add = Store(total, combined(stmt.op, total, here), loc=loc), Store(here, total, loc=loc)
        yield Parallel((row,), (build.const(rows),), (start, counted(step, length, add, stmt)), loc=loc)
    else:
        # A warp takes a row, 32 elements at a time.
        turn, warps = Var("turn"), team.count // WARP
        lane, warp = (
            build.binary("floormod", thread, WARP),
            build.binary("floordiv", build.sub(thread, team.first), WARP),
        )
        place = build.add(build.mul(step, WARP), lane)
        here, inside = element(row, place), build.binary("lt", place, length)
        value = Var("value", dtype)
        steps: list[Stmt] = [Let(value, build.select(inside, here, start.value), loc=loc)]
        for distance in (1 << n for n in range(5) if 1 << n < length):
            below, more = Var("below", dtype), Var("value", dtype)
            source = build.binary("floormod", build.add(thread, WARP - distance), WARP)
            chosen = build.select(build.binary("ge", lane, distance), combined(stmt.op, below, value), value)
            steps += Collective("shuffle", below, value, lane=source, loc=loc), Let(more, chosen, loc=loc)
            value = more
        result, last = Var("value", dtype), Var("total", dtype)
        steps += (
            Let(result, combined(stmt.op, total, value), loc=loc),
            If(inside, (Store(here, result, loc=loc),), loc=loc),
        )
        if length > WARP:
            steps += (
                Collective("shuffle", last, result, lane=build.const(WARP - 1), loc=loc),
                Store(total, last, loc=loc),
            )
        body = start, counted(step, -(-length // WARP), tuple(steps), stmt)
        mine = (
            Let(row, build.add(build.mul(turn, warps), warp), loc=loc),
            If(build.binary("lt", row, rows), body, loc=loc),
        )
        turns = counted(turn, -(-rows // warps), mine, stmt)
        yield If(build.binary("lt", thread, team.stop), (turns,), loc=loc)
    yield copy_tile(whole_tile(buffer), stmt.target, stmt)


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

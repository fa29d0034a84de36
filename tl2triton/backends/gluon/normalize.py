"""Brings tile IR to the few forms that the later passes know."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.divergence import Divergence
from tl2triton.backends.gluon.mbarriers import has_mbarriers
from tl2triton.backends.gluon.prefetch import inside_copies
from tl2triton.backends.gluon.refusal import Inexpressible, serves
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, dtypes, visit
from tl2triton.ir.expr import Apply, Expr, Load, Space, Var, post_order
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import (
    AsyncWait,
    Commit,
    Copy,
    Directive,
    Expect,
    Prefetch,
    SetOccupancy,
    SetRegisters,
    unscheduled,
)
from tl2triton.ir.stmt import Block, Gemm, If, Let, Parallel, Stmt, Store, TileCall, While
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.analysis.trips import counted
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

_MAX_SLOTS = 64
"""A longer share of a parallel loop becomes a serial loop, unless the loop indexes fragments."""


def check_expressible(kernel: Kernel, context: Context) -> Kernel:
    """Declines what only the tile back end has a form for."""
    target = context.facts.target
    if not serves(target):
        raise Inexpressible(f"it serves NVIDIA's sm_80 and later, and the target is {target.name}", kernel.loc)
    lacking = {dtypes.E4M3FNUZ, dtypes.E5M2FNUZ} | ({dtypes.E4M3, dtypes.E5M2} if target.capability < 90 else set())
    for stmt in visit.walk(kernel.body):
        nodes = list(post_order(*visit.expressions(stmt)))
        if isinstance(stmt, TileCall) or any(isinstance(node, Apply) for node in nodes):
            raise Inexpressible("T.call_triton needs Triton's own tiles", stmt.loc)
        if dtype := next((node.dtype for node in nodes if node.dtype in lacking), None):
            raise Inexpressible(f"{target.name} has no exact conversion to {dtype}", stmt.loc)
    return kernel


def keep_copies(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Of the schedule's statements, there stay cp.async copies with what awaits them, and counts of registers."""
    stmts = list(visit.walk(kernel.body))
    meets, has_roles = has_mbarriers(kernel), any(map(is_event, stmts))
    awaited = any(isinstance(x, AsyncWait) and x.queue == "copy" for x in stmts)
    fetched = set() if has_product(kernel.body) else visit.read(unscheduled(kernel.body))
    awaited |= meets and any(isinstance(stmt, Expect) for stmt in stmts)

    def change(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Copy):
            if stmt.unit != "cp_async" or stmt.awaited or not awaited:
                return stmt.body
            return (stmt, Commit("copy", spelling="async_copy", loc=stmt.loc)) if stmt.commits else stmt
        if meets and (isinstance(stmt, Expect) or (isinstance(stmt, SetRegisters) and not stmt.role)):
            return stmt
        if isinstance(stmt, AsyncWait) and stmt.queue == "wgmma" and has_roles:
            return stmt
        if isinstance(stmt, Prefetch) and stmt.address.loads[-1].buffer.root in fetched:
            return stmt
        if isinstance(stmt, SetOccupancy):
            plan.resident_blocks = max(stmt.blocks, 1)
        elif isinstance(stmt, Directive) and not (isinstance(stmt, Commit | AsyncWait) and stmt.queue == "copy"):
            context.note("annotation", f"T.{stmt.spelling}", "ignored", "the back end orders that by itself", stmt.loc)
        elif awaited or not isinstance(stmt, Directive):
            return stmt
        return ()

    return replace(kernel, body=visit.transform(kernel.body, change))


def name_clears(kernel: Kernel, context: Context) -> Kernel:
    """Reads the memory that says whether a product starts from zero before it, since its sites are its tiles'."""

    def change(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, Gemm) or all(load.buffer.space is Space.LOCAL for load in stmt.clear.loads):
            return stmt
        return Let(clear := Var("clear", stmt.clear.dtype), stmt.clear, loc=stmt.loc), replace(stmt, clear=clear)

    return replace(kernel, body=visit.transform(kernel.body, change))


def name_scalars(kernel: Kernel, context: Context) -> Kernel:
    """Reads a mutable scalar through a binding wherever its last store is known, so that analyses see the value."""

    def block(body: Block, known: dict[Expr, Expr]) -> Iterator[Stmt]:
        for stmt in body:
            written = visit.written((stmt,))
            after = {load: value for load, value in known.items() if load.loads[-1].buffer not in written}
            seen = after if isinstance(stmt, While) else known
            if any(load in seen for load in visit.loads_of(stmt)):
                stmt = _reading(stmt, seen)
            inner = known if isinstance(stmt, If) else after
            stmt = visit.map_blocks(stmt, lambda part: block(part, inner))  # noqa: B023
            if isinstance(stmt, Store) and _is_scalar(stmt.target):
                after[stmt.target] = name = Var(stmt.target.buffer.name, stmt.target.dtype)
                yield Let(name, stmt.value, loc=stmt.loc)
                stmt = replace(stmt, value=name)
            yield stmt
            known = after

    body = tuple(block(kernel.body, {}))
    read = visit.read(body)

    def used(stmt: Stmt) -> Block:
        return () if isinstance(stmt, Store) and _is_scalar(stmt.target) and stmt.target.buffer not in read else (stmt,)

    return replace(kernel, body=visit.transform(body, used))


def _is_scalar(element: Load) -> bool:
    buffer = element.buffer
    return buffer.space is Space.LOCAL and buffer.count == 1 and not buffer.dtype.is_float and not element.variables


def _reading(stmt: Stmt, known: dict[Expr, Expr]) -> Stmt:
    rewrite, target = visit.bottom_up(lambda node: known.get(node, node)), visit.target_of(stmt)
    if target not in known:
        return visit.map_expressions(stmt, rewrite)
    return replace(stmt, value=rewrite(stmt.value)) if isinstance(stmt, Store) else stmt


def shape_loops(kernel: Kernel, context: Context) -> Kernel:
    """A thread's own parallel loops become serial ones, and a branch between two stores a selection."""

    def change(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, If):
            return _selected(stmt)
        if not isinstance(stmt, Parallel) or not stmt.per_thread:
            return stmt
        body = stmt.body
        for axis, extent in reversed(list(zip(stmt.axes, stmt.extents, strict=True))):
            body = (replace(counted(axis, extent, body, stmt), kind="vectorized"),)
        return body[0]

    return replace(kernel, body=visit.transform(kernel.body, change))


def _selected(branch: If) -> Stmt | Block:
    """Both arms store to the same elements: then neighbouring elements can be stored together."""
    then, otherwise = ({x.target: x for x in arm if isinstance(x, Store)} for arm in (branch.body, branch.orelse))
    buffers = {target.buffer.root for target in then}
    if then.keys() != otherwise.keys() or not len(buffers) == len(branch.body) == len(branch.orelse):
        return branch
    in_memory = [buffer for buffer in buffers if buffer.space not in (Space.FRAGMENT, Space.LOCAL)]
    is_apart = all(buffer.on_chip for buffer in buffers) and buffers.isdisjoint(visit.read((branch,)))
    if not in_memory or not (len(buffers) == 1 or is_apart):
        return branch
    return tuple(
        replace(x, value=build.select(branch.condition, x.value, otherwise[x.target].value)) for x in then.values()
    )


def cut_strips(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """A long parallel loop over memory becomes a serial loop of shorter ones. A cp.async copy takes no registers."""
    copies = inside_copies(kernel)
    regions = dict(Divergence(kernel, context).regions(kernel.body))

    def change(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Parallel) or stmt.axes[0] in plan.owned or stmt.axes[0] in plan.boxes:
            return stmt
        threads = regions[stmt].team.count if stmt in regions else kernel.threads
        # A role of a few warps has few registers.
        slots = _MAX_SLOTS // 2 if 4 * threads <= kernel.threads else _MAX_SLOTS
        return _in_strips(stmt, threads, slots * (4 if stmt in copies else 1))

    return replace(kernel, body=visit.transform(kernel.body, change))


def _in_strips(loop: Parallel, threads: int, slots: int) -> Stmt:
    extents, loads = extents_of(loop), (load for stmt in visit.walk(loop.body) for load in own_loads(stmt))
    held = {var for load in loads if load.buffer.space is Space.FRAGMENT for var in load.variables}
    room = slots * threads
    if math.prod(extents) <= room or loop.layout or held:
        return loop
    position = next(n for n, extent in enumerate(extents) if extent > 1)
    axis, extent = loop.axes[position], extents[position]
    most = max(room // math.prod(extents[position + 1 :]), 1)
    step = threads * 8 if position == len(extents) - 1 else 1
    size = next((n for n in range(most, most // 4, -1) if extent % n == 0 and n % step == 0), most)
    strip, lane = Var(f"{axis.name}_strip", axis.dtype), Var(axis.name, axis.dtype)
    body = loop.body if extent % size == 0 else (If(build.binary("lt", axis, extent), loop.body, loc=loop.loc),)
    inner = replace(
        loop,
        axes=(*loop.axes[:position], lane, *loop.axes[position + 1 :]),
        extents=(*loop.extents[:position], build.const(size), *loop.extents[position + 1 :]),
        body=(Let(axis, build.add(build.mul(strip, size), lane), loc=loop.loc), *body),
    )
    return counted(strip, -(-extent // size), (_in_strips(inner, threads, slots),), loop)

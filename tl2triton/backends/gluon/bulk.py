"""Gives TMA the copies that the program's own threads would make: a role's loads, and a kernel's results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.boxes import Box, ends_of, find_box
from tl2triton.backends.gluon.divergence import WARP, Divergence, Region
from tl2triton.backends.gluon.fills import spelt_out
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.stages import after_products, least_bytes, spare_bytes
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.expr import Buffer, Expr, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import Copy, Expect
from tl2triton.ir.stmt import Atomic, Block, For, Gemm, If, Let, Parallel, Stmt, Store, Sync, While
from tl2triton.passes.analysis import effects
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import allocate, inlined, whole_scope
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context
from tl2triton.passes.optimize.masks import everywhere
from tl2triton.passes.serialize.skeleton import is_event

_FEWEST_BYTES = 2048
"""Threads store a smaller tile as quickly."""


def _only_write(loop: Stmt) -> tuple[Store | Atomic, tuple[If, ...]] | None:
    """The one write of a parallel loop, and the branches round it."""
    body, tests = (loop.body if isinstance(loop, Parallel) else ()), list[If]()
    while len(body := tuple(x for x in body if tests or not isinstance(x, Let))) == 1:
        if not isinstance(stmt := body[0], If) or stmt.orelse:
            return (stmt, tuple(tests)) if isinstance(stmt, Store | Atomic) else None
        tests.append(stmt)
        body = stmt.body
    return None


def stage_results(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """A product's result goes to memory by way of a shared buffer, since each thread holds only pairs of a row."""
    results = {stmt.c.target.buffer for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm)}
    for stmt in visit.walk(kernel.body):
        if isinstance(stmt, Store) and stmt.target.buffer.space is Space.FRAGMENT and visit.read((stmt,)) & results:
            results.add(stmt.target.buffer)
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    room, last = spare_bytes(kernel, context), after_products(kernel.body)
    reused = max(least_bytes(kernel), context.facts.target.shared_bytes // 4)
    for loop, region in divergence.regions(kernel.body):
        if not (found := _only_write(loop)) or not region.active.all():
            continue
        assert isinstance(loop, Parallel)
        (write, tests), extents = found, extents_of(loop)
        value, dtype = spelt_out(write.value, loop), write.target.dtype
        if (
            not value
            or len(extents) != 2
            or loop.axes[0] in plan.owned
            or write.target.buffer.space is not Space.GLOBAL
        ):
            continue
        size, is_last = math.prod(extents) * dtype.bits // 8, loop in visit.walk(kernel.body[last:])
        whole = (x for x in value.loads if x.buffer in results and set(x.indices) == set(loop.axes))
        if not any(whole) or not _FEWEST_BYTES <= size <= max(room, reused * is_last) or getattr(write, "result", None):
            continue
        axes = sorted(loop.axes, key=lambda axis: axis in write.target.indices[-1].variables)
        dims = [extents[loop.axes.index(axis)] for axis in axes]
        place = Load(allocate(f"{write.target.buffer.name}_staged", dtype, dims, Space.SHARED, loop), tuple(axes))
        moved = visit.transform(loop.body, lambda x: replace(x, value=place) if x is write else x)  # type: ignore[call-arg]  # noqa: B023
        (send,) = visit.clone((Parallel(tuple(axes), tuple(map(build.const, dims)), moved, loc=loop.loc),))
        divergence.scope.bind(send)
        is_local = all(buffer.space not in (Space.FRAGMENT, Space.LOCAL) for buffer in visit.read((send,)))
        is_row = divergence.scope.linear(write.target.indices[-1]).terms.get(axes[-1]) == 1
        is_narrow = dtype.bits <= 16 and (isinstance(write, Store) or write.op == "add")
        bare = _unmasked(send, divergence.scope) if isinstance(write, Atomic) else None
        is_bulk = bare and find_box(bare[0], kernel, divergence.scope, context)
        if is_local and is_row and (is_narrow or is_bulk) and (not tests or all(x.buffer.on_chip for x in value.loads)):
            room -= size
            change[loop] = replace(loop, body=(Store(place, value, loc=write.loc),)), send
    return divergence.rewritten(change)


def use_tma(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    if plan.frugal or not context.facts.target.has_tma or not has_product(kernel.body):
        return kernel
    divergence = Divergence(kernel, context)
    regions, unordered = dict(divergence.regions(kernel.body)), set(_unordered_writes(kernel, context))
    written, inside = visit.written(kernel.body), {x for s in regions if isinstance(s, Copy) for x in s.body}

    def box_of(loop: Stmt, region: Region, scope: Scope) -> Box | None:
        team, is_plain = region.team, isinstance(loop, Parallel) and loop.axes[0] not in plan.owned
        if not (is_plain and region.is_converged and team == region.span and team.is_aligned(WARP)):
            return None
        return find_box(loop, kernel, scope, context)

    def record(loop: Stmt, box: Box, region: Region) -> None:
        assert isinstance(loop, Parallel)
        plan.boxes[loop.axes[0]] = box
        plan.layouts[loop.axes[0]] = Layout.by_any(extents_of(loop), region.active)
        context.note("access", box.map.tensor.name, "tensor descriptor (TMA)", "rectangular and aligned", loop.loc)

    def change(stmt: Stmt, scope: Scope) -> Stmt:
        if isinstance(stmt, Copy) and stmt.barrier and len(stmt.body) == 1 and stmt in regions:
            box = box_of(stmt.body[0], regions[stmt], scope)
            if (
                box
                and box.kind == "load"
                and not any(effects.may_alias(box.map.tensor, x, context.facts) for x in written)
            ):
                record(stmt.body[0], box, regions[stmt])
                return replace(stmt, unit="tma")
        if stmt not in regions or stmt in inside or not (found := _unmasked(stmt, scope)):
            return stmt
        written_as, (stmt, is_whole) = stmt, found
        if not (ends := ends_of(stmt)) or ends[2].buffer.root not in unordered:
            return written_as
        is_often_masked = is_whole is not build.TRUE and regions[written_as].loops
        if ends[0] == "store" and (
            is_often_masked or _is_soon_overwritten(written_as, ends[1].buffer, regions[written_as])
        ):
            return written_as
        if not (box := box_of(stmt, regions[written_as], scope)) or box.kind == "load" or box.nbytes < _FEWEST_BYTES:
            return written_as
        corners = [dict(zip(stmt.axes, map(build.const, corner), strict=True)) for corner in box.pieces]
        starts = (scope.simplify(visit.substitute(index, at)) for at in corners for index in ends[2].indices)
        tests = (build.binary("ge", start, build.const(0, start.dtype)) for start in dict.fromkeys(starts))
        unsure = [test for test in (is_whole, *tests) if not scope.proves(test)]
        record(stmt, box, regions[written_as])
        copy = Copy("tma", (stmt,), awaited=True, loc=stmt.loc)
        return If(build.all_of(unsure), (copy,), visit.clone((written_as,)), loc=stmt.loc) if unsure else copy

    return replace(kernel, body=_untracked(transform_scoped(kernel.body, context.scope(kernel), change)))


def _unmasked(loop: Stmt, scope: Scope) -> tuple[Parallel, Expr] | None:
    """A loop's one write without its masks, and a condition under which they mask nothing."""
    if not isinstance(loop, Parallel) or not (found := _only_write(loop)) or len(loop.body) > 1:
        return None
    if any(test.condition.loads for test in found[1]):
        return None
    is_whole = build.all_of(everywhere(inlined(test.condition, scope), loop, scope) for test in found[1])
    return None if is_whole is build.FALSE else (replace(loop, body=found[:1]), is_whole)


def _is_soon_overwritten(store: Stmt, buffer: Buffer, region: Region) -> bool:
    """Whether a loop would wait for the store to read its source, with no product to run meanwhile."""
    stmts = list(visit.walk(region.loops[-1].body)) if region.loops else [store]
    for stmt in stmts[stmts.index(store) :] + stmts[: stmts.index(store)]:
        if isinstance(stmt, Gemm) or is_event(stmt):
            return False
        if (target := visit.target_of(stmt)) and target.buffer is buffer:
            return True
    return False


def _untracked(body: Block) -> Block:
    """The barrier of a TMA load counts its bytes, and has no need to await the threads' own copies."""
    out = [visit.map_blocks(stmt, _untracked) for stmt in body]
    for n, (copy, stmt) in enumerate(itertools.pairwise(tuple(out)), 1):
        if isinstance(copy, Copy) and copy.unit == "tma" and copy.barrier and isinstance(stmt, Expect):
            out[n] = replace(stmt, bytes=build.const(0))
    return tuple(out)


def _unordered_writes(kernel: Kernel, context: Context) -> Iterator[Buffer]:
    """The tensors whose writes may land in any order, and at any time before the kernel ends."""
    stmts, scope = list(visit.walk(kernel.body)), whole_scope(kernel, context)
    signals = (x for x in stmts if isinstance(x, Atomic) and not x.target.buffer.on_chip)
    if any(x.result or x.order != "relaxed" or x.op != "add" for x in signals):
        return
    if any(isinstance(stmt, Sync) and stmt.scope == "grid" for stmt in stmts):
        return
    conflicts = effects.Conflicts(kernel.body, context.facts, Uniformity(kernel))
    paths: list[tuple[effects.Access, tuple[tuple[Stmt, int], ...]]] = []

    def collect(body: Block, path: tuple[tuple[Stmt, int], ...]) -> None:
        for stmt in body:
            paths.extend((access, path) for access in effects.accesses(stmt, scope, ()))
            for arm, block in enumerate(visit.blocks(stmt)):
                collect(block, (*path, (stmt, arm)))

    collect(kernel.body, ())
    for tensor in dict.fromkeys(x.load.buffer.root for x, _ in paths if x.effect != "read"):
        near = [pair for pair in paths if effects.may_alias(pair[0].load.buffer, tensor, context.facts)]
        if any(access.effect == "read" for access, _ in near):
            continue
        for (a, first), (b, second) in itertools.product(near, near):
            loops = [x for x, _ in set(first) & set(second) if isinstance(x, For | While)]
            is_apart = a is b or any((x, 1 - arm) in second for x, arm in first)
            if any(conflicts(replace(a, earlier_in=loop), b) for loop in [*loops, *[None] * (not is_apart)]):
                break
        else:
            yield tensor

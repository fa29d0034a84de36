"""Gives TMA the copies that the program's own threads would make: a role's loads, and a kernel's results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.boxes import Box, ends_of, find_box
from tl2triton.backends.gluon.divergence import Divergence, Region
from tl2triton.backends.gluon.masked import unmasked
from tl2triton.backends.gluon.prefetch import inside_copies, source_of
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.expr import Buffer, Load
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import Copy, Expect
from tl2triton.ir.stmt import Atomic, Block, For, Gemm, If, Parallel, Stmt, Store, Sync, While
from tl2triton.passes.analysis import effects
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

FEWEST_BYTES = 2048
"""Threads store a smaller tile as quickly."""


def use_tma(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    if plan.frugal or not context.facts.target.has_tma or not has_product(kernel.body):
        return kernel
    body = transform_scoped(kernel.body, context.scope(kernel), _Chooser(kernel, context, plan).change)
    return replace(kernel, body=_untracked(body))


class _Chooser:
    def __init__(self, kernel: Kernel, context: Context, plan: Plan) -> None:
        self.kernel, self.context, self.plan = kernel, context, plan
        self.regions = dict(Divergence(kernel, context).regions(kernel.body))
        self.written, self.unordered = visit.written(kernel.body), set(_unordered_writes(kernel, context))
        self.in_copies = inside_copies(kernel)

    def change(self, stmt: Stmt, scope: Scope) -> Stmt:
        region = self.regions.get(stmt)
        if not (region and region.is_converged and region.team == region.span and region.team.is_aligned()):
            return stmt
        if isinstance(stmt, Copy):
            return self._load(stmt, region, scope) or stmt
        return stmt if stmt in self.in_copies else self._store(stmt, region, scope) or stmt

    def _load(self, copy: Copy, region: Region, scope: Scope) -> Stmt | None:
        box = self._box(copy.body[0], scope) if copy.barrier and len(copy.body) == 1 else None
        if not box or box.kind != "load":
            return None
        if any(effects.may_alias(box.map.tensor, other, self.context.facts) for other in self.written):
            return None
        self._record(copy.body[0], box, region)
        return replace(copy, unit="tma")

    def _store(self, stmt: Stmt, region: Region, scope: Scope) -> Stmt | None:
        """Threads keep the store for where it is masked, or starts before its tensor."""
        if not (found := unmasked(stmt, scope)) or not (ends := ends_of(found[0])):
            return None
        (loop, is_whole), (kind, near, far) = found, ends
        if kind == "load" or far.buffer.root not in self.unordered:
            return None
        if (
            kind == "store"
            and region.loops
            and (is_whole is not build.TRUE or _is_soon_overwritten(stmt, near, region))
        ):
            return None
        if not (box := self._box(loop, scope)) or box.nbytes < FEWEST_BYTES:
            return None
        corners = [dict(zip(loop.axes, map(build.const, corner), strict=True)) for corner in box.pieces]
        starts = (scope.simplify(visit.substitute(index, at)) for at in corners for index in far.indices)
        tests = (build.binary("ge", start, build.const(0, start.dtype)) for start in dict.fromkeys(starts))
        unsure = [test for test in (is_whole, *tests) if not scope.proves(test)]
        self._record(loop, box, region)
        copy = Copy("tma", (loop,), awaited=True, loc=stmt.loc)
        return If(build.all_of(unsure), (copy,), visit.clone((stmt,)), loc=stmt.loc) if unsure else copy

    def _box(self, loop: Stmt, scope: Scope) -> Box | None:
        is_plain = isinstance(loop, Parallel) and loop.axes[0] not in self.plan.owned
        return find_box(loop, self.kernel, scope, self.context) if is_plain else None

    def _record(self, loop: Stmt, box: Box, region: Region) -> None:
        assert isinstance(loop, Parallel)
        self.plan.add_box(loop, box, region.active)
        self.context.note("access", box.map.tensor.name, "tensor descriptor (TMA)", "rectangular and aligned", loop.loc)


def _is_soon_overwritten(store: Stmt, source: Load, region: Region) -> bool:
    """Whether a loop would wait for the store to read its source, with no product to run meanwhile."""
    stmts = list(visit.walk(region.loops[-1].body))
    for stmt in stmts[stmts.index(store) :] + stmts[: stmts.index(store)]:
        if isinstance(stmt, Gemm) or is_event(stmt):
            return False
        if (target := visit.target_of(stmt)) and target.buffer is source.buffer:
            return not (isinstance(stmt, Store) and source_of(stmt.value))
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
    if any(x.is_ordered or x.op != "add" for x in signals):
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

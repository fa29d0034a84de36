"""Computes the transpose of a product where wgmma can take only that: its rows must be 64, and its columns need not."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tl2triton.backends.gluon.divergence import Divergence, Team
from tl2triton.backends.gluon.irregular import is_block
from tl2triton.backends.gluon.liveness import fragment_words
from tl2triton.backends.gluon.products import by_groups
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Gemm, Parallel, Stmt, Tile
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

_FEWEST_COLUMNS = 32
"""A narrower wgmma spends its time reading its left operand."""
_MOST_WORDS = 256
"""Of a thread's fragments. Beyond that they spill, which mma.sync bears better."""


def transpose_products(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """All the results of one shape are transposed or none, since they may meet in a loop."""
    stmts = list(visit.walk(kernel.body))
    is_free = context.options.schedule == "auto" and not (kernel.owners or plan.owned or any(map(is_event, stmts)))
    if not is_free or plan.frugal or not context.facts.target.has_wgmma:
        return kernel
    if not has_product(kernel.body) or fragment_words(kernel.body) > _MOST_WORDS * kernel.threads:
        return kernel
    divergence, alike = Divergence(kernel, context), defaultdict[tuple[int, ...], list[tuple[Gemm, Team]]](list)
    for stmt, region in divergence.regions(kernel.body):
        if isinstance(stmt, Gemm):
            alike[stmt.c.extents].append((stmt, region.team))
    held = {stmt.a.extents for stmt in stmts if isinstance(stmt, Gemm) and not _is_shared(stmt.a)}
    held |= {extents_of(x) for x in stmts if isinstance(x, Parallel) and _scatters_sums(x, divergence.scope)}
    change: dict[Stmt, Block] = {}
    for shape, products in alike.items():
        if shape not in held and all(_gains(stmt, team, divergence.scope) for stmt, team in products):
            for stmt, _ in products:
                change[stmt] = (_transposed(stmt),)
                context.note("loop", stmt.c.target.buffer.name, "its product is transposed", "for wgmma", stmt.loc)
    return divergence.rewritten(change)


def _scatters_sums(loop: Parallel, scope: Scope) -> bool:
    """Such a loop adds a pair of columns at once, which a thread would no longer hold."""
    updates = (stmt.target for stmt in visit.walk(loop.body) if isinstance(stmt, Atomic))
    is_held = any(buffer.space is Space.FRAGMENT for buffer in visit.read(loop.body))
    return is_held and any(not target.buffer.on_chip and not is_block(target, loop, scope) for target in updates)


def _is_shared(tile: Tile) -> bool:
    return isinstance(tile.element, Load) and tile.element.buffer.space is Space.SHARED and len(tile.element.loads) == 1


def _gains(stmt: Gemm, team: Team, scope: Scope) -> bool:
    if not (_is_shared(stmt.a) and _is_shared(stmt.b)) or by_groups(stmt, team, scope, 0):
        return False
    product = by_groups(_transposed(stmt), team, scope, 0)
    return product is not None and stmt.c.extents[0] >= _FEWEST_COLUMNS * product.columns


def _transposed(stmt: Gemm) -> Gemm:
    a, b, c = (Tile(tile.axes[::-1], tile.extents[::-1], tile.element) for tile in (stmt.b, stmt.a, stmt.c))
    return replace(stmt, a=a, b=b, c=c)

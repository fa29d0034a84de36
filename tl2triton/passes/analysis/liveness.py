"""Which locals carry a value into or out of a statement."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.stmt import Block, For, If, Parallel, Stmt, Store
from tl2triton.passes.analysis.trips import constant_trips

Locals = frozenset[Buffer]


def locals_in(buffers: Iterable[Buffer]) -> Locals:
    return frozenset(buffer for buffer in buffers if buffer.space is Space.LOCAL)


def _overwritten(stmt: Stmt, covering: dict[Var, int]) -> Locals:
    """The locals whose every element the statement writes. `covering` has the indices of loops known to run."""
    if isinstance(stmt, Store):
        sizes = [covering.get(index, 1) if isinstance(index, Var) else 1 for index in stmt.target.indices]
        whole = stmt.target.buffer.space is Space.LOCAL and tuple(sizes) == stmt.target.buffer.dims
        distinct = len(stmt.target.variables) == sum(size > 1 for size in sizes)
        return frozenset((stmt.target.buffer,)) if whole and distinct else frozenset()
    if isinstance(stmt, For) and constant_trips(stmt):
        plain = build.as_int(stmt.start) == 0 and build.as_int(stmt.step) == 1
        covering = {**covering, stmt.var: constant_trips(stmt) or 1} if plain else covering
    elif isinstance(stmt, Parallel) and stmt.per_thread:
        covering = {**covering, **{a: build.as_int(n) or 1 for a, n in zip(stmt.axes, stmt.extents, strict=True)}}
    elif not isinstance(stmt, If):
        return frozenset()
    arms = [frozenset().union(*(_overwritten(inner, covering) for inner in block)) for block in visit.blocks(stmt)]
    return frozenset.intersection(*arms)


def _live_before(stmt: Stmt, after: Locals) -> Locals:
    own = locals_in(load.buffer for load in visit.loads_of(stmt))
    return own.union(after - _overwritten(stmt, {}), *map(exposed, visit.blocks(stmt)))


def exposed(body: Block) -> Locals:
    """The locals that a block may read before it has written them."""
    live: Locals = frozenset()
    for stmt in reversed(body):
        live = _live_before(stmt, live)
    return live


def transform_live(body: Block, after: Locals, change: Callable[[Stmt, Locals], Stmt]) -> Block:
    """Replaces each statement, children first, giving `change` the locals that may be read after it."""
    out: list[Stmt] = []
    for stmt in reversed(body):
        before = _live_before(stmt, after)
        inside = after if isinstance(stmt, If) else after | before
        out.append(change(visit.map_blocks(stmt, lambda block: transform_live(block, inside, change)), after))  # noqa: B023
        after = before
    return tuple(reversed(out))


def renamed(body: Block, buffers: Iterable[Buffer]) -> Block:
    """The block with buffers of its own in place of `buffers`."""
    fresh = {buffer: replace(buffer) for buffer in buffers}

    def change(node: Expr) -> Expr:
        return Load(fresh[node.buffer], node.indices) if isinstance(node, Load) and node.buffer in fresh else node

    return visit.rewrite_block(body, change) if fresh else body

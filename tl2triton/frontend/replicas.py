"""A fragment that threads write outside `T.Parallel`, at indices that they share, is one array for each thread."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, For, Intrinsic, Parallel, Stmt, Store


class _Survey:
    def __init__(self, kernel: Kernel) -> None:
        self.differing: set[Var | Buffer] = {kernel.thread}
        self.clashes: dict[Buffer, list[tuple[Store, bool]]] = {}
        """The stores with which threads may write one element differently, and whether all threads reach each."""
        self.spread: set[Buffer] = set()
        count = 0
        while count != (count := len(self.differing)):
            self.block(kernel.body, False)

    def differs(self, *nodes: Expr) -> bool:
        return any(not self.differing.isdisjoint((*x.variables, *(y.buffer for y in x.loads))) for x in nodes)

    def block(self, body: Block, diverged: bool) -> None:
        for stmt in (stmt for stmt in body if not visit.is_tile_operation(stmt)):
            differs = isinstance(stmt, Atomic | Collective | Intrinsic) or self.differs(*visit.expressions(stmt))
            self.differing.update(visit.bound_by(stmt) if differs else ())
            if isinstance(stmt, Store) and (differs or diverged):
                self.store(stmt, not diverged)
            for inner in visit.blocks(stmt):
                self.block(inner, diverged or differs)

    def store(self, stmt: Store, by_all: bool) -> None:
        buffer = stmt.target.buffer
        if buffer.space is Space.LOCAL:
            self.differing.add(buffer)
        elif buffer.space is Space.FRAGMENT and self.differs(*stmt.target.indices):
            self.spread.add(buffer)
        elif buffer.space is Space.FRAGMENT:
            self.differing.add(buffer)
            self.clashes.setdefault(buffer, []).append((stmt, by_all))


def in_order(loop: Parallel, kind: Literal["serial", "vectorized"]) -> Stmt:
    """A parallel loop as a nest that one thread runs."""
    body = loop.body
    for axis, extent in zip(reversed(loop.axes), reversed(loop.extents), strict=True):
        body = (For(axis, build.const(0), extent, build.const(1), body, kind, loc=loop.loc),)
    return body[0]


def replicate_fragments(kernel: Kernel) -> Kernel:
    """Makes locals of such fragments; a fill or a copy into one is then made by each thread."""
    survey = _Survey(kernel) if kernel.threads > 1 else None
    if not survey or not survey.clashes:
        return kernel
    own = {buffer for buffer in survey.clashes if buffer not in survey.spread and not buffer.base}
    own -= {buffer.base for buffer in visit.buffers(kernel.body) if buffer.base}
    for stmt in filter(visit.is_tile_operation, visit.walk(kernel.body)):
        written, read = visit.written((stmt,)), visit.read((stmt,))
        plain = (
            isinstance(stmt, Parallel) and len(written) == 1 and not any(x.space is Space.FRAGMENT for x in read - own)
        )
        own -= set() if plain else written
        own -= {x for x in read & own if not any(survey.differs(store.value) for store, _ in survey.clashes[x])}
    for buffer in survey.clashes.keys() - own:
        for store, by_all in survey.clashes[buffer]:
            if by_all and kernel.thread in store.value.variables:
                message = f"each thread writes its own value to this element of {buffer.name}, which is also a tile"
                raise UnsupportedError(message, store.loc, "keep per-thread values in T.alloc_local")
    locals_ = {buffer: replace(buffer, space=Space.LOCAL) for buffer in own}

    def by_each_thread(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Parallel) or own.isdisjoint(visit.written(stmt.body)):
            return stmt
        return in_order(stmt, "serial")

    def as_local(node: Expr) -> Expr:
        return Load(locals_[node.buffer], node.indices) if isinstance(node, Load) and node.buffer in own else node

    return replace(kernel, body=visit.rewrite_block(visit.transform(kernel.body, by_each_thread), as_local))

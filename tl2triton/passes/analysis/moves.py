"""What a pass must know to move a read, or to drop a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Block, For, If, Let, Parallel, Stmt, Store, Sync
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.context import Facts


@dataclass(frozen=True)
class Content:
    """A buffer holds `value` at `indices`, for every value of those indices that are `axes`."""

    indices: tuple[Expr, ...]
    value: Expr
    axes: frozenset[Var] = frozenset()

    def at(self, indices: Sequence[Expr]) -> Expr | None:
        values: dict[Var, Expr] = {}
        for own, index in zip(self.indices, indices, strict=True):
            if isinstance(own, Var) and own in self.axes:
                values[own] = build.cast(index, own.dtype)
            elif own is not index:
                return None
        return visit.substitute(self.value, values)


class Staleness:
    """Which reads may give another value once a statement has run."""

    def __init__(self, kernel: Kernel, facts: Facts) -> None:
        written = [buffer for buffer in visit.written(kernel.body) if not buffer.on_chip]
        self._changing = {x.root for x in visit.buffers(kernel.body) if any(may_alias(x, y, facts) for y in written)}

    def after(self, stmt: Stmt) -> set[Buffer]:
        """Any write to global memory may tell another block that it can now overwrite what this one has read."""
        written = visit.written((stmt,))
        signals = any(not buffer.on_chip for buffer in written) or any(
            isinstance(inner, Sync) and inner.scope == "grid" for inner in visit.walk((stmt,))
        )
        return written | self._changing if signals else written


def reads_any(node: Expr, roots: set[Buffer]) -> bool:
    return any(load.buffer.root in roots for load in node.loads)


def only_stores(stmt: Stmt, allowed: Callable[[Buffer], bool]) -> bool:
    """Whether a store, or a loop, does nothing but store to buffers that are `allowed`."""
    return isinstance(stmt, Store | Parallel | For) and all(
        allowed(inner.target.buffer)
        if isinstance(inner, Store)
        else isinstance(inner, Parallel | For | Let | If | Assume)
        for inner in visit.walk((stmt,))
    )


def without_unread(body: Block, candidates: set[Buffer]) -> tuple[Block, set[Buffer]]:
    """The block without the stores to candidates that nothing else needs, and those buffers."""
    sources: dict[Buffer | None, set[Buffer]] = defaultdict(set)

    def survey(block: Block) -> None:
        for stmt in block:
            if only_stores(stmt, candidates.__contains__):
                read = visit.read((stmt,))
                for buffer in visit.written((stmt,)):
                    sources[buffer] |= read
            else:
                sources[None].update(load.buffer for load in own_loads(stmt))
                for inner in visit.blocks(stmt):
                    survey(inner)

    survey(body)
    unread, pending = set(candidates), list(sources.pop(None, ()))
    while pending:
        unread.discard(buffer := pending.pop())
        pending += sources.pop(buffer, ())
    return visit.transform(body, lambda stmt: () if only_stores(stmt, unread.__contains__) else stmt), unread

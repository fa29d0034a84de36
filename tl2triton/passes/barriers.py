"""Places barriers between accesses to memory that must stay in order.

Triton spreads a tile over its threads as it likes and orders nothing between them, so even a TileLang thread that
reads back its own write needs a barrier, but for the cases of `analysis.lanes`. A loop with a barrier in it is never
pipelined.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tl2triton.ir import visit
from tl2triton.ir.algebra import Scope, inner_scopes, scoped
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Fence, For, If, Let, Stmt, Store, Sync, While
from tl2triton.passes.analysis.effects import Access, Conflicts, accesses, may_alias
from tl2triton.passes.analysis.lanes import SameLane
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context

_MAX_PENDING = 256
"""With more unordered accesses than this, a barrier costs less than comparing them."""


def insert_barriers(kernel: Kernel, context: Context, scratch: Collection[Buffer]) -> tuple[Kernel, set[Buffer]]:
    """The kernel with its barriers, and the buffers whose accesses they order."""
    body, _ = _Placer(kernel, context, scratch).block(kernel.body, context.scope(kernel), [])
    ordered: set[Buffer] = set()
    # One barrier may stand between many pairs of accesses, so any buffer that changes may rely on it.
    if any(isinstance(stmt, Fence | Sync) for stmt in visit.walk(body)):
        written = visit.written(body)
        ordered = {x.root for x in visit.buffers(body) if any(may_alias(x, other, context.facts) for other in written)}
    return replace(kernel, body=body), ordered


class _Placer:
    def __init__(self, kernel: Kernel, context: Context, scratch: Collection[Buffer]) -> None:
        self.scratch = scratch
        self.varies = Uniformity(kernel)
        self.conflicts = Conflicts(kernel.body, context.facts, self.varies)
        self.same_lane = SameLane(kernel, context, scratch)
        self.settled: dict[Stmt, list[Access]] = {}
        """For each loop that has its barriers, the accesses that it leaves unordered."""

    def clash(self, pending: list[Access], new: list[Access]) -> bool:
        changes = [access for access in pending if access.effect != "read"] if new else []
        pairs = ((a, b) for b in new for a in (changes if b.effect == "read" else pending))
        return any(not self.same_lane(a, b) and self.conflicts(a, b) for a, b in pairs)

    def block(self, body: Block, scope: Scope, pending: list[Access]) -> tuple[Block, list[Access]]:
        """The block with its barriers, and the accesses that none of them follows."""
        out: list[Stmt] = []
        todo = list(reversed(body))
        while todo:
            stmt = todo.pop()
            scope.bind(stmt)
            if isinstance(stmt, Sync) and stmt.scope != "grid":
                continue
            own = accesses(stmt, scope, self.scratch)
            if isinstance(stmt, Store) and self.overwrites_its_source(stmt, own):
                value = Var(f"new_{stmt.target.buffer.name}", stmt.value.dtype)
                todo += [replace(stmt, value=value), Let(value, stmt.value, loc=stmt.loc)]
                continue
            entering = own
            if isinstance(stmt, For | While) and pending:
                entering = [
                    x for inner, within in scoped((stmt,), scope) for x in accesses(inner, within, self.scratch)
                ]
            crowded = own and sum(access.effect != "read" for access in pending) > _MAX_PENDING
            if crowded or self.clash(pending, entering):
                out.append(Fence(loc=stmt.loc))
                pending = []
            stmt, pending = self.inside(stmt, scope, [*pending, *own])
            out.append(stmt)
        return tuple(out), pending

    def overwrites_its_source(self, stmt: Store, own: list[Access]) -> bool:
        if not own or own[-1].effect != "write":
            return False
        return self.clash(
            [read for read in own[:-1] if read.load is not stmt.target and read.load in stmt.value.loads], own[-1:]
        )

    def inside(self, stmt: Stmt, scope: Scope, pending: list[Access]) -> tuple[Stmt, list[Access]]:
        if isinstance(stmt, Fence | Sync):
            return stmt, []
        if isinstance(stmt, If):
            then_scope, else_scope = inner_scopes(stmt, scope)
            then, after_then = self.block(stmt.body, then_scope, pending)
            # Both arms of a branch that varies are run, one after the other.
            before_else = [*pending, *after_then] if self.varies(stmt.condition) else pending
            orelse, after_else = self.block(stmt.orelse, else_scope, before_else)
            return replace(stmt, body=then, orelse=orelse), list(dict.fromkeys((*after_then, *after_else)))
        if isinstance(stmt, For | While):
            return self.loop(stmt, scope, pending)
        if not visit.blocks(stmt):
            return stmt, pending
        body, after = self.block(visit.blocks(stmt)[0], scope, pending)
        # Under a guard, the whole loop may be skipped with the barriers in it.
        return visit.map_blocks(stmt, lambda _: body), list(dict.fromkeys((*pending, *after)))

    def loop(self, loop: For | While, scope: Scope, pending: list[Access]) -> tuple[Stmt, list[Access]]:
        if loop in self.settled:
            return loop, [*pending, *self.settled[loop]]
        test = accesses(loop, scope, self.scratch) if isinstance(loop, While) else []
        body, left = self.block(
            loop.body, scope, test if isinstance(loop, While) else accesses(loop, scope, self.scratch)
        )
        carried = [replace(access, earlier_in=loop) for access in (*left, *test)]
        if any(access.effect != "read" for access in carried) or visit.written(body):
            body, _ = self.block(body, scope, carried)
        if self.clash(carried, test):
            body, left = (*body, Fence(loc=loop.loc)), []
        loop = replace(loop, body=body)
        self.settled[loop] = [*left, *test]
        return loop, [*pending, *left, *test]

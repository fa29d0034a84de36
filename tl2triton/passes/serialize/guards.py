"""Takes tile operations out from under branches on the thread index.

A tile operation runs once if any thread reaches it, so a guard that some thread is known to pass means nothing to it.
The same holds for the loops around it, and for counters that only the guarded threads see.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Expr, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, For, If, Let, Stmt, Store, Sync, While
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.privacy import Privacy

_Guarded = tuple[Expr, Stmt]


def lift_guards(kernel: Kernel, context: Context) -> Kernel:
    """Expects no jumps, and parallel loops whose locals are their own."""
    branches = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, If)]
    if not any(kernel.thread in stmt.condition.variables and _has_tiles(stmt) for stmt in branches):
        return kernel
    lifter = _Lifter(Threads(kernel, whole_scope(kernel, context)))
    body = lifter.block(kernel.body, build.TRUE)
    for branch in lifter.lifted:
        reason = "its tile operations run once, whichever threads reach them"
        context.note("annotation", "thread guard", "kept for per-thread code only", reason, branch.loc)
    return replace(kernel, body=body)


def _has_tiles(stmt: Stmt) -> bool:
    return any(map(visit.is_tile_operation, visit.walk((stmt,))))


class _Lifter(Privacy):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.lifted: list[Stmt] = []

    def keeps_guard(self, stmt: Stmt) -> bool:
        """A private binding keeps the rest of its block under the guard, where it can be seen."""
        return isinstance(stmt, Let | Atomic | Collective) and not self.private.isdisjoint(visit.bound_by(stmt))

    def block(self, body: Block, guard: Expr) -> Block:
        out: list[Stmt] = []
        for test, run in itertools.groupby(self._guarded(body, guard), lambda pair: pair[0]):
            stmts = tuple(stmt for _, stmt in run)
            out += stmts if test is build.TRUE else (If(test, stmts, loc=stmts[0].loc),)
        return tuple(out)

    def _guarded(self, body: Block, guard: Expr) -> Iterator[_Guarded]:
        """Each statement, with the guard that it still needs."""
        if not self.threads.possible(guard).any():
            return
        for position, stmt in enumerate(body):
            if isinstance(stmt, If):
                yield from self._branch(stmt, guard)
            elif isinstance(stmt, For | While) and not any(map(self.differs, visit.expressions(stmt))):
                yield build.TRUE, replace(stmt, body=self.block(stmt.body, guard))
            elif self.keeps_guard(stmt) and not self.threads.possible(guard).all():
                yield from ((guard, later) for later in body[position:])
                return
            else:
                yield build.TRUE if self._is_common(stmt) or self.threads.possible(guard).all() else guard, stmt

    def _branch(self, stmt: If, guard: Expr) -> Iterator[_Guarded]:
        static, rest = self.parts(stmt)
        then = build.all_of((guard, static))
        if static is not build.TRUE and _has_tiles(stmt):
            self.lifted.append(stmt)
        if rest is build.TRUE:
            yield from self._guarded(stmt.body, then)
            yield from self._guarded(stmt.orelse, build.all_of((guard, build.unary("not", static))))
        elif self.differs(rest):
            yield guard, stmt
        elif self.threads.possible(then).any():
            yield build.TRUE, If(rest, self.block(stmt.body, then), self.block(stmt.orelse, guard), loc=stmt.loc)

    def _is_common(self, stmt: Stmt) -> bool:
        """Whether a statement does the same when all threads run it as when some do."""
        if any(self.differs(node) for inner in visit.walk((stmt,)) for node in visit.expressions(inner)):
            return False
        counter = isinstance(stmt, Store) and stmt.target.buffer.space is Space.LOCAL
        return counter or isinstance(stmt, Let | Sync) or visit.is_tile_operation(stmt)

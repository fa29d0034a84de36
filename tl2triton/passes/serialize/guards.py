"""Takes tile operations out from under branches on the thread index.

A tile operation runs once if any thread reaches it, so a guard that some thread is known to pass means nothing to it.
The same holds for the loops around it, and for counters that only the guarded threads see.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import conjuncts
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, For, If, Let, Stmt, Store, Sync, While
from tl2triton.passes.analysis.rewriting import inlined, own_loads, whole_scope
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.threads import Threads

_Guarded = tuple[Expr, Stmt]


def lift_guards(kernel: Kernel, context: Context) -> Kernel:
    """Expects no jumps, and parallel loops whose locals are their own."""
    branches = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, If)]
    if not any(kernel.thread in stmt.condition.variables and _has_tiles(stmt) for stmt in branches):
        return kernel
    lifter = _Lifter(kernel, Threads(kernel, whole_scope(kernel, context)))
    known = -1
    while known != len(lifter.private):
        known = len(lifter.private)
        lifter.find_private(kernel.body, lifter.threads.all, False)
    body = lifter.block(kernel.body, build.TRUE)
    for branch in lifter.lifted:
        reason = "its tile operations run once, whichever threads reach them"
        context.note("annotation", "thread guard", "kept for per-thread code only", reason, branch.loc)
    return replace(kernel, body=body)


def _has_tiles(stmt: Stmt) -> bool:
    return any(map(visit.is_tile_operation, visit.walk((stmt,))))


class _Lifter:
    def __init__(self, kernel: Kernel, threads: Threads) -> None:
        self.threads = threads
        self.private: set[Var | Buffer] = {kernel.thread}
        """The variables and locals that may differ between the threads that use them."""
        self.writers: dict[Buffer, np.ndarray] = {}
        self.readers: dict[Buffer, np.ndarray] = {}
        self.lifted: list[Stmt] = []

    def _differs(self, node: Expr) -> bool:
        return not self.private.isdisjoint((*node.variables, *(load.buffer for load in node.loads)))

    def _parts(self, branch: If) -> tuple[Expr, Expr]:
        """The part of a condition that the thread index alone decides, and the rest."""
        if self.threads.passing(branch.condition) is not None:
            return inlined(branch.condition, self.threads.scope), build.TRUE
        parts = conjuncts(branch.condition)
        static = [] if branch.orelse else [part for part in parts if self.threads.passing(part) is not None]
        rest = build.all_of(part for part in parts if part not in static)
        return inlined(build.all_of(static), self.threads.scope), rest

    def find_private(self, body: Block, mask: np.ndarray, diverged: bool) -> None:
        for stmt in body:
            if isinstance(stmt, If):
                static, rest = self._parts(stmt)
                passing, differs = self.threads.possible(static), self._differs(rest)
                masks = [mask & passing, mask & ~passing if rest is build.TRUE else mask]
            else:
                differs = isinstance(stmt, Atomic | Collective) or any(map(self._differs, visit.expressions(stmt)))
                masks = [mask]
            if differs and not visit.is_tile_operation(stmt):
                self.private.update(visit.bound_by(stmt))
            self._note_locals(stmt, mask, differs or diverged)
            for block, inside in zip(visit.blocks(stmt), masks, strict=False):
                self.find_private(block, inside, diverged or differs)
            diverged = diverged or (self._binds_private(stmt) and not mask.all())

    def _binds_private(self, stmt: Stmt) -> bool:
        """Such a binding keeps the rest of its block under the guard, where it can be seen."""
        return isinstance(stmt, Let | Atomic | Collective) and not self.private.isdisjoint(visit.bound_by(stmt))

    def _note_locals(self, stmt: Stmt, mask: np.ndarray, differs: bool) -> None:
        target = visit.target_of(stmt)
        for load in own_loads(stmt):
            if (buffer := load.buffer).space is Space.LOCAL:
                self.readers[buffer] = self.readers.get(buffer, mask) | mask
                if load is target:
                    self.writers[buffer] = self.writers.get(buffer, mask) & mask
                missed = self.readers[buffer] & ~self.writers.get(buffer, self.threads.all)
                if missed.any() or (load is target and differs):
                    self.private.add(buffer)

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
            elif isinstance(stmt, For | While) and not any(map(self._differs, visit.expressions(stmt))):
                yield build.TRUE, replace(stmt, body=self.block(stmt.body, guard))
            elif self._binds_private(stmt) and not self.threads.possible(guard).all():
                yield from ((guard, later) for later in body[position:])
                return
            else:
                yield build.TRUE if self._is_common(stmt) or self.threads.possible(guard).all() else guard, stmt

    def _branch(self, stmt: If, guard: Expr) -> Iterator[_Guarded]:
        static, rest = self._parts(stmt)
        then = build.all_of((guard, static))
        if static is not build.TRUE and _has_tiles(stmt):
            self.lifted.append(stmt)
        if rest is build.TRUE:
            yield from self._guarded(stmt.body, then)
            yield from self._guarded(stmt.orelse, build.all_of((guard, build.unary("not", static))))
        elif self._differs(rest):
            yield guard, stmt
        elif self.threads.possible(then).any():
            yield build.TRUE, If(rest, self.block(stmt.body, then), self.block(stmt.orelse, guard), loc=stmt.loc)

    def _is_common(self, stmt: Stmt) -> bool:
        """Whether a statement does the same when all threads run it as when some do."""
        if any(self._differs(node) for inner in visit.walk((stmt,)) for node in visit.expressions(inner)):
            return False
        counter = isinstance(stmt, Store) and stmt.target.buffer.space is Space.LOCAL
        return counter or isinstance(stmt, Let | Sync) or visit.is_tile_operation(stmt)

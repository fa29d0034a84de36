"""Which values may differ between the threads that use them. A role's own counter does not."""

from __future__ import annotations

import numpy as np

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import conjuncts
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.stmt import Atomic, Block, Collective, If, Stmt
from tl2triton.passes.analysis.rewriting import inlined, own_loads
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.analysis.uniformity import spans_block


class Privacy:
    """Expects no jumps."""

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self.private: set[Var | Buffer] = {threads.kernel.thread}
        """The variables and locals that may differ between the threads that use them."""
        self.writers: dict[Buffer, np.ndarray] = {}
        self.readers: dict[Buffer, np.ndarray] = {}
        known = -1
        while known != len(self.private):
            known = len(self.private)
            self._find(threads.kernel.body, threads.all, False)

    def differs(self, node: Expr) -> bool:
        return not self.private.isdisjoint((*node.variables, *(load.buffer for load in node.loads)))

    def parts(self, branch: If) -> tuple[Expr, Expr]:
        """The part of a condition that the thread index alone decides, and the rest."""
        if self.threads.passing(branch.condition) is not None:
            return inlined(branch.condition, self.threads.scope), build.TRUE
        parts = conjuncts(branch.condition)
        static = [] if branch.orelse else [part for part in parts if self.threads.passing(part) is not None]
        rest = build.all_of(part for part in parts if part not in static)
        return inlined(build.all_of(static), self.threads.scope), rest

    def _find(self, body: Block, mask: np.ndarray, diverged: bool) -> None:
        for stmt in body:
            if isinstance(stmt, If):
                static, rest = self.parts(stmt)
                passing, differs = self.threads.possible(static), self.differs(rest)
                masks = [mask & passing, mask & ~passing if rest is build.TRUE else mask]
            elif isinstance(stmt, Collective):
                differs, masks = diverged or not mask.all() or not spans_block(stmt, self.threads.kernel), []
            else:
                differs = isinstance(stmt, Atomic) or any(map(self.differs, visit.expressions(stmt)))
                masks = [mask]
            if differs and not visit.is_tile_operation(stmt):
                self.private.update(visit.bound_by(stmt))
            self._note_locals(stmt, mask, differs or diverged)
            for block, inside in zip(visit.blocks(stmt), masks, strict=False):
                self._find(block, inside, diverged or differs)
            diverged = diverged or (self.keeps_guard(stmt) and not mask.all())

    def keeps_guard(self, stmt: Stmt) -> bool:
        """Whether what follows a statement in its block is to count as run by each thread for itself."""
        return False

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

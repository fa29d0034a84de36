"""Barriers as counters of arrivals, for roles that switch at run time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Buffer, Expr, Load, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Arrive, Block, Collective, If, Stmt, Store, Sync, Wait
from tl2triton.passes.canonicalize.jumps import variable
from tl2triton.passes.serialize.skeleton import NAMED_BARRIERS, is_event


def over_block(op: str, result: Var, value: Expr, kernel: Kernel) -> Collective:
    return Collective(op, result, value, kernel.threads)


@dataclass(frozen=True)
class _Counter:
    count: int
    total: Load
    """All arrivals so far; the same in every thread."""
    fresh: Load
    """The thread's own arrivals that `total` does not have yet."""
    goal: Load | None
    """For a named barrier, the total at which the thread's last arrival is complete."""


class Counters:
    def __init__(self, kernel: Kernel, scope: Scope) -> None:
        self.kernel, self.scope = kernel, scope
        self._counters: dict[tuple[Buffer | int, int], _Counter] = {}

    def owns(self, buffer: Buffer) -> bool:
        return any(buffer is counter.fresh.buffer for counter in self._counters.values())

    def _reached(self, stmt: Stmt) -> Iterator[tuple[Expr, _Counter]]:
        """Each counter that a statement may mean, with the condition under which it does."""
        if isinstance(stmt, Arrive | Wait):
            row, name, index, counts = stmt.barrier, stmt.barrier.name, stmt.index, stmt.barrier.arrive_counts
        else:
            assert isinstance(stmt, Sync) and stmt.name is not None
            row = stmt.count or self.kernel.threads  # type: ignore[assignment]
            name, index, counts = "barrier", stmt.name, (stmt.count or self.kernel.threads,) * NAMED_BARRIERS
        low, high = self.scope.bounds(index)
        for slot in range(max(low, 0), min(high + 1, len(counts))):
            if (row, slot) not in self._counters:
                total, fresh = variable(f"{name}_{slot}", INT64), variable(f"{name}_{slot}_own", INT32)
                goal = variable(f"{name}_{slot}_goal", INT64) if isinstance(stmt, Sync) else None
                self._counters[row, slot] = _Counter(counts[slot], total, fresh, goal)
            yield build.binary("eq", index, slot), self._counters[row, slot]

    def arrival(self, stmt: Stmt) -> Block:
        """What an event adds to the arrivals of the threads that run it."""
        if isinstance(stmt, Wait):
            return ()
        steps: Block = tuple(
            Store(counter.fresh, build.add(counter.fresh, build.cast(meant, INT32)), loc=stmt.loc)
            for meant, counter in self._reached(stmt)
        )
        if not (isinstance(stmt, Arrive) and stmt.elected):
            return steps
        first, thread = Var("elected"), self.kernel.thread
        return over_block("min", first, thread, self.kernel), If(build.binary("eq", thread, first), steps)

    def lowered(self, stmt: Stmt) -> Stmt | Block:
        return self.arrival(stmt) if is_event(stmt) else stmt

    def totalled(self, body: Block) -> Iterator[Stmt]:
        """For all threads to run after `body`: adds the arrivals that it made to the totals."""
        written = visit.written(body)
        for counter in (x for x in self._counters.values() if x.fresh.buffer in written):
            made, count = Var("arrivals"), build.const(counter.count, INT64)
            yield over_block("add", made, counter.fresh, self.kernel)
            yield Store(counter.total, build.add(counter.total, build.cast(made, INT64)))
            if counter.goal:
                goal = build.mul(build.binary("truncdiv", build.add(counter.total, counter.count - 1), count), count)
                yield Store(counter.goal, build.select(build.binary("gt", counter.fresh, 0), goal, counter.goal))
            yield Store(counter.fresh, build.const(0))

    def passes(self, wait: Stmt) -> Expr:
        """Whether a thread at that wait may go on."""
        result: Expr = build.FALSE
        for meant, counter in self._reached(wait):
            if isinstance(wait, Wait):
                phases = build.cast(build.binary("truncdiv", counter.total, counter.count), INT32)
                over = build.binary("ne", build.binary("and", build.binary("xor", phases, wait.parity), 1), 0)
            else:
                over = build.binary("ge", counter.total, counter.goal or 0)
            result = build.binary("or", result, build.all_of((meant, over)))
        return result

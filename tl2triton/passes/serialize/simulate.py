"""Runs the control flow and the barriers of a kernel, and nothing else.

Sizes, block ids and loaded values come from a `Sample`, so a run only suggests an order, and `proof` decides. A run
with one task for each role shows which arrivals each wait needs.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tl2triton.ir.expr import Buffer, Expr, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Arrive, Block, For, If, Jump, Let, Stmt, Store, Sync, Wait, While
from tl2triton.passes.analysis.threads import Value, evaluate
from tl2triton.passes.serialize.skeleton import Await, is_event

_EXACT_STEPS = 400_000
_SAMPLED_STEPS = 10_000

Steps = Iterator[Stmt | None]
"""A task yields the wait that blocks it, or None when it has made progress."""


class Need(NamedTuple):
    """`wait` needs `arrival`, made in the same iteration of the outermost `shared` loops around each.

    `ahead` says that in the next loop inward, the arrival comes in a later iteration than the wait.
    """

    arrival: Stmt
    wait: Stmt
    shared: int
    ahead: bool

    @staticmethod
    def between(arrival: Stmt, made: tuple[int, ...], wait: Stmt, at: tuple[int, ...]) -> Need:
        pairs = list(zip(made, at, strict=False))
        shared = next((depth for depth, (a, b) in enumerate(pairs) if a != b), len(pairs))
        return Need(arrival, wait, shared, shared < len(pairs) and made[shared] > at[shared])


@dataclass(frozen=True)
class Sample:
    """Values for what only a call knows: all equal to `size`, or with a `seed`, scattered from 0 to it."""

    size: int
    seed: int = 0
    patient: bool = False
    """Whether to run for as long as a program that needs no sample."""

    def value(self, *key: object) -> int:
        if not self.seed:
            return self.size
        noise = zlib.crc32(repr((self.seed, key)).encode())
        return noise // 4 % (self.size + 1) if noise % 4 else 0


Event = tuple[Stmt, tuple[int, ...]]
"""A statement, with the iteration of each loop around it."""


@dataclass
class Barrier:
    phases: int = 0
    arrived: int = 0
    arrivals: list[Event] = field(default_factory=list)
    completed_by: list[Event] = field(default_factory=list)

    def arrive(self, event: Event, threads: int, count: int) -> None:
        self.arrivals.append(event)
        done, self.arrived = divmod(self.arrived + threads, count)
        if done:
            self.phases += done
            self.completed_by, self.arrivals = self.arrivals, [event] if self.arrived else []


class Run:
    """One simulated block. `blocked` is the wait at which it stopped, if it did."""

    def __init__(self, kernel: Kernel, body: Block, sample: Sample, roles: Sequence[np.ndarray]) -> None:
        self.kernel, self.sample = kernel, sample
        self.barriers: dict[tuple[Buffer | None, int], Barrier] = {}
        self.needs: set[Need] = set()
        self.trips: dict[Stmt, int] = {}
        self.passed_waits: set[Stmt] = set()
        self.sampled = False
        """Whether the sample mattered."""
        self.steps = 0
        self.tasks = [self.task(role) for role in roles]
        self.blocked = self._finish(body)

    def task(self, role: np.ndarray) -> Task:
        return Task(self, role)

    @property
    def most_steps(self) -> int:
        return _SAMPLED_STEPS if self.sampled and not self.sample.patient else _EXACT_STEPS

    def _finish(self, body: Block) -> Stmt | None:
        running = {task: task.block(body, np.ones(self.kernel.threads, bool), ()) for task in self.tasks}
        while running and self.steps < self.most_steps:
            waits: list[Stmt | None] = []
            for task, steps in list(running.items()):
                try:
                    waits.append(next(steps))
                except StopIteration:
                    del running[task]
                    self.tasks.remove(task)
                    waits.append(None)
            if all(waits):
                return next((wait for wait in waits if wait and is_event(wait)), waits[0])
        return None

    @property
    def was_cut_short(self) -> bool:
        return bool(self.tasks) and not self.blocked

    def barrier(self, row: Buffer | None, index: int) -> Barrier:
        return self.barriers.setdefault((row, index), Barrier())


class Task:
    """Follows the control flow of all threads, and arrives and waits for its `own`."""

    def __init__(self, run: Run, own: np.ndarray) -> None:
        self.run, self.own = run, own
        self.values: dict[object, Value] = {run.kernel.thread: np.arange(len(own), dtype=np.int64)}
        self.tickets: dict[int, int] = {}
        self.syncs = 0
        self.jumped = {kind: np.zeros(len(own), bool) for kind in ("break", "continue", "return")}
        self.jumps = False

    def value(self, node: Expr, active: np.ndarray) -> Value:
        def leaf(part: Expr) -> Value:
            if part in self.values:
                return self.values[part]
            if isinstance(part, Load) and part.buffer.space is Space.LOCAL:
                return self.values.get(self._cell(part, active), 0)
            self.run.sampled = True
            if isinstance(part, Load):
                return self.run.sample.value(part.buffer.name, self._cell(part, active)[1:])
            if part in self.run.kernel.blocks:
                extent = self.value(self.run.kernel.grid[self.run.kernel.blocks.index(part)], active)
                return self.run.sample.value(getattr(part, "name", "")) % max(extent, 1)
            return self.run.sample.value(getattr(part, "name", ""))

        return evaluate(node, leaf)

    def _cell(self, element: Load, active: np.ndarray) -> tuple[object, ...]:
        """An element as the first active thread sees it."""
        indices = (self.value(index, active) for index in element.indices)
        return element.buffer, *(int(i[active.argmax()]) if isinstance(i, np.ndarray) else i for i in indices)

    def _groups(self, node: Expr, active: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Each value that the active threads have for an expression, with those threads."""
        value = self.value(node, active)
        if not isinstance(value, np.ndarray):
            return [(value, active)]
        return [(int(each), active & (value == each)) for each in np.unique(value[active])]

    def block(self, body: Block, active: np.ndarray, at: tuple[int, ...]) -> Steps:
        for stmt in body:
            if self.jumps:
                active = active & ~(self.jumped["break"] | self.jumped["continue"] | self.jumped["return"])
            if not (active & self.own).any():
                return
            self.run.steps += 1
            if isinstance(stmt, Let):
                self.values[stmt.var] = self.value(stmt.value, active)
            elif isinstance(stmt, Store):
                cell, value = self._cell(stmt.target, active), self.value(stmt.value, active)
                self.values[cell] = value if active.all() else np.where(active, value, self.values.get(cell, 0))
            elif isinstance(stmt, Jump):
                self.jumped[stmt.kind], self.jumps = self.jumped[stmt.kind] | active, True
            elif isinstance(stmt, If):
                holds = active & (self.value(stmt.condition, active) != 0)
                yield from self.block(stmt.body, holds, at)
                yield from self.block(stmt.orelse, active & ~holds, at)
            elif isinstance(stmt, For | While):
                yield from self._loop(stmt, active, at)
            else:
                yield from self.event(stmt, active, at)

    def _loop(self, loop: For | While, active: np.ndarray, at: tuple[int, ...]) -> Steps:
        if isinstance(loop, For):
            start, stop, step = (self.value(bound, active) for bound in (loop.start, loop.stop, loop.step))
        trip, nobody, outer = 0, np.zeros_like(active), dict(self.jumped)
        self.jumped["break"] = self.jumped["continue"] = nobody
        while True:
            if isinstance(loop, For):
                self.values[loop.var] = start + trip * step
                goes_on = (stop - self.values[loop.var]) * step > 0
            else:
                goes_on = self.value(loop.condition, active) != 0
            active = active & goes_on & ~(self.jumped["break"] | self.jumped["return"])
            if not (active & self.own).any():
                break
            yield from self.block(loop.body, active, (*at, trip))
            self.jumped["continue"] = nobody
            self.run.steps += 1
            trip += 1
            self.run.trips[loop] = max(trip, self.run.trips.get(loop, 0))
            yield None
        self.jumped["break"], self.jumped["continue"] = outer["break"], outer["continue"]

    def event(self, stmt: Stmt, active: np.ndarray, at: tuple[int, ...]) -> Steps:
        run, mine = self.run, active & self.own
        if isinstance(stmt, Arrive):
            for index, threads in self._groups(stmt.index, active):
                counts = stmt.barrier.arrive_counts
                number = self.own[threads.argmax()] if stmt.elected else np.count_nonzero(threads & self.own)
                if number:
                    run.barrier(stmt.barrier, index).arrive((stmt, at), int(number), counts[index % len(counts)])
        elif isinstance(stmt, Wait):
            for index, threads in self._groups(stmt.index, mine):
                barrier = run.barrier(stmt.barrier, index)
                for parity, _ in self._groups(stmt.parity, threads):
                    while barrier.phases % 2 == parity % 2:
                        yield stmt
                self.passed(barrier, stmt, at)
        elif isinstance(stmt, Await):
            for name, _ in self._groups(stmt.name, mine):
                while run.barrier(None, name).phases < self.tickets.get(name, 0):
                    yield stmt
                self.passed(run.barrier(None, name), stmt, at)
        elif isinstance(stmt, Sync) and stmt.name is not None:
            for name, threads in self._groups(stmt.name, mine):
                barrier, number, count = run.barrier(None, name), int(threads.sum()), stmt.count or len(active)
                self.tickets[name] = barrier.phases + -(-(barrier.arrived + number) // count)
                barrier.arrive((stmt, at), number, count)
        elif isinstance(stmt, Sync) and stmt.scope != "warp" and active.all():
            self.syncs += 1
            yield None
            while any(other.syncs < self.syncs for other in run.tasks):
                yield stmt
        yield None

    def passed(self, barrier: Barrier, wait: Stmt, at: tuple[int, ...]) -> None:
        self.run.passed_waits.add(wait)
        for arrival, made in barrier.completed_by:
            self.run.needs.add(Need.between(arrival, made, wait, at))

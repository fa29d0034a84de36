"""Finds accesses of two roles to one element that no barrier orders, and which of them a GPU would make first.

A simulated role has a vector clock, which tells what its barriers order. It also has a rough time in cycles for each of
several machines, on each of which another role is slow. A race is decided if one side wins on all of them.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, For, Gemm, If, Parallel, Stmt, Sync, While
from tl2triton.passes.analysis.rewriting import own_loads, whole_scope
from tl2triton.passes.analysis.threads import Threads, Unknown, Value, evaluate
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.analysis.uniformity import axes_inside
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.simulate import Barrier, Event, Need, Run, Sample, Steps, Task
from tl2triton.passes.serialize.skeleton import Work, has_waits, is_event, is_wait, skeleton

_STEPS = 6_000
_FIRST_RUNS, _LAST_RUNS = 10, 3
"""Of a statement in a loop, only these are compared; those between repeat them."""
_MOST_POINTS = 1 << 17
_SLOWDOWN = 3
_MANY_TRIPS, _MOST_CYCLES = 1 << 16, 1 << 40
_WARP = 32
_STATEMENT_CYCLES, _BARRIER_CYCLES, _LOAD_CYCLES = 4, 20, 500
_PRODUCTS_IN_A_CYCLE, _ELEMENTS_IN_A_CYCLE = 4096, 32

_Place = tuple[tuple[Stmt, int], ...]
"""The statements around one and itself, outermost first, each with its position among all in the text."""


@dataclass(frozen=True, eq=False)
class _Access:
    """One run of a `Work`."""

    work: Work
    at: tuple[int, ...]
    role: int
    threads: np.ndarray
    values: dict[object, Value]
    start: list[int]
    end: list[int]
    run: _TimedRun

    def precedes(self, other: _Access) -> bool:
        return other.start[self.role] >= self.end[self.role]

    @cached_property
    def elements(self) -> list[tuple[Stmt, Buffer, str, np.ndarray]]:
        """For each access whose place is known: its statement, buffer, effect and addresses."""
        return list(_Footprint(self.run).block((self.work.stmt,), self.values, self.threads))


@dataclass(frozen=True)
class Race:
    buffer: Buffer
    winner: Stmt
    loser: Stmt
    need: Need
    is_decided: bool
    is_in_order: bool
    """Whether it is decided, and lockstep has the winner first too."""

    @property
    def message(self) -> str:
        lines = " and ".join(str(stmt.loc) for stmt in (self.winner, self.loser))
        return f"two roles race for {self.buffer.name}: no barrier orders {lines}"

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(
            self.message, self.loser.loc, "arrive after the first access, and wait before the second"
        )

    def warn(self, context: Context) -> None:
        outcome = "the first is taken to win, as it would by a wide margin on a GPU"
        context.note("annotation", "race", self.message, outcome, self.loser.loc)
        warnings.warn(f"{self.message}; {outcome}", RuntimeWarning, stacklevel=1)


def find_races(kernel: Kernel, context: Context, live: Sequence[Run], as_written: bool) -> list[Race]:
    """The races in the runs that got furthest, one for each outcome of a pair of statements.

    Where a kernel runs `as_written`, upstream puts a barrier between statements that follow each other, so only the
    two arms of one branch can race.
    """
    threads, bones = Threads(kernel, whole_scope(kernel, context)), skeleton(kernel.body, work=True)
    branches = (stmt for stmt in visit.walk(bones) if isinstance(stmt, If) and has_waits(stmt))
    roles = threads.classes(_whole_warps(threads.possible(branch.condition)) for branch in branches)
    if len(roles) < 2:
        return []
    furthest = {bool(run.sample.seed): run.sample for run in sorted(live, key=_reach)}
    places = dict(_places(bones, (), itertools.count()))
    races: dict[Any, Race] = {}
    for sample in furthest.values():
        run = _TimedRun(threads, bones, sample, roles)
        for a, b in run.unordered():
            if as_written and not _in_two_arms(places[a.work], places[b.work]):
                continue
            for race in _races_between(a, b, places, len(roles)):
                races.setdefault((race.need, race.is_decided, race.is_in_order), race)
    return list(races.values())


def _reach(run: Run) -> tuple[int, int]:
    return len(run.passed_waits), min(run.steps, _STEPS)


def _whole_warps(mask: np.ndarray) -> np.ndarray:
    warps = np.arange(len(mask)) // _WARP
    return np.isin(warps, warps[mask])


def _places(body: Block, around: _Place, positions: Iterator[int]) -> Iterator[tuple[Stmt, _Place]]:
    for stmt in body:
        place = (*around, (stmt, next(positions)))
        yield stmt, place
        for block in visit.blocks(stmt):
            yield from _places(block, place, positions)


def _in_two_arms(a: _Place, b: _Place) -> bool:
    depth = next(n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    parent = a[depth - 1][0] if depth else None
    return isinstance(parent, If) and (a[depth][0] in parent.body) != (b[depth][0] in parent.body)


def _lockstep_time(access: _Access, place: _Place) -> list[tuple[int, int]]:
    trips = iter(access.at)
    return [(position, next(trips) if isinstance(stmt, For | While) else 0) for stmt, position in place]


def _races_between(a: _Access, b: _Access, places: dict[Stmt, _Place], roles: int) -> Iterator[Race]:
    def wins(first: _Access, second: _Access) -> bool:
        return all(end <= start for end, start in zip(first.end[roles:], second.start[roles:], strict=True))

    a, b = (b, a) if wins(b, a) else (a, b)
    in_order = _lockstep_time(a, places[a.work]) < _lockstep_time(b, places[b.work])
    for (first, buffer, effect, mine), (second, other, its_effect, theirs) in itertools.product(a.elements, b.elements):
        clash = buffer is other and (effect != its_effect or effect == "write")
        if clash and mine.min() <= theirs.max() and theirs.min() <= mine.max() and np.isin(mine, theirs).any():
            yield Race(
                buffer, first, second, Need.between(first, a.at, second, b.at), wins(a, b), wins(a, b) and in_order
            )


def _cycles(stmt: Stmt, trips: int) -> int:
    """About how long a statement takes, if each loop of unknown length makes that many trips."""
    inner = sum(_cycles(part, trips) for block in visit.blocks(stmt) for part in block)
    if isinstance(stmt, For | While):
        return min(inner * ((constant_trips(stmt) if isinstance(stmt, For) else None) or trips), _MOST_CYCLES)
    if isinstance(stmt, Gemm):
        inner = math.prod(stmt.c.extents) * stmt.a.extents[1] // _PRODUCTS_IN_A_CYCLE + 2 * _BARRIER_CYCLES
    elif visit.is_tile_operation(stmt):
        inner += math.prod(axes_inside(stmt, {}).values()) // _ELEMENTS_IN_A_CYCLE
    waits_for_memory = any(not load.buffer.on_chip for load in visit.loads_of(stmt))
    return inner + (_LOAD_CYCLES if waits_for_memory else _STATEMENT_CYCLES)


class _TimedRun(Run):
    def __init__(self, threads: Threads, body: Block, sample: Sample, roles: Sequence[np.ndarray]) -> None:
        self.scope, self.roles = threads.scope, roles
        self.stamps: dict[Event, np.ndarray] = {}
        """The time of each arrival, and of each statement that several roles run together."""
        self.present: dict[Event, set[Task]] = defaultdict(set)
        self.accesses: list[_Access] = []
        works = (work for work in visit.walk(body) if isinstance(work, Work))
        self.cycles = {work: (_cycles(work.stmt, 1), _cycles(work.stmt, _MANY_TRIPS)) for work in works}
        """How long each takes in a role at its usual pace, and in a slow one."""
        super().__init__(threads.kernel, body, sample, roles)

    @property
    def most_steps(self) -> int:
        return _STEPS if self.sampled else 5 * _STEPS

    def task(self, role: np.ndarray) -> Task:
        return _TimedTask(self, role)

    @property
    def spaces(self) -> tuple[Space, ...]:
        """A sample may be no valid call, so global memory counts only without one."""
        return (Space.SHARED,) if self.sampled else (Space.SHARED, Space.GLOBAL)

    def unordered(self) -> Iterator[tuple[_Access, _Access]]:
        """Pairs that may touch one buffer."""
        touched = {x: {y.root for y in visit.buffers((x.stmt,)) if y.space in self.spaces} for x in self.cycles}
        written = {work: visit.written((work.stmt,)) & buffers for work, buffers in touched.items()}
        by_work: dict[Work, list[_Access]] = defaultdict(list)
        for access in self.accesses:
            by_work[access.work].append(access)
        for runs in by_work.values():
            del runs[_FIRST_RUNS:-_LAST_RUNS]
        for x, y in itertools.combinations(by_work, 2):
            if written[x] & touched[y] or written[y] & touched[x]:
                pairs = itertools.product(by_work[x], by_work[y])
                yield from ((a, b) for a, b in pairs if not a.precedes(b) and not b.precedes(a))


class _TimedTask(Task):
    run: _TimedRun

    def __init__(self, run: _TimedRun, own: np.ndarray) -> None:
        super().__init__(run, own)
        self.role = next(n for n, role in enumerate(run.roles) if role is own)
        self.time = np.zeros(2 * len(run.roles), np.int64)
        """The vector clock, then the time on each machine."""
        is_own = np.arange(len(run.roles)) == self.role
        self.pace = np.concatenate([is_own, np.where(is_own, _SLOWDOWN, 1)])

    def event(self, stmt: Stmt, active: np.ndarray, at: tuple[int, ...]) -> Steps:
        run, event = self.run, (stmt, at)
        if is_event(stmt):
            self.time = self.time + self.pace * _BARRIER_CYCLES
            if not is_wait(stmt):
                self._stamp(event)
            yield from super().event(stmt, active, at)
            return
        together = [task for task in run.tasks if (task.own & active).any()]
        if len(together) > 1 and (isinstance(stmt, Sync) or _uses_shared(stmt)):
            self._stamp(event)
            run.present[event].add(self)
            yield None
            while any(task in run.tasks and task not in run.present[event] for task in together):
                yield stmt
            self.time = run.stamps[event]
        if isinstance(stmt, Work):
            usual, slow = run.cycles[stmt]
            start, self.time = self.time, self.time + self.pace * np.where(self.pace == _SLOWDOWN, slow, usual)
            if not (active & ~self.own).any():
                times = start.tolist(), self.time.tolist()
                run.accesses.append(_Access(stmt, at, self.role, active, dict(self.values), *times, run))

    def _stamp(self, event: Event) -> None:
        self.run.stamps[event] = np.maximum(self.run.stamps.get(event, self.time), self.time)

    def passed(self, barrier: Barrier, wait: Stmt, at: tuple[int, ...]) -> None:
        self.time = np.maximum.reduce([self.time, *(self.run.stamps[event] for event in barrier.completed_by)])


def _uses_shared(stmt: Stmt) -> bool:
    return isinstance(stmt, Work) and any(buffer.space is Space.SHARED for buffer in visit.buffers((stmt.stmt,)))


def _is_conditional(load: Load, stmt: Stmt) -> bool:
    """Whether a selection may discard what the load reads."""

    def discards(node: Expr) -> bool:
        if isinstance(node, Op) and node.name == "select" and any(load in arm.loads for arm in node.args[1:]):
            return True
        return any(discards(operand) for operand in node.operands if load in operand.loads)

    return load is not visit.target_of(stmt) and any(map(discards, visit.expressions(stmt)))


class _Footprint:
    """Lists addresses with NumPy: the threads are the last axis, and each loop adds one in front."""

    def __init__(self, run: _TimedRun) -> None:
        self.run = run

    def block(self, body: Block, values: dict[object, Value], mask: np.ndarray) -> Iterator[Any]:
        for stmt in body:
            with suppress(Unknown):
                yield from self._statement(stmt, values, mask)

    def _statement(self, stmt: Stmt, values: dict[object, Value], mask: np.ndarray) -> Iterator[Any]:
        if isinstance(stmt, If):
            holds = self._value(stmt.condition, values) != 0
            yield from self.block(stmt.body, values, mask & holds)
            yield from self.block(stmt.orelse, values, mask & np.logical_not(holds))
            return
        if isinstance(stmt, While):
            return
        if isinstance(stmt, For):
            start, stop, step = (self._uniform(bound, values) for bound in (stmt.start, stmt.stop, stmt.step))
            ranges = {stmt.var: range(start, stop, step or 1)}
        elif isinstance(stmt, Parallel):
            ranges = {axis: range(self._uniform(n, values)) for axis, n in zip(stmt.axes, stmt.extents, strict=True)}
        else:
            ranges = {axis: range(extent) for axis, extent in axes_inside(stmt, {}).items()}
        values = dict(values)
        for var, points in ranges.items():
            values[var] = np.array(points[:_MOST_POINTS], np.int64).reshape(-1, *[1] * mask.ndim)
            mask = mask[None] & bool(points)
        if not isinstance(stmt, For | Parallel):
            for load in own_loads(stmt):
                with suppress(Unknown):
                    yield from self._access(stmt, load, values, mask)
        for block in visit.blocks(stmt):
            yield from self.block(block, values, mask)

    def _access(self, stmt: Stmt, load: Load, values: dict[object, Value], mask: np.ndarray) -> Iterator[Any]:
        buffer = load.buffer
        if buffer.space not in self.run.spaces or _is_conditional(load, stmt):
            return
        indices = [np.asarray(self._value(index, values)) for index in load.indices]
        shape = np.broadcast_shapes(*(index.shape for index in indices), (1,) * mask.ndim)
        if math.prod(shape) > _MOST_POINTS:
            return
        mask = np.asarray(mask.any(tuple(axis for axis, extent in enumerate(shape) if extent == 1), keepdims=True))
        address = np.zeros((), np.int64)
        for index, extent, stride in zip(indices, buffer.shape, build.strides_of(buffer), strict=True):
            address = address + index * self._uniform(stride, {}) * buffer.dtype.bits
            mask = mask & (index >= 0) & (index < self._uniform(extent, {}))
        address, mask = np.broadcast_arrays(address, mask)
        effect = "atomic" if isinstance(stmt, Atomic) else "write"
        if mask.any():
            yield stmt, buffer.root, effect if load is visit.target_of(stmt) else "read", address[mask]

    def _uniform(self, node: Expr, values: dict[object, Value]) -> int:
        found = np.ravel(self._value(node, values))
        if not found.size or (found != found[0]).any():
            raise Unknown
        return int(found[0])

    def _value(self, node: Expr, values: dict[object, Value]) -> Value:
        def leaf(part: Expr) -> Value:
            if isinstance(part, Var) and part in self.run.scope.definitions:
                return self._value(self.run.scope.definitions[part], values)
            if part in self.run.kernel.blocks and not self.run.sampled:
                return 0
            key: object = part
            if isinstance(part, Load) and part.buffer.space is Space.LOCAL:
                key = part.buffer, *(self._uniform(index, values) for index in part.indices)
            if key not in values:
                raise Unknown
            return values[key]

        return evaluate(node, leaf)

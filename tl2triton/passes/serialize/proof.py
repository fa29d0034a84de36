"""Proves that no wait blocks when a kernel runs in lockstep, whatever its sizes, its block and its data.

The barriers and the control flow around them are executed symbolically. Threads that nothing there tells apart form a
class, which has one value for each variable. The state of each barrier is exact. At the head of a loop a counter keeps
only its remainder by the period of the barriers, so the states repeat, and covering them covers every trip count.

A wait may block on a path where nothing ever releases it. The program then hangs in any order, so no valid call takes
that path; a negative length is the usual example.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Op, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Arrive, Block, For, If, Let, Stmt, Store, Sync, Wait, While
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.rewriting import inlined, own_loads, whole_scope
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.canonicalize.jumps import remove_jumps
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.constraints import key_of
from tl2triton.passes.serialize.skeleton import NAMED_BARRIERS, Await, is_event, skeleton
from tl2triton.passes.serialize.symbolic import Evaluation, Fact, Fork, Unknowns, number

_MOST_STEPS = 40_000
_MOST_CLASSES = 64
_LONGEST_PERIOD = 48
_EXACT_TRIPS = 16

R = TypeVar("R")
Classes = tuple[int, ...]


class _Unproved(Exception):
    """The wait may block, or the proof cannot tell."""


class TooLong(Exception):
    """The proof has used up its steps. One of another order would too."""


@dataclass
class _Path:
    facts: tuple[Fact, ...] = ()
    values: dict[tuple[Any, ...], Linear] = field(default_factory=dict)
    """By (variable, class), (local, class, *indices), or (loop,) for the number of its finished trips."""
    arrivals: dict[tuple[Any, ...], int] = field(default_factory=dict)
    """For each barrier, the arrivals since its parity was last even; for a named one, since it last completed."""
    waiting: frozenset[tuple[int, int]] = frozenset()
    """(name, class) for each arrival at a named barrier that is not yet complete."""
    observed: frozenset[tuple[Any, ...]] = frozenset()
    """(barrier, index) once it has completed a phase, and (barrier, index, class) for each that saw its last one."""
    stuck: frozenset[tuple[Any, ...]] = frozenset()
    """(barrier, index, class) for each class that is blocked."""

    def given(self, facts: Sequence[Fact]) -> _Path:
        return replace(self, facts=(*self.facts, *facts), values=dict(self.values), arrivals=dict(self.arrivals))

    def running(self, classes: Classes) -> Classes:
        return tuple(n for n in classes if all(n != member for *_, member in self.stuck)) if self.stuck else classes

    @property
    def key(self) -> Hashable:
        values = frozenset((name, key_of(value)) for name, value in self.values.items())
        arrivals = frozenset(item for item in self.arrivals.items() if item[1])
        return (
            frozenset(key_of(fact.form) for fact in self.facts),
            values,
            arrivals,
            self.waiting,
            self.observed,
            self.stuck,
        )


def prove_order(kernel: Kernel, context: Context) -> list[Stmt] | None:
    """The waits at which a call can hang, if it is proved that on all other calls no wait blocks in lockstep.

    Expects named barriers to be split.
    """
    try:
        prover = _Prover(kernel, context)
        prover.block(prover.body, [_Path()], tuple(range(len(prover.sizes))))
    except _Unproved:
        return None
    return list(prover.hanging)


def _nodes(node: Expr, stop: Callable[[Expr], bool], seen: dict[Expr, None]) -> None:
    """Adds the parts of an expression to `seen`, but not the parts of those that meet `stop`."""
    if node not in seen:
        seen[node] = None
        for operand in () if stop(node) else node.operands:
            _nodes(operand, stop, seen)


def _period(body: Block, scope: Scope) -> int:
    """After how many steps of a counter the barriers are likely to be as they were. Any number is sound."""
    periods, parts = [2], {}  # type: ignore[var-annotated]
    for stmt in visit.walk(body):
        if isinstance(stmt, Arrive | Wait) and not isinstance(stmt.index, Const):
            periods.append(2 * len(stmt.barrier.arrive_counts))
        for node in visit.expressions(stmt) if is_event(stmt) or isinstance(stmt, If) else ():
            _nodes(inlined(node, scope), lambda part: False, parts)
    for part in parts:
        if isinstance(part, Op) and part.name.endswith(("div", "mod")) and 0 < (build.as_int(part.args[1]) or 0) <= 8:
            periods.append(2 * (build.as_int(part.args[1]) or 1))
    period = 1
    for other in periods:
        period = joint if (joint := math.lcm(period, other)) <= _LONGEST_PERIOD else period
    return period


class _Prover:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.unknowns, self.steps = kernel, Unknowns(), 0
        self.given, self.scope = context.scope(kernel), whole_scope(kernel, context)
        bound = {var for stmt in visit.walk(kernel.body) for var in visit.bound_by(stmt)}
        self.inputs = visit.variables(kernel.body).union(*(n.variables for n in kernel.grid)) - bound
        written = visit.written(kernel.body)
        self.changing = {x for x in visit.buffers(kernel.body) if any(may_alias(x, w, context.facts) for w in written)}
        bones = skeleton(kernel.body, syncs=False)
        self._check_locals(bones)
        self.body = self._with_classes(remove_jumps(replace(kernel, body=bones), context).body)
        self.period = _period(self.body, self.scope)
        self.hanging: dict[Stmt, None] = {}
        self.insides: dict[Stmt, set[Any]] = {}

    def _check_locals(self, bones: Block) -> None:
        """The skeleton must hold every write to the locals that it reads."""
        kept = set(visit.walk(bones))
        unseen = visit.written(s for s in visit.walk(self.kernel.body) if s not in kept and not visit.blocks(s))
        for load in (load for stmt in kept for load in own_loads(stmt) if load.buffer.space is Space.LOCAL):
            if load.buffer.base or load.buffer in unseen:
                raise _Unproved

    def _with_classes(self, body: Block) -> Block:
        """Finds the classes, and the value that each has for the parts that depend on the thread index alone."""
        threads, own = Threads(self.kernel, self.scope), frozenset((self.kernel.thread,))

        def is_own(node: Expr) -> bool:
            return node.variables == own and not node.loads and not node.dtype.is_float

        known = {var: x for var in self.scope.definitions if is_own(x := inlined(var, self.scope))}
        body = visit.transform(body, lambda stmt: () if isinstance(stmt, Let) and stmt.var in known else stmt)
        body = visit.rewrite_block(body, lambda node: known.get(node, node) if isinstance(node, Var) else node)
        parts: dict[Expr, None] = {}
        for node in (node for stmt in visit.walk(body) for node in visit.expressions(stmt)):
            _nodes(node, is_own, parts)
        columns = {part: values for part in parts if is_own(part) and (values := threads.values(part)) is not None}
        classes = sorted(threads.classes(columns.values()), key=np.argmax)
        if len(classes) > _MOST_CLASSES:
            raise _Unproved
        self.sizes = [int(members.sum()) for members in classes]
        self.by_class = {part: [int(values[x.argmax()]) for x in classes] for part, values in columns.items()}
        return body

    # Values

    def _leaf(self, path: _Path, at: Hashable, member: int, value: Evaluation, node: Expr) -> Linear | None:
        if node in self.by_class:
            return number(self.by_class[node][member])
        if isinstance(node, Var):
            return path.values.get((node, member)) or self._input(node, value)
        if isinstance(node, Load) and node.buffer.space is Space.LOCAL:
            return path.values.get(self._cell(node, member, value), number(0))
        if isinstance(node, Load) and self._is_volatile(node.buffer):
            return self.unknowns.of_type((at, key_of(value.opaque(node))), node.dtype)
        return None

    def _is_volatile(self, buffer: Buffer) -> bool:
        """Whether two reads of one element may differ with no sign of it in the skeleton."""
        return buffer.space is not Space.LOCAL and (buffer.space is not Space.GLOBAL or buffer in self.changing)

    def _input(self, var: Var, value: Evaluation) -> Linear:
        """A size, a parameter or a block index. The result of an atomic or a shuffle may differ within a class."""
        if var not in self.inputs or var is self.kernel.thread:
            raise _Unproved
        if var.dtype.is_float:
            return self.unknowns.named(var)
        (low, high), step = self.given.bounds(var), max(self.given.divisor(var), 1)
        if low == high:
            return number(low)
        return self.unknowns.named(var, lambda own: (own * step - low, number(high) - own * step)) * step

    def _cell(self, element: Load, member: int, value: Evaluation) -> tuple[Any, ...]:
        indices = zip(element.indices, element.buffer.dims, strict=True)
        return element.buffer, member, *(self._index(index, size, value) for index, size in indices)

    def _index(self, node: Expr, count: int, value: Evaluation) -> int:
        if not value.lies_in(value(node), 0, count - 1):
            raise _Unproved
        return value.pinned(value(node), count, node)

    def _cases(
        self, path: _Path, at: Hashable, active: Classes, ask: Callable[[Evaluation, int], R]
    ) -> Iterator[tuple[_Path, dict[int, R]]]:
        """Each way in which the path may go on, with the answer for each active class."""
        todo = [path]
        while todo:
            path = todo.pop()
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise TooLong
            try:
                values = {n: Evaluation(self.unknowns, path.facts, partial(self._leaf, path, at, n)) for n in active}
                answers = {member: ask(value, member) for member, value in values.items()}
            except Fork as fork:
                todo += (path.given(way) for way in fork.ways)
            else:
                yield path, answers

    # Statements

    def block(self, body: Block, paths: list[_Path], active: Classes) -> list[_Path]:
        for stmt in body if active else ():
            paths = [after for path in paths for after in self._statement(stmt, path, path.running(active))]
        return paths

    def _statement(self, stmt: Stmt, path: _Path, active: Classes) -> Iterator[_Path]:
        cases = partial(self._cases, path, stmt, active)
        if not active:
            yield path
        elif isinstance(stmt, Let | Store):
            for way, writes in cases(partial(self._write, stmt)):
                way.values.update(writes.values())
                yield way
        elif isinstance(stmt, If):
            for way, holds in cases(lambda value, _: value.holds(stmt.condition)):
                taken = self.block(stmt.body, [way], tuple(n for n in active if holds[n]))
                yield from self.block(stmt.orelse, taken, tuple(n for n in active if not holds[n]))
        elif isinstance(stmt, For):
            for way, bounds in cases(lambda value, _: tuple(map(value, (stmt.start, stmt.step, trip_count(stmt))))):
                yield from self._loop(stmt, way, active, bounds)
        elif isinstance(stmt, While):
            yield from self._loop(stmt, path, active, {})
        elif isinstance(stmt, Arrive | Wait):
            for way, slots in cases(lambda value, _: self._slot(stmt, value)):
                if isinstance(stmt, Wait):
                    self._wait(stmt, way, slots)
                else:
                    self._arrive(stmt, way, slots)
                yield way
        elif isinstance(stmt, Sync | Await):
            for way, names in cases(lambda value, _: self._index(stmt.name, NAMED_BARRIERS, value)):  # type: ignore[arg-type]
                self._named_barrier(stmt, way, names)
                yield way
        else:
            yield path

    def _write(self, stmt: Let | Store, value: Evaluation, member: int) -> tuple[tuple[Any, ...], Linear]:
        place = (stmt.var, member) if isinstance(stmt, Let) else self._cell(stmt.target, member, value)
        return place, value(stmt.value)

    def _slot(self, stmt: Arrive | Wait, value: Evaluation) -> tuple[int, int]:
        """Which barrier of the row, and the parity of a wait."""
        index = self._index(stmt.index, len(stmt.barrier.arrive_counts), value)
        return index, self._index(build.binary("and", stmt.parity, 1), 2, value) if isinstance(stmt, Wait) else 0

    def _wait(self, stmt: Wait, path: _Path, slots: dict[int, tuple[int, int]]) -> None:
        for member, (index, parity) in slots.items():
            barrier, own = (stmt.barrier, index), (stmt.barrier, index, member)
            if path.arrivals.get(barrier, 0) // stmt.barrier.arrive_counts[index] != parity:
                path.observed |= {own} if barrier in path.observed else set()
            elif barrier in path.observed and own not in path.observed:
                raise _Unproved  # In another order it might have come in time for the phase before.
            else:
                path.stuck |= {own}
                self.hanging[stmt] = None

    def _arrive(self, stmt: Arrive, path: _Path, slots: dict[int, tuple[int, int]]) -> None:
        for member, (index, _) in list(slots.items())[: 1 if stmt.elected else None]:
            barrier, count = (stmt.barrier, index), stmt.barrier.arrive_counts[index]
            before = path.arrivals.get(barrier, 0)
            after = before + (1 if stmt.elected else self.sizes[member])
            path.arrivals[barrier] = after % (2 * count)
            if after // count > before // count:
                if any(blocked[:2] == barrier for blocked in path.stuck):
                    raise _Unproved
                path.observed = frozenset(entry for entry in path.observed if entry[:2] != barrier) | {barrier}

    def _named_barrier(self, stmt: Sync | Await, path: _Path, names: dict[int, int]) -> None:
        for name in set(names.values()):
            here = frozenset((name, member) for member in names if names[member] == name)
            if isinstance(stmt, Await):
                if here & path.waiting:
                    raise _Unproved
                continue
            arrived = path.arrivals.get((name,), 0) + sum(self.sizes[member] for _, member in here)
            complete, path.arrivals[name,] = divmod(arrived, stmt.count or self.kernel.threads)
            earlier = frozenset(pair for pair in path.waiting if not complete or pair[0] != name)
            path.waiting = earlier | here if path.arrivals[name,] else earlier

    # Loops

    def _loop(
        self, loop: For | While, entry: _Path, active: Classes, bounds: dict[int, tuple[Linear, ...]]
    ) -> Iterator[_Path]:
        def tested(path: _Path, classes: Classes, when: str = "after a trip") -> Iterator[tuple[_Path, Classes]]:
            def goes_on(value: Evaluation, member: int) -> bool:
                if isinstance(loop, While):
                    return value.holds(loop.condition)
                return value.is_nonnegative(bounds[member][2] - path.values[loop,] - 1, None)

            classes = path.running(classes)
            for way, answers in self._cases(path, (loop, when), classes, goes_on):
                yield way, tuple(member for member in classes if answers[member])

        trips = {bound[2].constant for bound in bounds.values()}
        short = bool(trips) and all(count is not None and count <= _EXACT_TRIPS for count in trips)
        kept, seen, todo = len(entry.facts), set(), [(entry, active)]
        entry.values[loop,] = number(0)
        while todo:
            for path, going in tested(*todo.pop()):
                if not going:
                    yield path
                    continue
                head = self._generalised(loop, path, kept, short)
                if (key := (head.key, going)) in seen:
                    continue
                seen.add(key)
                for start in [way for way, again in tested(head, going, "before a trip") if again == going]:
                    for member in going if isinstance(loop, For) else ():
                        first, step, _ = bounds[member]
                        start.values[loop.var, member] = first + self.unknowns.product(start.values[loop,], step)  # type: ignore[union-attr]
                    for end in self.block(loop.body, [start], going):
                        end.values[loop,] += isinstance(loop, For)
                        todo.append((end, going))

    def _inside(self, loop: For | While) -> set[Any]:
        """The variables, locals and inner loops that change from one trip to the next."""
        if loop not in self.insides:
            inner = list(visit.walk((loop,)))
            self.insides[loop] = {*inner, *(var for stmt in inner for var in visit.bound_by(stmt))}
            self.insides[loop] |= visit.written(inner)
        return self.insides[loop]

    def _generalised(self, loop: For | While, path: _Path, kept: int, short: bool) -> _Path:
        """A path that covers this one, and that says nothing which only one trip of the loop could."""
        inside, period = self._inside(loop), self.period

        def lasts(source: Expr | None) -> bool:
            if source is None or not inside.isdisjoint(source.variables):
                return False
            return all(x.buffer not in inside and not self._is_volatile(x.buffer) for x in source.loads)

        facts = [fact for n, fact in enumerate(path.facts) if n < kept or lasts(fact.source)]
        values: dict[tuple[Any, ...], Linear] = {}
        counters: dict[Hashable, Linear] = {}
        for place, value in path.values.items():
            owner = place[0]
            if owner in inside and owner is not loop and not isinstance(owner, Buffer):
                continue
            if owner in inside and (value.terms or not (abs(value.offset) < period or (owner is loop and short))):
                rounds, rest = value.divmod(period)
                part, step, rest = (value, 1, number(0)) if rest.terms else (rounds, period, rest)
                own = counters.setdefault(key_of(part), self.unknowns.named((loop, place)))
                value = own * step + rest
                if not self.unknowns.allow(path.facts, part * -1):
                    facts.append(Fact(own - 1, None))
            values[place] = value
        return replace(path, facts=tuple(facts), values=values, arrivals=dict(path.arrivals))

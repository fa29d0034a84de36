"""Looks for an order of the roles in which no wait blocks, guided by simulations on sampled values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from tl2triton.ir import build, ops, visit
from tl2triton.ir.expr import Buffer, Expr, Op, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Jump, Let, Stmt, Wait, While
from tl2triton.passes.analysis.rewriting import inlined, whole_scope
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.analysis.trips import counted, trip_count
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.schedule import Scheduler, Stuck
from tl2triton.passes.serialize.simulate import Need, Run, Sample
from tl2triton.passes.serialize.skeleton import has_events, is_wait, skeleton

_SIZES = (1, 2, 3, 0, *(5 << shift for shift in range(20)))
_SMALL_SIZES = 6
_ENOUGH_TRIPS = 12
_MOST_PEELED = 8


def _roles(bones: Block, threads: Threads) -> list[np.ndarray]:
    """The classes of threads that no branch on the thread index tells apart."""
    branches = (stmt for stmt in visit.walk(bones) if isinstance(stmt, If) and has_events(stmt))
    return threads.classes(threads.possible(branch.condition) for branch in branches)


class Samples:
    """Simulates a kernel on growing samples, until each loop of unknown length has reused its barriers."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.bones = kernel, skeleton(kernel.body)
        self.threads = Threads(kernel, whole_scope(kernel, context))
        self.roles = _roles(self.bones, self.threads)
        self.live: list[Run] = []
        """The runs that did not hang."""
        self._hung: list[Run] = []
        self.hung: Stmt | None = None
        """A wait that never ends, whatever the call."""
        self.short: set[Stmt] = set()
        """The loops of unknown length that no live run went round often enough."""
        self._sample()

    @property
    def cover_all(self) -> bool:
        """Whether the program was seen to work, at each wait and over many trips of each loop."""
        return not self._misses_a_wait() and not any(loop in self.short for run in self._hung for loop in run.trips)

    def _sample(self) -> None:
        inner = list(visit.walk(self.bones))
        loops = [stmt for stmt in inner if isinstance(stmt, For | While) and has_events(stmt)]
        self.short = {loop for loop in loops if any(node.variables or node.loads for node in visit.expressions(loop))}
        rows = (len(stmt.barrier.arrive_counts) for stmt in inner if isinstance(stmt, Wait))
        enough = _ENOUGH_TRIPS + 2 * max(rows, default=0)
        for position, sample in enumerate(Sample(size, seed) for size in _SIZES for seed in (0, size + 1)):
            if position >= 2 * _SMALL_SIZES and not self.short:
                break
            run = self._run(sample)
            if not run.blocked:
                self.short = {loop for loop in self.short if run.trips.get(loop, 0) < enough}
            if not run.sampled:
                self.hung = run.blocked if self._roles_are_exact() else None
                return
        conditions = (inlined(stmt.condition, self.threads.scope) for stmt in inner if isinstance(stmt, If))
        for size in dict.fromkeys(n + off for test in conditions for n in self._compared(test) for off in (0, 1, -1)):
            if self._misses_a_wait():
                self._run(Sample(size))

    def _run(self, sample: Sample) -> Run:
        run = Run(self.kernel, self.bones, sample, [self.threads.all])
        run = Run(self.kernel, self.bones, sample, self.roles) if run.blocked else run
        if run.was_cut_short and self._misses_a_wait(run) and not any(x.sample.patient for x in (run, *self.live)):
            return self._run(replace(sample, patient=True))
        (self._hung if run.blocked else self.live).append(run)
        return run

    def _misses_a_wait(self, *runs: Run) -> bool:
        passed = set().union(*(run.passed_waits for run in (*runs, *self.live)))
        return any(is_wait(stmt) and stmt not in passed for stmt in visit.walk(self.bones))

    def _compared(self, node: Expr) -> Iterator[int]:
        """The constants that a condition compares the call's values with."""
        if isinstance(node, Op) and self.threads.passing(node) is None:
            if node.name in ops.COMPARISONS:
                yield from (n for n in map(build.as_int, node.args) if n is not None)
            yield from (n for arg in node.args for n in self._compared(arg))

    def _roles_are_exact(self) -> bool:
        """Whether the threads of a role always act together, as the simulation has them."""
        deciding = (stmt for stmt in visit.walk(self.bones) if not isinstance(stmt, Let) or stmt.value.loads)
        return all(
            self.kernel.thread not in inlined(node, self.threads.scope).variables
            or (isinstance(stmt, If) and has_events(stmt) and self.threads.passing(node) is not None)
            for stmt in deciding
            for node in visit.expressions(stmt)
        )


def orders(
    kernel: Kernel, context: Context, samples: list[Sample], also: Callable[[Kernel], Iterable[Need]]
) -> Iterator[tuple[Kernel, list[Stmt]]]:
    """Orders that suit the samples and the needs that `also` gives, each with the loops that it fuses."""
    for body in dict.fromkeys((kernel.body, _with_last_trips(kernel.body))):
        yield from _scheduled(replace(kernel, body=body), context, samples, also)


def _scheduled(
    kernel: Kernel, context: Context, samples: list[Sample], also: Callable[[Kernel], Iterable[Need]]
) -> Iterator[tuple[Kernel, list[Stmt]]]:
    for _ in range(_MOST_PEELED + 1):
        threads, bones = Threads(kernel, whole_scope(kernel, context)), skeleton(kernel.body)
        roles = _roles(bones, threads)
        needs = {need for sample in samples for need in Run(kernel, bones, sample, roles).needs}
        scheduler = Scheduler(threads, needs.union(also(kernel)))
        try:
            yield replace(kernel, body=scheduler.block(kernel.body)), scheduler.fused
            return
        except Stuck as stuck:
            if not isinstance(stuck.loop, For) or _jumps(stuck.loop):
                return
            kernel = replace(kernel, body=tuple(_peeled(kernel.body, stuck.loop, stuck.last)))


def _jumps(stmt: Stmt) -> bool:
    return any(isinstance(inner, Jump) for inner in visit.walk((stmt,)))


def _with_last_trips(body: Block) -> Block:
    """Takes into a loop the branch after it that waits for the same barriers: one more trip, written out."""

    def awaited(stmt: Stmt) -> set[Buffer]:
        return {inner.barrier for inner in visit.walk((stmt,)) if isinstance(inner, Wait)}

    out: list[Stmt] = []
    for stmt in (visit.map_blocks(stmt, _with_last_trips) for stmt in body):
        loop = out[-1] if out and isinstance(stmt, If) else None
        if not (isinstance(loop, For) and awaited(stmt) == awaited(loop) != set()) or _jumps(loop) or _jumps(stmt):
            out.append(stmt)
            continue
        trip, count, start, step = (
            Var(f"{loop.var.name}_{n}", loop.var.dtype) for n in ("trip", "count", "start", "step")
        )
        values = {count: build.binary("max", trip_count(loop), 0), start: loop.start, step: loop.step}
        index = Let(loop.var, build.add(start, build.mul(trip, step)), loc=loop.loc)
        either = If(build.binary("lt", trip, count), loop.body, (stmt,), loc=loop.loc)
        out[-1:] = (Let(var, build.cast(value, var.dtype), loc=loop.loc) for var, value in values.items())
        out.append(counted(trip, build.add(count, 1), (index, either), loop))
    return tuple(out)


def _peeled(body: Block, loop: For, last: bool) -> Iterator[Stmt]:
    """`body` with a loop's first or last iteration outside it, which lets that role run one iteration out of step."""
    for stmt in body:
        if stmt is not loop:
            yield visit.map_blocks(stmt, lambda block: _peeled(block, loop, last))
            continue
        bounds = []
        for name, bound in zip(("start", "stop", "step"), (loop.start, loop.stop, loop.step), strict=True):
            if bound.loads:
                yield (let := Let(Var(f"{loop.var.name}_{name}", bound.dtype), bound, loc=loop.loc))
                bound = let.var
            bounds.append(bound)
        start, stop, step = bounds
        trips = build.binary("ceildiv", build.sub(stop, start), step)
        index = build.cast(build.add(start, build.mul(build.sub(trips, 1), step)) if last else start, loop.var.dtype)
        alone = If(build.binary("gt", trips, 0), visit.clone(loop.body, {loop.var: index}), loc=loop.loc)
        if last:
            yield from (replace(loop, start=start, stop=index, step=step), alone)
        else:
            yield from (alone, replace(loop, start=build.add(start, step), stop=stop, step=step))

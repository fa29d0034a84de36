"""Turns a hand-scheduled kernel into one that runs in lockstep.

Where roles talk only through buffers that barriers guard, every order in which no wait blocks gives the same result.
The pass looks for such an order, checks it by simulation, and drops the barriers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Jump, Let, Stmt, Wait, While
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.schedule import Scheduler, Stuck
from tl2triton.passes.serialize.simulate import Await, Run, Sample, has_events, is_event, skeleton, split_named_barriers
from tl2triton.passes.serialize.threads import Threads

_SIZES = (1, 2, 3, 0, *(5 << shift for shift in range(20)))
_SMALL_SIZES = 6
_ENOUGH_TRIPS = 12
_MOST_PEELED = 8


def sequence_roles(kernel: Kernel, context: Context) -> Kernel:
    """Afterwards there is no `Arrive`, `Wait` or named `Sync`."""
    events = [stmt for stmt in visit.walk(kernel.body) if is_event(stmt)]
    if not events:
        return kernel
    kernel = replace(kernel, body=split_named_barriers(kernel.body))
    samples, blocked = _live_samples(kernel, context)
    if blocked:
        body = _reordered(kernel, context, samples, blocked)
    else:
        body = kernel.body
        context.note("annotation", "barriers", "dropped", "each wait follows the arrivals it needs", events[0].loc)
    return replace(kernel, body=visit.transform(body, _without_barriers))


def _without_barriers(stmt: Stmt) -> Stmt | Block:
    return () if is_event(stmt) or (isinstance(stmt, If | For) and not any(visit.blocks(stmt))) else stmt


def _in_lockstep(kernel: Kernel, bones: Block, sample: Sample) -> Run:
    return Run(kernel, bones, sample, [np.ones(kernel.threads, bool)])


def _roles(bones: Block, threads: Threads) -> list[np.ndarray]:
    """The classes of threads that no branch on the thread index tells apart."""
    branches = (stmt for stmt in visit.walk(bones) if isinstance(stmt, If) and has_events(stmt))
    table = np.stack([threads.all, *(threads.possible(branch.condition) for branch in branches)], axis=1)
    return [(table == row).all(axis=1) for row in np.unique(table, axis=0)]


def _live_samples(kernel: Kernel, context: Context) -> tuple[list[Sample], Stmt | None]:
    """Samples under which the program finishes, and a wait that blocks in lockstep under one of them.

    Samples grow until each loop of unknown length has been round often enough to reuse its barriers. One under
    which the program hangs is taken for a bad call only if the program gets further under another.
    """
    bones = skeleton(kernel.body)
    roles = _roles(bones, Threads(kernel, whole_scope(kernel, context)))
    loops = [stmt for stmt in visit.walk(bones) if isinstance(stmt, For | While) and has_events(stmt)]
    short = {loop for loop in loops if any(node.variables or node.loads for node in visit.expressions(loop))}
    rows = (len(stmt.barrier.arrive_counts) for stmt in visit.walk(bones) if isinstance(stmt, Wait))
    enough = _ENOUGH_TRIPS + 2 * max(rows, default=0)
    live: list[Run] = []
    hung: list[Run] = []
    blocked = None

    def simulated(sample: Sample) -> tuple[Run, Run]:
        lockstep = _in_lockstep(kernel, bones, sample)
        return lockstep, Run(kernel, bones, sample, roles) if lockstep.blocked else lockstep

    def unseen(run: Run) -> Stmt | None:
        """A wait that no run has got to, unless a long run has ended without it."""
        if any(other.sample.patient and not other.was_cut_short for other in live):
            return None
        waits = (stmt for stmt in visit.walk(bones) if isinstance(stmt, Wait | Await))
        return next((wait for wait in waits if not any(wait in other.passed_waits for other in (run, *live))), None)

    for position, sample in enumerate(Sample(size, seed) for size in _SIZES for seed in (0, size + 1)):
        if position >= 2 * _SMALL_SIZES and not short and not hung:
            break
        lockstep, run = simulated(sample)
        if run.was_cut_short and unseen(run):
            lockstep, run = simulated(replace(sample, patient=True))
            if run.was_cut_short and (late := unseen(run)):
                hint = "shorten the loop before it, or write that loop with T.Pipelined and T.copy"
                raise UnsupportedError("too many steps come before this wait to check it", late.loc, hint)
        if not run.blocked:
            live.append(run)
            blocked = blocked or lockstep.blocked
            short = {loop for loop in short if run.trips.get(loop, 0) < enough}
        elif position < 2 * _SMALL_SIZES or short:
            hung.append(run)
        hung = [stuck for stuck in hung if not any(other.goes_beyond(stuck) for other in live)]
        if not run.sampled:
            break
    if hung and (wait := hung[0].blocked):
        hint = "check each barrier's arrive count and each wait's parity; roles must be chosen by thread index alone"
        raise UnsupportedError("this wait cannot be shown to end", wait.loc, hint)
    return [run.sample for run in live], blocked


def _reordered(kernel: Kernel, context: Context, samples: list[Sample], blocked: Stmt) -> Block:
    for _ in range(_MOST_PEELED + 1):
        threads, bones = Threads(kernel, whole_scope(kernel, context)), skeleton(kernel.body)
        roles = _roles(bones, threads)
        scheduler = Scheduler(threads, {need for sample in samples for need in Run(kernel, bones, sample, roles).needs})
        try:
            body = scheduler.block(kernel.body)
        except Stuck as stuck:
            if not isinstance(stuck.loop, For) or any(isinstance(stmt, Jump) for stmt in visit.walk(stuck.loop.body)):
                break
            kernel = replace(kernel, body=tuple(_peeled(kernel.body, stuck.loop, stuck.last)))
            continue
        bones = skeleton(body)
        if late := next(filter(None, (_in_lockstep(kernel, bones, sample).blocked for sample in samples)), None):
            blocked = late
            break
        for loop in scheduler.fused:
            context.note("loop", "roles", "fused into one loop", "they wait for each other", loop.loc)
        context.note(
            "annotation", "barriers", "dropped", "the roles take turns, in the order of their waits", blocked.loc
        )
        return body
    raise UnsupportedError(
        "no order of the roles was found in which this wait follows the arrivals that it needs",
        blocked.loc,
        "give each role one loop with the same trip count, or write the loop with T.Pipelined and T.copy",
    )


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

"""Control flow. Each statement is a coroutine that returns how its lanes left it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tl2triton.errors import SanitizerError, located
from tl2triton.ir import visit
from tl2triton.ir.schedule import Copy, Expect, effective
from tl2triton.ir.stmt import Arrive, Block, ClusterSync, For, If, Jump, Parallel, Stmt, Store, Sync, Wait, While
from tl2triton.reference import waits
from tl2triton.reference.coroutines import Steps
from tl2triton.reference.lanes import AGENT, Lanes, Task, turns
from tl2triton.reference.machine import Machine
from tl2triton.reference.monitor import cite
from tl2triton.reference.operations import OPERATIONS, spread
from tl2triton.reference.scalars import Array

NEXT, CONTINUE, BREAK, RETURN = range(4)
"""How a lane leaves a statement. A coroutine returns one of these for each lane, or None if all go on to the next."""

SPIN_TRIPS = 64
"""A `While` lets others run this often, since it may be waiting for their writes."""


def run(machine: Machine, body: Block, lanes: Lanes) -> Steps:
    exits = np.zeros(lanes.count, np.int8)
    live = lanes.take()
    for stmt in _statements(machine, body):
        if not live.count:
            break
        if lanes.task.children and machine.launch.survey.needs_threads(stmt):
            yield from machine.scheduler.join(lanes.task, _threads(live))
        machine.begin(stmt, live)
        with located(stmt.loc):
            if type(stmt) in OPERATIONS:
                with machine.follower.following(machine, stmt, live) if machine.follower else nullcontext():
                    OPERATIONS[type(stmt)](machine, stmt, live)
            elif (left := (yield from _CONTROL[type(stmt)](machine, stmt, live))) is not None and left.any():
                exits[exits == NEXT] = left
                live = live.where(left == NEXT)
    return exits


def _threads(lanes: Lanes) -> frozenset[int]:
    return frozenset(lanes.threads.tolist())


def _jump(machine: Machine, stmt: Jump, lanes: Lanes) -> Steps:
    yield from ()
    return np.full(lanes.count, {"continue": CONTINUE, "break": BREAK, "return": RETURN}[stmt.kind])


def _if(machine: Machine, stmt: If, lanes: Lanes) -> Steps:
    taken = lanes.each(machine.value(stmt.condition, lanes).astype(bool))
    arms = [(body, chosen) for body, chosen in ((stmt.body, taken), (stmt.orelse, ~taken)) if body and chosen.any()]
    survey, exits = machine.launch.survey, np.zeros(lanes.count, np.int8)
    parts = not lanes.in_parallel and taken.any() and not taken.all()
    if not (parts and (survey.synchronises(stmt) or lanes.task.has_running_roles)):
        for body, chosen in arms:
            exits[chosen] = yield from run(machine, body, lanes.where(chosen))
        return exits

    def role(body: Block, members: Lanes, task: Task) -> Steps:
        return run(machine, body, replace(members, task=task))

    roles = []
    for body, chosen in arms:
        members = lanes.where(chosen)
        roles.append(machine.scheduler.fork(lanes.task, _threads(members), partial(role, body, members)))
    if survey.escapes(stmt):
        for task, (_, chosen) in zip(roles, arms, strict=True):
            yield from machine.scheduler.join(lanes.task, task.threads)
            exits[chosen] = task.result
    return exits


def _trip(machine: Machine, body: Block, lanes: Lanes, active: Array, exits: Array) -> Steps:
    """One trip of a loop for `lanes`, which are the `active` ones. Those that leave the loop get an exit."""
    left = yield from run(machine, body, lanes)
    exits[active] = np.where(left == CONTINUE, NEXT, left)


def _for(machine: Machine, stmt: For, lanes: Lanes) -> Steps:
    start, stop, step = (machine.integer(bound, lanes) for bound in (stmt.start, stmt.stop, stmt.step))
    if not step.all():
        raise SanitizerError(f"{cite(stmt.loc)}\n  the loop's step is 0")
    exits = np.zeros(lanes.count, np.int8)
    for trip in itertools.count():
        index = start + trip * step
        active = np.where(step > 0, index < stop, index > stop) & (exits == NEXT)
        if not active.any():
            break
        scope = lanes.take()
        scope.values[stmt.var] = index.astype(stmt.var.dtype.numpy)
        yield from _trip(machine, stmt.body, scope.where(active), active, exits)
    return np.where(exits == RETURN, RETURN, NEXT)


def _while(machine: Machine, stmt: While, lanes: Lanes) -> Steps:
    exits = np.zeros(lanes.count, np.int8)
    for trip in itertools.count(1):
        active = exits == NEXT
        if active.any():
            asking = lanes.where(active)
            yield from machine.scheduler.join(lanes.task, _threads(asking) if lanes.task.children else frozenset())
            machine.begin(stmt, asking)
            exits[active] = np.where(machine.value(stmt.condition, asking), NEXT, BREAK)
            active = exits == NEXT
        if not active.any():
            break
        yield from _trip(machine, stmt.body, lanes.where(active), active, exits)
        if trip % SPIN_TRIPS == 0:
            yield stmt
    return np.where(exits == RETURN, RETURN, NEXT)


def _parallel(machine: Machine, stmt: Parallel, lanes: Lanes) -> Steps:
    limits = [machine.integer(extent, lanes) for extent in stmt.extents]
    extents = [max(int(limit.max()), 0) for limit in limits]
    count = math.prod(extents)
    if not count:
        return None
    if stmt.per_thread or lanes.in_parallel:
        origin = np.repeat(np.arange(lanes.count), count)
    elif layout := machine.launch.survey.owner(stmt):
        origin = np.resize(machine.integer(layout.thread, spread(lanes, layout.axes, extents)), count) % lanes.count
    else:
        origin = np.arange(count) % lanes.count
    points = spread(lanes, stmt.axes, extents, origin)
    if not (stmt.per_thread or lanes.in_parallel):
        points.values[AGENT] = np.arange(count)
    points.in_parallel = True
    inside = np.ones(points.count, bool)
    for axis, limit in zip(stmt.axes, limits, strict=True):
        inside &= points[axis] < lanes.each(limit)[origin]
    points = points.where(inside)
    for turn in turns(points.threads) if machine.launch.survey.takes_turns(stmt) else (None,):
        yield from run(machine, stmt.body, points.take(turn))
    return None


def _copy(machine: Machine, stmt: Copy, lanes: Lanes) -> Steps:
    """A TMA load, whose bytes its mbarrier counts."""
    is_gather = sum(isinstance(inner, Store) for inner in visit.walk(stmt.body)) > 1
    for barrier, members in waits.mbarriers(machine, stmt, lanes):
        before = lanes.task.stored_bits
        yield from run(machine, stmt.body, members)
        machine.monitor.release(lanes.task.actor, barrier)
        if late := barrier.receive((lanes.task.stored_bits - before) // 8, is_gather):
            raise SanitizerError(f"{cite(stmt.loc)}\n  a phase of {barrier.name} ends before this copy: {late}")


def _statements(machine: Machine, body: Block) -> Iterator[Stmt]:
    for stmt in body:
        counts_bytes = isinstance(stmt, Expect) or (isinstance(stmt, Copy) and stmt.barrier is not None)
        yield from (stmt,) if counts_bytes and machine.monitor.checks_barriers else effective((stmt,))


_CONTROL: dict[type, Callable[[Machine, Any, Lanes], Steps]] = {
    If: _if,
    For: _for,
    While: _while,
    Parallel: _parallel,
    Jump: _jump,
    Copy: _copy,
    Sync: waits.sync,
    ClusterSync: waits.sync_cluster,
    Expect: waits.expect,
    Arrive: waits.arrive,
    Wait: waits.wait,
}

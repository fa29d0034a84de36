"""The statements that arrive and wait at barriers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from tl2triton.errors import SanitizerError
from tl2triton.ir.schedule import Copy, Expect
from tl2triton.ir.stmt import Arrive, ClusterSync, Sync, Wait
from tl2triton.reference.barriers import Barrier
from tl2triton.reference.coroutines import Steps
from tl2triton.reference.lanes import Lanes
from tl2triton.reference.machine import Machine
from tl2triton.reference.monitor import cite


def sync(machine: Machine, stmt: Sync, lanes: Lanes) -> Steps:
    if stmt.scope == "grid":
        yield from _sync_grid(machine, stmt, lanes)
        return
    # A barrier without a name is reached in lockstep, so its arrivals are complete at once.
    names = np.full(lanes.count, -1) if stmt.name is None else lanes.each(machine.integer(stmt.name, lanes))
    count = 1 if stmt.name is None else stmt.count or machine.launch.kernel.threads
    goals = {}
    for name in np.unique(names).tolist():
        barrier = machine.barriers.setdefault(name, Barrier(f"barrier {name}", count))
        if barrier.arrived and barrier.count != count and machine.monitor.checks_barriers:
            lines = [cite(stmt.loc), f"deadlock: this counts {count} threads, and others differ", barrier.state()]
            raise SanitizerError("\n".join(lines).replace("\n", "\n  "))
        barrier.count = count
        barrier.arrive(len(np.unique(lanes.threads[names == name])), stmt)
        machine.monitor.release(lanes.task.actor, barrier)
        goals[barrier] = barrier.phases + bool(barrier.arrived)
    for barrier, goal in goals.items() if stmt.wait else ():
        lanes.task.awaits = barrier.state
        while barrier.phases < goal:
            yield stmt
        machine.monitor.acquire(lanes.task.actor, barrier)


def _sync_grid(machine: Machine, stmt: Sync, lanes: Lanes) -> Steps:
    launch = machine.launch
    goal = (launch.grid_arrivals // launch.blocks + 1) * launch.blocks
    launch.grid_arrivals += 1
    if launch.grid_arrivals == goal:
        machine.monitor.grid_barrier()
    lanes.task.awaits = lambda: f"{launch.grid_arrivals % launch.blocks} of {launch.blocks} blocks have arrived"
    while launch.grid_arrivals < goal:
        yield stmt


def sync_cluster(machine: Machine, stmt: ClusterSync, lanes: Lanes) -> Steps:
    launch, threads = machine.launch, np.unique(lanes.threads)
    fresh = Barrier("the cluster's barrier", math.prod(launch.kernel.cluster) * launch.kernel.threads)
    barrier = launch.cluster_barriers.setdefault(machine.member(0), fresh)
    if stmt.arrives:
        if not stmt.relaxed:
            machine.monitor.release(lanes.task.actor, (barrier, barrier.phases))
        machine.cluster_phases[threads] = barrier.phases + 1
        barrier.arrive(len(threads), stmt)
    if stmt.waits:
        goal, lanes.task.awaits = int(machine.cluster_phases[threads].max()), barrier.state
        while barrier.phases < goal:
            yield stmt
        machine.monitor.acquire(lanes.task.actor, (barrier, goal - 1))


def mbarriers(
    machine: Machine, stmt: Arrive | Wait | Expect | Copy, lanes: Lanes, home: Machine | None = None
) -> Iterator[tuple[Barrier, Lanes]]:
    """Each mbarrier that the statement names, and the lanes that name it."""
    assert stmt.barrier is not None and stmt.index is not None
    slots, counts, name = lanes.each(machine.integer(stmt.index, lanes)), stmt.barrier.arrive_counts, stmt.barrier.name
    if slots.min() < 0 or slots.max() >= len(counts):
        raise SanitizerError(f"{cite(stmt.loc)}\n  the index is out of range: {name} has {len(counts)} barriers")
    for slot in np.unique(slots).tolist():
        fresh = Barrier(f"{name}[{slot}]", counts[slot])
        yield (home or machine).barriers.setdefault((stmt.barrier, slot), fresh), lanes.where(slots == slot)


def expect(machine: Machine, stmt: Expect, lanes: Lanes) -> Steps:
    yield from ()
    for barrier, members in mbarriers(machine, stmt, lanes):
        _state_bytes(machine, stmt, barrier, members)


def _state_bytes(machine: Machine, stmt: Arrive | Expect, barrier: Barrier, lanes: Lanes) -> None:
    if stmt.bytes is not None and machine.monitor.checks_barriers:
        barrier.expect(int(lanes.each(machine.integer(stmt.bytes, lanes)).sum()), stmt)


def arrive(machine: Machine, stmt: Arrive, lanes: Lanes) -> Steps:
    yield from ()
    lanes = lanes.take(np.arange(1)) if stmt.elected else lanes
    for home, arriving in [(machine, lanes)] if stmt.block is None else machine.neighbours(stmt, stmt.block, lanes):
        for barrier, members in mbarriers(machine, stmt, arriving, home):
            _state_bytes(machine, stmt, barrier, members)
            barrier.arrive(members.count, stmt)
            machine.monitor.release(lanes.task.actor, barrier)


def wait(machine: Machine, stmt: Wait, lanes: Lanes) -> Steps:
    wanted = [
        (barrier, parity)
        for barrier, members in mbarriers(machine, stmt, lanes)
        for parity in np.unique(machine.integer(stmt.parity, members) & 1).tolist()
    ]
    for barrier, parity in wanted:
        lanes.task.awaits = partial(_awaited_phase, barrier, parity)
        while barrier.phases % 2 == parity:
            yield stmt
        barrier.unseen = None
        machine.monitor.acquire(lanes.task.actor, barrier)


def _awaited_phase(barrier: Barrier, parity: int) -> str:
    return f"for the end of a phase of parity {parity}\n{barrier.state()}"

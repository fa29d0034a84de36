"""Evaluation with checks: races, reads of unwritten memory, on-chip indices out of range, unwritten outputs.

Each element remembers its latest accesses. Two accesses, one of which changes the element, race unless something
orders them:

- within a task, they are made by one agent, or by different statements. TileLang puts barriers between statements
  that touch shared memory, but none for global memory, so there the statements need one between them that may hold a
  barrier;
- between tasks, a chain of barriers or atomics leads from the first to the second, which vector clocks record.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TextIO

import numpy as np

from tl2triton.errors import Location, SanitizerError
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Space
from tl2triton.ir.printer import show
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import Arrive, Assume, ClusterSync, Fence, Stmt, Sync, Wait
from tl2triton.reference import evaluator
from tl2triton.reference.indices import LoadedIndices
from tl2triton.reference.lanes import AGENT, Lanes
from tl2triton.reference.machine import Call, TritonCaller
from tl2triton.reference.memory import Elements, unit_bits
from tl2triton.reference.monitor import Kind, Monitor, cite, finding
from tl2triton.reference.nans import Replay
from tl2triton.reference.scalars import Array, bits_of

SEVERAL = -1
"""The agent on record where more than one touched an element."""

_CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "read": ("write", "update"),
    "atomic read": ("write",),
    "write": ("write", "read", "update", "atomic read"),
    "update": ("write", "read"),
}
_VERBS = {"read": "read", "atomic read": "read", "write": "written", "update": "updated"}


def sanitize(
    program: Program,
    args: Sequence[Any],
    *,
    outputs: Collection[int] = (),
    triton_caller: TritonCaller | None = None,
    screen: TextIO | None = None,
) -> None:
    """Like `evaluate`, but raises SanitizerError at the first fault, and warns of what is defined but suspect.

    `outputs` are the positions of tensors that start unwritten and must be filled, besides `program.outputs`.
    `T.print` writes to `screen`, or else to the standard output.
    """
    sanitizer = Sanitizer(program, outputs, screen)
    call = evaluator.bind(program, args, sanitizer, triton_caller)
    if (indices := LoadedIndices(program)).followed:
        call.follower = indices
    replay = Replay(program, sanitizer.outputs, call)
    sanitizer.check(call)
    replay.report_nans()


@dataclass(frozen=True)
class Event:
    """Where an actor is. Statements that may run at once share a `step`; a barrier may lie between two `epoch`s."""

    actor: Any
    stmt: Stmt
    outer: Stmt
    step: int = 0
    epoch: int = 0


@dataclass
class Record:
    """For each unit of a buffer, the number of an event (0 for none) and the agent in it."""

    events: Array
    agents: Array


@dataclass
class Shadow:
    """The history of one buffer. Beside the latest access of each kind, it keeps the latest by another actor."""

    written: Array
    latest: dict[Kind, Record] = field(default_factory=dict)
    earlier: dict[Kind, Record] = field(default_factory=dict)

    def record(self) -> Record:
        return Record(np.zeros(len(self.written), np.int32), np.zeros(len(self.written), np.int32))


class Sanitizer(Monitor):
    checks_barriers = True

    def __init__(self, program: Program, outputs: Collection[int] = (), screen: TextIO | None = None) -> None:
        self.program = program
        positions = dict.fromkeys((*program.outputs, *outputs))
        self.outputs = [param for at in positions if isinstance(param := program.params[at], Buffer)]
        self.screen = screen
        self.changed = visit.written(stmt for kernel in program.kernels for stmt in kernel.body)
        self.unit_bits = unit_bits(program)
        """A buffer is tracked in units of the narrowest type that it is viewed as."""
        self.shadows: dict[Hashable, dict[Buffer, Shadow]] = defaultdict(dict)
        self.events: list[Event] = [Event(None, Fence(), Fence())]
        self.positions: dict[Hashable, Event] = {}
        self.clocks: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self.settled = 1
        """Events before this one are ordered before everything that follows."""
        self.may_hold_barrier = cache(_may_hold_barrier)

    def run(self, args: Sequence[Any], triton_caller: TritonCaller | None = None) -> None:
        self.check(evaluator.bind(self.program, args, self, triton_caller))

    def check(self, call: Call) -> None:
        evaluator.execute(self.program, call)
        if all(buffer.space is not Space.POINTER for buffer in self.changed):
            for output in self.outputs:
                self._check_filled(output, call)

    def begin(self, stmt: Stmt, lanes: Lanes) -> None:
        actor = lanes.task.actor
        last = self.positions.get(actor) or Event(actor, stmt, stmt)
        if lanes.in_parallel:
            self.positions[actor] = replace(last, stmt=stmt)
        else:
            barrier = self.may_hold_barrier(last.outer) or self.may_hold_barrier(stmt)
            self.positions[actor] = Event(actor, stmt, stmt, last.step + 1, last.epoch + barrier)

    def out_of_range(self, elements: Elements, inside: Array, lanes: Lanes) -> None:
        if elements.buffer.on_chip:
            element = elements.describe(int(inside.argmin()))
            raise self._fault(lanes, f"{element} is out of range: the shape is {elements.buffer.dims}")

    def broken(self, promise: Assume) -> None:
        raise _error(promise.loc, f"the assumption {show(promise.condition)} is false")

    def write(self, text: str) -> None:
        print(text, end="", file=self.screen)

    def release(self, actor: Hashable, signal: Hashable) -> None:
        self._merge(signal, {**self.clocks[actor], actor: len(self.events)})

    def acquire(self, actor: Hashable, signal: Hashable) -> None:
        self._merge(actor, self.clocks[signal])

    def grid_barrier(self) -> None:
        self.settled = len(self.events)
        self.clocks.clear()

    def block_ended(self, block: tuple[int, ...]) -> None:
        self.shadows.pop(block, None)

    def access(self, kind: Kind, elements: Elements, lanes: Lanes, values: Array | None = None) -> None:
        root = elements.buffer.root
        starts_unwritten = root in self.outputs or (root.on_chip and not (root.space is Space.LOCAL and not root.shape))
        if root.space is Space.POINTER or not (starts_unwritten or root in self.changed):
            return
        shadow = self._shadow(root, elements.memory, elements.block)
        width = elements.buffer.dtype.bits // self.unit_bits[root]
        units = lanes.each(elements.offsets)[:, None] * width + np.arange(width)
        if root.space is not Space.LOCAL:
            self._check_races(kind, elements, lanes, values, shadow, units)
        if values is not None:
            shadow.written[units] = True
        elif starts_unwritten and not (written := shadow.written[units].all(1)).all():
            element = elements.describe(int(written.argmin()))
            raise self._fault(lanes, f"{element} is read before anything has written it (uninitialised memory)")

    def _merge(self, holder: Hashable, times: dict[Hashable, int]) -> None:
        clock = self.clocks[holder]
        clock.update({actor: time for actor, time in times.items() if time > clock.get(actor, 0)})

    def _shadow(self, root: Buffer, memory: Array, block: Hashable) -> Shadow:
        shadows = self.shadows[block]
        if root not in shadows:
            shadows[root] = Shadow(np.zeros(len(memory) * 8 // self.unit_bits[root], bool))
        return shadows[root]

    def _check_races(
        self, kind: Kind, elements: Elements, lanes: Lanes, values: Array | None, shadow: Shadow, units: Array
    ) -> None:
        now = self.positions[lanes.task.actor]
        self.events.append(now)
        agents = np.broadcast_to(lanes.each(lanes[AGENT])[:, None], units.shape)
        # A fragment outside T.Parallel is held by every thread alike, and a tile operation reads before it writes.
        if not lanes.in_parallel and (elements.buffer.space is Space.FRAGMENT or visit.tiles(now.stmt)):
            agents = np.full(units.shape, SEVERAL)
            distinct = np.zeros(units.shape, bool)
        else:
            distinct = np.ones(units.shape, bool)
        effective = np.ones(units.shape, bool)
        if kind == "write":
            assert values is not None
            bits = lanes.each(bits_of(values))
            self._check_agreement(elements, lanes, bits)
            effective = (bits != bits_of(elements.read()))[:, None] & effective
        for other in _CONFLICTS[kind]:
            for record in filter(None, (shadow.latest.get(other), shadow.earlier.get(other))):
                events, holders = record.events[units], record.agents[units]
                # Agents that stored one value together each see their own store.
                apart = distinct & (holders != agents) & ((holders != SEVERAL) | (other != "write"))
                for number in np.unique(events[effective & (events >= self.settled)]).tolist():
                    racing = effective & (events == number) & self._unordered(number, now, elements.buffer, apart)
                    if racing.any():
                        lane = int(racing.any(1).argmax())
                        holder = int(holders[lane][racing[lane]][0])
                        raise self._race(elements, lane, (other, self.events[number], holder), (kind, now, lanes))
        self._remember(kind, shadow, units.ravel(), agents.ravel(), elements.buffer)

    def _check_agreement(self, elements: Elements, lanes: Lanes, bits: Array) -> None:
        """Lanes that write one element in one statement must write one value."""
        offsets = lanes.each(elements.offsets)
        order = np.argsort(offsets, kind="stable")
        clash = (np.diff(offsets[order]) == 0) & (bits[order][1:] != bits[order][:-1])
        if clash.any():
            first, second = order[clash.argmax() :][:2]
            now = self.positions[lanes.task.actor]
            earlier = ("write", now, int(lanes.each(lanes[AGENT])[first]))
            raise self._race(elements, int(second), earlier, ("write", now, lanes))

    def _unordered(self, number: int, now: Event, buffer: Buffer, apart: Array) -> Array | bool:
        then = self.events[number]
        if then.actor != now.actor:
            return number >= self.clocks[now.actor].get(then.actor, 0)
        return apart & _simultaneous(then, now, buffer)

    def _remember(self, kind: Kind, shadow: Shadow, units: Array, agents: Array, buffer: Buffer) -> None:
        if kind not in shadow.latest:
            shadow.latest[kind] = shadow.record()
        latest, now = shadow.latest[kind], self.events[-1]
        events, holders = latest.events[units], latest.agents[units]
        company = np.zeros(len(units), bool)
        for number in np.unique(events[events >= self.settled]).tolist():
            then, chosen = self.events[number], events == number
            if then.actor == now.actor:
                company |= chosen & (holders != agents) & _simultaneous(then, now, buffer)
            elif kind != "write":
                if kind not in shadow.earlier:
                    shadow.earlier[kind] = shadow.record()
                shadow.earlier[kind].events[units[chosen]] = number
                shadow.earlier[kind].agents[units[chosen]] = holders[chosen]
        latest.events[units], latest.agents[units] = len(self.events) - 1, agents
        latest.agents[units[company | (latest.agents[units] != agents)]] = SEVERAL

    def _check_filled(self, output: Buffer, call: Call) -> None:
        shape, strides = call.geometry(output)
        if not math.prod(shape):
            return
        written = self._shadow(output, call.memory[output], None).written
        width = output.dtype.bits // self.unit_bits[output]
        steps = [stride * width for stride in strides]
        filled = np.lib.stride_tricks.as_strided(written, (*shape, width), (*steps, 1)).all(-1)
        if not filled.all():
            first = ", ".join(map(str, np.unravel_index(filled.argmin(), shape)))
            body = (stmt for kernel in self.program.kernels for stmt in visit.walk(kernel.body))
            writers = [s for s in body if (target := visit.target_of(s)) and target.buffer.root is output]
            raise _error(
                output.loc or self.program.loc,
                f"the output {output.name} is left partly unwritten: {filled.size - filled.sum()} of {filled.size} "
                f"elements, first {output.name}[{first}]",
                *dict.fromkeys(f"it is written at {cite(stmt.loc)}" for stmt in writers),
            )

    def _fault(self, lanes: Lanes, message: str) -> SanitizerError:
        return _error(self.positions[lanes.task.actor].stmt.loc, message, f"in block {lanes.task.block}")

    def _race(
        self, elements: Elements, lane: int, earlier: tuple[Any, Event, int], later: tuple[Any, Event, Lanes]
    ) -> SanitizerError:
        (_, then, _), (kind, now, lanes) = earlier, later
        parties = "T.Parallel iterations" if lanes.in_parallel and then.actor == now.actor else "threads"
        if then.actor[0] != now.actor[0]:
            parties = "blocks"
        sides = (earlier, (kind, now, int(lanes.each(lanes[AGENT])[lane])))
        lines = [f"{_VERBS[kind]} by {_who(event, agent)} at {cite(event.stmt.loc)}" for kind, event, agent in sides]
        return _error(now.stmt.loc, f"race between {parties} on {elements.describe(lane)}", *lines)


def _simultaneous(then: Event, now: Event, buffer: Buffer) -> bool:
    return then.step == now.step if buffer.on_chip else then.epoch == now.epoch


def _may_hold_barrier(stmt: Stmt) -> bool:
    shares = any(load.buffer.space is Space.SHARED for node in visit.expressions(stmt) for load in node.loads)
    meets = isinstance(stmt, Sync | ClusterSync | Wait | Arrive | Fence) or visit.is_collective(stmt)
    return shares or meets or visit.is_tile_operation(stmt)


def _who(event: Event, agent: int) -> str:
    noun = "iteration" if event.outer is not event.stmt else "thread"
    whole = agent == SEVERAL or visit.tiles(event.stmt)
    return f"{f'{noun}s' if whole else f'{noun} {agent}'} of block {event.actor[0]}"


def _error(loc: Location | None, message: str, *details: str) -> SanitizerError:
    return SanitizerError(finding(loc, message, *details))

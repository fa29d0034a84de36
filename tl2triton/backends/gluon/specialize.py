"""Divides a block into a producer, which loads tiles, and consumers, which are the program's own threads.

The producer is a slice of the program: its copies to shared memory, and the control flow that leads to them. Both sides
therefore meet the same fills in the same order. A consumer holds a slot only while it may still use it, and so never
at the next `Acquire` of that channel. Each fill thus finds an empty slot once the consumers have come to it, and no
wait can last for ever.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tl2triton.backends.gluon.boxes import Box, find_box
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.fills import Foresight
from tl2triton.backends.gluon.prefetch import is_in_words, source_of
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sites import extents_of, values_at
from tl2triton.backends.gluon.stmts import Acquire, Channel, Fill, Plan, Release
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, inner_scopes
from tl2triton.ir.dtypes import INT32, UINT64
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Assume, Block, For, If, Intrinsic, Let, Parallel, Stmt, Store, Sync, While
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import allocate, whole_scope
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

_MOST_STAGES = 8
_MOST_CHANNELS = 16
_SMALL_BYTES = 1 << 10


@dataclass(frozen=True, eq=False)
class _Load:
    """A copy that the producer can make, as it would. `run` is shared by the copies that stand side by side."""

    loop: Parallel
    buffer: Buffer
    box: Box | None
    run: object
    loops: tuple[For | While, ...]


def may_specialize(kernel: Kernel, context: Context) -> bool:
    """Whether a kernel has products for TMA to feed, and no schedule of its own."""
    stmts = list(visit.walk(kernel.body))
    is_scheduled = any(is_event(x) or (isinstance(x, Copy) and not x.awaited) for x in stmts)
    spans_grid = any(isinstance(x, Sync) and x.scope == "grid" for x in stmts)
    is_plain = not kernel.is_clustered and not any(map(visit.takes_addresses, stmts))
    is_free = is_plain and context.options.schedule == "auto" and context.facts.target.has_wgmma
    return is_free and has_product(kernel.body) and not (is_scheduled or spans_grid)


def specialize(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Returns the consumers' program. The producer's goes into the plan."""
    for call in (stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Intrinsic) and stmt.op.varies):
        raise Inexpressible("its threads run instructions of their own beside its products", call.loc)
    foresight = Foresight(kernel, context)
    scope = whole_scope(kernel, context)
    loads = dict(_Finder(kernel, context, foresight).block(kernel.body, scope, ()))
    channels = _channels(list(loads.values()), scope)
    if not 0 < len(channels) <= _MOST_CHANNELS:
        raise Inexpressible(f"it has {'too many' if channels else 'no'} loads that another warp can make", kernel.loc)
    channel_of = {buffer: channel for channel in channels for buffer in channel.buffers}
    threads = WARP_GROUP if any(channel.by_threads for channel in channels) else WARP
    for load in loads.values():
        if load.box:
            plan.add_box(load.loop, load.box, np.ones(threads, bool))

    def divided(body: Block) -> tuple[Block, Block]:
        ahead: list[Stmt] = []
        rest: list[Stmt] = []
        for run, stmts in itertools.groupby(body, lambda stmt: loads[stmt].run if stmt in loads else None):
            copies: dict[Channel, list[Stmt]] = defaultdict(list)
            for stmt in stmts:
                if run:
                    load = loads[stmt]
                    copy = Copy("tma" if load.box else "cp_async", (load.loop,), loc=stmt.loc)
                    copies[channel_of[load.buffer]].append(copy)
                    continue
                if foresight.is_early(stmt) and not isinstance(stmt, Parallel):
                    early = visit.map_expressions(stmt, lambda node: foresight.resolved(node, stmt))  # noqa: B023
                    parts = {id(block): divided(block) for block in visit.blocks(stmt)}
                    ahead.append(visit.map_blocks(early, lambda block: parts[id(block)][0]))  # noqa: B023
                    stmt = visit.map_blocks(stmt, lambda block: parts[id(block)][1])  # noqa: B023
                rest.append(stmt)
            ahead += (Fill(channel, tuple(body), loc=body[0].loc) for channel, body in copies.items())
            rest += (Acquire(channel, loc=body[0].loc) for channel, body in copies.items())
        return tuple(ahead), tuple(rest)

    ahead, rest = divided(kernel.body)
    for channel in channels:
        if _is_live(rest, channel, False):
            # Some path uses the buffer before it is filled, so the consumers start with a slot.
            channel.is_refilled, channel.fills = True, channel.fills + 1
            ahead, rest = (Fill(channel, (), loc=kernel.loc), *ahead), (Acquire(channel, loc=kernel.loc), *rest)
        rest = _with_releases(rest, channel, False) if channel.is_refilled else rest
    plan.stages = dict.fromkeys(channels, 1)
    plan.producer = replace(kernel, threads=threads, thread=Var("helper"), body=_needed(ahead), layouts=(), owners={})
    return replace(kernel, body=rest)


class _Finder:
    def __init__(self, kernel: Kernel, context: Context, foresight: Foresight) -> None:
        self.kernel, self.context, self.foresight = kernel, context, foresight
        self.read = visit.read(kernel.body)
        self.is_straight = not any(isinstance(x, For | While) and has_product(x.body) for x in visit.walk(kernel.body))

    def block(self, body: Block, scope: Scope, loops: tuple[For | While, ...]) -> Iterator[tuple[Stmt, _Load]]:
        run: dict[Stmt, _Load] = {}
        for stmt in body:
            if load := self._load(stmt, scope, loops, next((x.run for x in run.values()), object())):
                run[stmt] = load
                continue
            yield from _whole(run)
            run = {}
            if isinstance(stmt, Assume):
                scope = scope.assuming(stmt.condition)
            elif isinstance(stmt, If | For | While):
                around = loops if isinstance(stmt, If) else (*loops, stmt)
                for inner, known in zip(visit.blocks(stmt), inner_scopes(stmt, scope), strict=False):
                    yield from self.block(inner, known, around)
        yield from _whole(run)

    def _load(self, stmt: Stmt, scope: Scope, loops: tuple[For | While, ...], run: object) -> _Load | None:
        store = self.foresight.fill_of(stmt)
        if not store or store.target.buffer not in self.read:
            return None
        assert isinstance(stmt, Parallel)
        loop, source = replace(stmt, body=(store,), layout=None), source_of(store.value)
        assert source
        box = find_box(loop, self.kernel, scope, self.context)
        sizes = {axis: n for axis, n in zip(loop.axes, extents_of(loop), strict=True) if n > 1}
        is_worth_it = loops or (self.is_straight and store.target.buffer.nbytes > _SMALL_BYTES)
        by_threads = is_worth_it and sizes and is_in_words(source, sizes, scope)
        by_threads = by_threads and not self.kernel.safe_value(source.buffer)
        return _Load(loop, store.target.buffer, box, run, loops) if box or by_threads else None


def _whole(run: dict[Stmt, _Load]) -> Iterator[tuple[Stmt, _Load]]:
    """The copies of a run that, together, write each element of their buffer once. Any other ends the run."""
    places: dict[Buffer, list[np.ndarray]] = defaultdict(list)
    for load in run.values():
        extents, target = extents_of(load.loop), visit.target_of(load.loop.body[0])
        assert target
        values = dict(zip(load.loop.axes, np.indices(extents).reshape(len(extents), -1), strict=True))
        found = values_at(build.flatten(target.indices, build.row_major(load.buffer.shape)), dict(values))
        places[load.buffer].append(np.broadcast_to(-1 if found is None else found, math.prod(extents)))
    whole = {x for x, parts in places.items() if np.array_equal(np.sort(np.concatenate(parts)), np.arange(x.count))}
    groups = [list(pairs) for _, pairs in itertools.groupby(run.items(), lambda pair: pair[1].buffer in whole)]
    for group in groups:
        own = {load.buffer for _, load in group} - {
            x.buffer for other in groups if other is not group for _, x in other
        }
        if all(load.buffer in whole & own for _, load in group):
            key = object()
            yield from ((stmt, replace(load, run=key)) for stmt, load in group)


def _channels(loads: list[_Load], scope: Scope) -> list[Channel]:
    """Buffers that are always filled side by side, and by the same means, have one channel."""
    own: dict[Buffer, list[_Load]] = defaultdict(list)
    for load in loads:
        own[load.buffer].append(load)
    groups: dict[object, list[Buffer]] = defaultdict(list)
    for buffer, fills in own.items():
        groups[frozenset(load.run for load in fills), not all(load.box for load in fills)].append(buffer)
    around = {loop for load in loads for loop in load.loops[:-1]}

    def steps(load: _Load) -> int:
        """A loop round another that loads tiles takes long enough to load its own in."""
        if not load.loops or load.loops[-1] in around:
            return 1
        return math.prod(map(trips, load.loops))

    def trips(loop: For | While) -> int:
        return max(scope.bounds(trip_count(loop))[1], 1) if isinstance(loop, For) else _MOST_STAGES + 1

    channels = []
    for buffers in groups.values():
        fills, name = own[buffers[0]], buffers[0].name
        slot, phase = (allocate(f"{name}_{what}", INT32, (), Space.LOCAL, buffers[0]) for what in ("slot", "phase"))
        most = min(sum({load.run: steps(load) for load in fills}.values()), _MOST_STAGES)
        most = most if any(steps(load) > 1 for load in fills) or not any(load.loops for load in fills) else 1
        barriers = allocate(f"{name}_barriers", UINT64, (2 * most,), Space.BARRIER, buffers[0])
        is_refilled = len({load.run for load in fills}) > 1 or bool(fills[0].loops)
        by_threads = not all(load.box for load in fills)
        count = sum({load.run: math.prod(map(trips, load.loops)) for load in fills}.values())
        channels.append(Channel(tuple(buffers), barriers, slot, phase, by_threads, is_refilled, most, count))
    return channels


def _acquires(stmt: Stmt, channel: Channel) -> bool:
    return any(isinstance(inner, Acquire) and inner.channel is channel for inner in visit.walk((stmt,)))


def _is_live(body: Block, channel: Channel, live: bool) -> bool:
    """Whether some path from the start of a block uses the slot that is held there."""
    for stmt in reversed(body):
        if not _acquires(stmt, channel):
            live = live or not set(channel.buffers).isdisjoint(visit.buffers((stmt,)))
        elif isinstance(stmt, Acquire):
            live = False
        else:
            tests = any(load.buffer in channel.buffers for load in visit.loads_of(stmt))
            inside = any(_is_live(arm, channel, live) for arm in visit.blocks(stmt))
            live = tests or inside or (live and not isinstance(stmt, If))
    return live


def _with_releases(body: Block, channel: Channel, live: bool) -> Block:
    """Releases the slot on each edge after which nothing uses it. Those inside other statements wait for their end."""
    out: list[Stmt] = []
    for stmt in reversed(body):
        before, release = _is_live((stmt,), channel, live), Release(channel, loc=stmt.loc)
        held = before or isinstance(stmt, Acquire) and stmt.channel is channel
        if visit.blocks(stmt) and _acquires(stmt, channel):
            end = live if isinstance(stmt, If) else before

            def arm(block: Block) -> Block:
                drops = before and not _is_live(block, channel, end)  # noqa: B023
                return (*[release] * drops, *_with_releases(block, channel, end))  # noqa: B023

            stmt, held = visit.map_blocks(stmt, arm), end
        out += [*[release] * (held and not live), stmt]
        live = before
    return tuple(reversed(out))


def _needed(body: Block) -> Block:
    """The fills, and what they depend on."""
    variables: set[Var] = set()
    cells: set[Buffer] = set()

    def use(nodes: tuple[Expr, ...]) -> None:
        variables.update(*(node.variables for node in nodes))
        cells.update(load.buffer for node in nodes for load in node.loads if load.buffer.space is Space.LOCAL)

    def kept(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, If | For | While):
                stmt = visit.map_blocks(stmt, kept)
                is_needed = any(not isinstance(x, Assume) for arm in visit.blocks(stmt) for x in arm)
            elif isinstance(stmt, Store):
                is_needed = stmt.target.buffer in cells
            else:
                is_needed = isinstance(stmt, Fill | Assume) or (isinstance(stmt, Let) and stmt.var in variables)
            if is_needed:
                for part in visit.walk((stmt,)) if isinstance(stmt, Fill) else (stmt,):
                    use(visit.expressions(part))
                yield stmt

    while True:
        count, result = len(variables) + len(cells), tuple(kept(body))
        if count == len(variables) + len(cells):
            return result

"""Runs the roles of a kernel as coroutines, which is right for any call.

The code is cut into segments at each wait. Each thread keeps the number of its next segment, and one loop sweeps over
the segments, running those that some threads are at. A sweep in which nothing moves is a deadlock, and is reported.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.printer import brief
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assert, Assume, Block, Collective, For, If, Let, Stmt, Store, Sync, While
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.canonicalize.jumps import remove_jumps, variable
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.counters import Counters, over_block
from tl2triton.passes.serialize.privacy import Privacy
from tl2triton.passes.serialize.skeleton import has_events, has_waits, is_event, is_wait

_END = -1
_WARP = 32
_ABSENT = 1 << 16
"""What a thread that is not yet at a segment adds to the count of those that are."""


class _Join(enum.IntEnum):
    """How a segment waits for the other threads that are bound to run it."""

    NONE = 0
    SOFT = 1
    """Until nothing else moves: it touches memory, where upstream may have put a barrier."""
    HARD = 2
    """It has a tile operation or a barrier."""


@dataclass(frozen=True)
class _Region:
    """The threads that a block of code is for."""

    guard: Expr
    mask: np.ndarray
    exact: bool
    """Whether all of them run it, if any does."""


@dataclass
class _Segment:
    number: int
    region: _Region
    wait: Stmt | None = None
    join: _Join = _Join.NONE
    body: list[Stmt] = field(default_factory=list)


def polling_loops(kernel: Kernel, context: Context) -> list[Stmt]:
    """The `while` loops with no wait that count nothing, and read what only other threads write."""
    if not any(isinstance(stmt, While) for stmt in visit.walk(kernel.body)):
        return []
    threads = Threads(kernel, whole_scope(kernel, context))

    def masked(body: Block, mask: np.ndarray) -> Iterator[tuple[Stmt, np.ndarray]]:
        for stmt in body:
            yield stmt, mask
            arms = threads.arms(stmt) if isinstance(stmt, If) else (mask,)
            for block, arm in zip(visit.blocks(stmt), arms, strict=False):
                yield from masked(block, mask & arm)

    placed = list(masked(kernel.body, threads.all))
    writes = [(x.buffer.root, mask) for stmt, mask in placed if (x := visit.target_of(stmt))]

    def polls(loop: While, mask: np.ndarray) -> bool:
        inner = list(visit.walk((loop,)))
        tested = {x.buffer for stmt in inner if isinstance(stmt, While | If) for x in stmt.condition.loads}
        stepped = {x.target.buffer for x in inner if isinstance(x, Store) and x.target in x.value.loads}
        read = {buffer for buffer in visit.read((loop,)) if buffer.space is not Space.LOCAL}
        return not tested & stepped and any(x in read and not (mask & others).any() for x, others in writes)

    loops = ((stmt, mask) for stmt, mask in placed if isinstance(stmt, While) and not has_waits(stmt))
    return [loop for loop, mask in loops if mask.any() and polls(loop, mask)]


def switch_roles(kernel: Kernel, context: Context) -> Kernel:
    """Afterwards there is no `Arrive`, `Wait`, named `Sync` or `Jump`."""
    return replace(kernel, body=_Machine(remove_jumps(kernel, context), context).body())


def _is_hard(stmt: Stmt) -> bool:
    if isinstance(stmt, Collective):
        return stmt.group * stmt.stride > _WARP
    return visit.is_tile_operation(stmt) or (isinstance(stmt, Sync) and stmt.name is None and stmt.scope != "warp")


class _Machine:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.polls = kernel, set(polling_loops(kernel, context))
        self.threads = Threads(kernel, whole_scope(kernel, context))
        self.is_portable = context.facts.target.backend == "portable"
        self.privacy, self.counters = Privacy(self.threads), Counters(kernel, self.threads.scope)
        self.changing = {buffer for buffer in visit.written(kernel.body) if buffer.space is not Space.LOCAL}
        splits = (stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, If) and self._blocks(stmt))
        self.roles = self.threads.classes(self.threads.possible(branch.condition) for branch in splits)
        self.next, self.moved, self.stalled = (
            variable("segment", INT32),
            variable("moved", BOOL),
            variable("stalled", BOOL),
        )
        self.segments: list[_Segment] = []
        self.cells: dict[Var, Load] = {}
        """Where each variable is kept that one segment binds and another uses."""
        everyone = _Region(build.TRUE, self.threads.all, True)
        self._go(self._block(kernel.body, self._segment(everyone)), _END)

    # Cutting

    def _segment(self, region: _Region, wait: Stmt | None = None) -> _Segment:
        self.segments.append(_Segment(len(self.segments), region, wait))
        return self.segments[-1]

    def _go(self, segment: _Segment, target: build.Operand) -> None:
        segment.body.append(Store(self.next, build.as_expr(target)))

    def _after(self, ends: Sequence[_Segment], region: _Region, wait: Stmt | None = None) -> _Segment:
        segment = self._segment(region, wait)
        for end in ends:
            self._go(end, segment.number)
        return segment

    def _blocks(self, stmt: Stmt) -> bool:
        return any(is_wait(inner) or inner in self.polls for inner in visit.walk((stmt,)))

    def _join(self, body: Block) -> _Join:
        inner = list(visit.walk(body))
        if any(map(_is_hard, inner)):
            return _Join.HARD
        shares = any(isinstance(stmt, Collective) or (isinstance(stmt, Sync) and not is_event(stmt)) for stmt in inner)
        return _Join(shares or any(buffer.root in self.changing for buffer in visit.buffers(body)))

    def _block(self, body: Block, segment: _Segment) -> _Segment:
        """Adds statements, from a segment on. Gives the segment that they end in."""
        region = segment.region
        is_one_role = any(not (region.mask & ~role).any() for role in self.roles)
        for stmt in body:
            join = self._join((stmt,)) if region.exact else _Join.NONE
            # Threads must not be held for a statement that is not theirs, nor before an arrival that others need.
            holds_up = join > segment.join and not is_one_role
            if is_wait(stmt):
                segment.body += self.counters.arrival(stmt)
                segment = self._after([self._after([segment], region, stmt)], region)
            elif isinstance(stmt, If | For | While) and (self._blocks(stmt) or (holds_up and self._parts_ways(stmt))):
                tested = self._join(tuple(Let(Var("x"), node) for node in visit.expressions(stmt)))
                segment = self._joined(segment, tested if region.exact else _Join.NONE, not is_one_role)
                segment = self._branch(stmt, segment) if isinstance(stmt, If) else self._loop(stmt, segment)
            elif not isinstance(stmt, Assume):
                segment = self._joined(segment, join, holds_up)
                segment.body += visit.transform((stmt,), self.counters.lowered)
        return segment

    def _joined(self, segment: _Segment, join: _Join, afresh: bool) -> _Segment:
        if afresh and join > segment.join and segment.body:
            segment = self._after([segment], segment.region)
        segment.join = max(segment.join, join)
        return segment

    def _parts_ways(self, stmt: Stmt) -> bool:
        branches = (inner for inner in visit.walk((stmt,)) if isinstance(inner, If))
        return has_events(stmt) or any(not self.threads.possible(branch.condition).all() for branch in branches)

    def _branch(self, stmt: If, segment: _Segment) -> _Segment:
        region, (static, rest) = segment.region, self.privacy.parts(stmt)
        exact = region.exact and not self.privacy.differs(rest)
        guards = static, build.unary("not", static) if rest is build.TRUE else build.TRUE
        whole = exact and (rest is build.TRUE or static is build.TRUE)
        starts, ends = [], []
        for arm, guard, is_exact in zip(visit.blocks(stmt), guards, (exact, whole), strict=True):
            mask = region.mask & self.threads.possible(guard)
            start = self._segment(_Region(build.all_of((region.guard, guard)), mask, is_exact)) if arm else None
            starts.append(start)
            ends += [self._block(arm, start)] if start else []
        after = self._after(ends, region)
        self._go(segment, build.select(stmt.condition, *((start or after).number for start in starts)))
        return after

    def _loop(self, loop: For | While, segment: _Segment) -> _Segment:
        region, differs = segment.region, any(map(self.privacy.differs, visit.expressions(loop)))
        start = self._segment(replace(region, exact=region.exact and not differs))
        if isinstance(loop, For):
            goes_on, latch = self._counting(loop, segment, differs)
        else:
            goes_on, latch = loop.condition, []
        end = self._block(loop.body, start)
        if isinstance(loop, While) and end.region.exact:
            end = self._joined(end, self._join((Let(Var("x"), goes_on),)), True)
        end.body += latch
        after = self._segment(region)
        for source in (segment, end):
            self._go(source, build.select(goes_on, start.number, after.number))
        return after

    def _counting(self, loop: For, segment: _Segment, differs: bool) -> tuple[Expr, list[Stmt]]:
        """Starts a loop's index. Gives the test for another trip, and the statements that end one."""
        index, step, left = (variable(f"{loop.var.name}{n}", loop.var.dtype) for n in ("", "_step", "_left"))
        first = {index: loop.start, step: loop.step, left: trip_count(loop)}
        later = {index: build.add(index, step), left: build.sub(left, 1)}
        segment.body += (Store(x, build.cast(value, x.dtype), loc=loop.loc) for x, value in first.items())
        self.privacy.private.update((step.buffer, left.buffer, *([index.buffer] if differs else [])))
        self.cells[loop.var] = index
        return build.binary("gt", left, 0), [Store(x, build.cast(value, x.dtype)) for x, value in later.items()]

    # Putting together

    def body(self) -> Block:
        self._carry_variables()
        running, state = variable("running", BOOL), Var("state")
        busy = build.binary("ne", self.next, _END)
        is_left, has_moved = (build.binary("ne", build.binary("and", state, bit), 0) for bit in (1, 2))
        dead = build.all_of((is_left, build.unary("not", has_moved), self.stalled))
        sweep = (
            Store(self.moved, build.FALSE),
            *(stmt for segment in self.segments if segment.region.mask.any() for stmt in self._run(segment)),
            over_block("or", state, build.add(build.select(busy, 1, 0), build.select(self.moved, 2, 0)), self.kernel),
            If(dead, tuple(self._complaints())),
            Store(running, build.all_of((is_left, build.unary("not", dead)))),
            Store(self.stalled, build.unary("not", has_moved)),
        )
        body = Store(running, build.TRUE), While(running, sweep, loc=self.kernel.loc)
        return visit.transform(body, lambda stmt: stmt if stmt.loc else replace(stmt, loc=self.kernel.loc))

    def _is_at(self, segment: _Segment) -> Expr:
        return build.binary("eq", self.next, segment.number)

    def _complaints(self) -> Iterator[Stmt]:
        for segment in self.segments:
            if wait := segment.wait:
                # A path or a line in a GPU's code would tie the binary to one machine and one layout of the file.
                message = f"{wait.loc if self.is_portable else brief(wait)}: this wait never ends"
                yield Assert(build.unary("not", self._is_at(segment)), message, loc=wait.loc)
        yield Assert(build.FALSE, "the roles of this kernel wait for each other")

    def _carry_variables(self) -> None:
        """Recomputes a pure variable in each segment that uses it, and keeps the others in locals."""
        scope = self.threads.scope
        binders = {var: x for x in self.segments for stmt in visit.walk(x.body) for var in visit.bound_by(stmt)}
        for segment in self.segments:
            pure = {var for var in scope.definitions if binders.get(var, segment) is not segment}

            def recomputed(node: Expr, pure: set[Var] = pure) -> Expr:
                while found := {var: scope.definitions[var] for var in node.variables & pure}:
                    node = visit.substitute(node, found)
                return node

            segment.body = list(visit.transform(tuple(segment.body), lambda x: visit.map_expressions(x, recomputed)))
            segment.wait = segment.wait and visit.map_expressions(segment.wait, recomputed)
        for var, binder in binders.items():
            users = (x for x in self.segments if x is not binder)
            if any(var in visit.variables((*x.body, *filter(None, [x.wait]))) for x in users):
                self.cells[var] = variable(var.name, var.dtype)
                binder.body.append(Store(self.cells[var], var))
                self.privacy.private.update([self.cells[var].buffer] if var in self.privacy.private else [])

    def _run(self, segment: _Segment) -> Block:
        here, region = self._is_at(segment), segment.region
        if segment.wait:
            wait = visit.map_expressions(segment.wait, lambda node: visit.substitute(node, self.cells))
            passes = build.all_of((here, self.counters.passes(wait)))
            return (If(passes, (*segment.body, Store(self.moved, build.TRUE)), loc=wait.loc),)
        fresh = {var: Var(var.name, var.dtype) for var in self.cells if var in visit.variables(segment.body)}
        for stmt in visit.walk(segment.body):
            fresh = {var: new for var, new in fresh.items() if var not in visit.bound_by(stmt)}
        body = (*(Let(new, self.cells[var]) for var, new in fresh.items()), *visit.clone(tuple(segment.body), fresh))
        before: Block = ()
        if any(map(visit.is_tile_operation, visit.walk(body))):
            before, body = self._made_uniform(body, here)
        count = Var("present")
        missing = build.all_of((region.guard, build.binary("ne", self.next, _END))) if segment.join else build.FALSE
        if segment.join is _Join.SOFT:
            missing = build.all_of((missing, build.unary("not", self.stalled)))
        ready = build.all_of((build.binary("gt", count, 0), build.binary("lt", count, _ABSENT)))
        guard = region.guard if segment.join is _Join.HARD else build.all_of((region.guard, here))
        run = If(guard, (*body, Store(self.moved, build.TRUE)))
        return (
            over_block("add", count, build.select(here, 1, build.select(missing, _ABSENT, 0)), self.kernel),
            If(ready, (*before, run, *self.counters.totalled(body))),
        )

    def _made_uniform(self, body: Block, here: Expr) -> tuple[Block, Block]:
        """Tile operations need one value of what their threads agree on. Gives its broadcast, and the body using it."""
        used = (x for x in visit.buffers(body) if x.space is Space.LOCAL and x is not self.next.buffer)
        viewed = {buffer.base for buffer in visit.buffers(self.kernel.body)}
        agreed = [x for x in used if x.count == 1 and not x.base and x not in {*viewed, *self.privacy.private}]
        copies = {x: replace(x) for x in agreed if x in visit.read(body) and not self.counters.owns(x)}
        before: list[Stmt] = []
        after: list[Stmt] = []
        for buffer, copy in copies.items():
            cell, kept = (build.load(x, [0] * len(x.shape)) for x in (buffer, copy))
            wide = buffer.dtype if buffer.dtype.bits == 64 else FLOAT32 if buffer.dtype.is_float else INT32
            bits = Var(buffer.name, INT64 if wide.bits == 64 else INT32)
            value = build.select(
                here, build.reinterpret(build.cast(cell, wide), bits.dtype), build.const(0, bits.dtype)
            )
            shared = build.cast(build.reinterpret(bits, wide), cell.dtype)
            before += (over_block("or", bits, value, self.kernel), Store(kept, shared))
            after += [Store(cell, kept)] if buffer in visit.written(body) else []

        def copied(node: Expr) -> Expr:
            return Load(copies[node.buffer], node.indices) if isinstance(node, Load) and node.buffer in copies else node

        return tuple(before), (*visit.rewrite_block(body, copied), *after)

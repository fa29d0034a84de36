"""Interleaves the roles of a kernel, so that each wait comes after the arrivals that it needs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Expr, Op, Space, Var
from tl2triton.ir.stmt import Atomic, Block, Collective, For, If, Let, Stmt, Store, Wait, While
from tl2triton.passes.analysis.rewriting import allocate, inlined
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.serialize.simulate import Need
from tl2triton.passes.serialize.skeleton import Await, has_events

_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod", "ceildiv")


class Stuck(Exception):
    """No order was found. It may help to take the first iteration, or the `last`, out of `loop`."""

    def __init__(self, loop: Stmt | None, last: bool = False) -> None:
        self.loop, self.last = loop, last


@dataclass(frozen=True, eq=False)
class _Piece:
    """A statement taken out of the branches around it."""

    stmt: Stmt
    guards: tuple[Expr, ...]
    threads: np.ndarray
    """The threads for which it keeps its place among other pieces."""
    left: tuple[Expr, ...] = ()
    """The branches that a binding was taken out of. Its value is of use only inside them."""

    @cached_property
    def inside(self) -> frozenset[Stmt]:
        return frozenset(visit.walk((self.stmt,)))

    @cached_property
    def uses(self) -> set[Var]:
        return visit.variables((self.stmt,)).union(*(guard.variables for guard in self.guards))

    @cached_property
    def is_loop(self) -> bool:
        return isinstance(self.stmt, For | While) and has_events(self.stmt)

    def precedes(self, later: _Piece) -> bool:
        in_other_arm = any(build.unary("not", x) in (*later.guards, *later.left) for x in (*self.guards, *self.left))
        same_threads = not in_other_arm and bool((self.threads & later.threads).any())
        return same_threads or not later.uses.isdisjoint(visit.bound_by(self.stmt))


def _is_safe(node: Expr) -> bool:
    """Whether an expression can be evaluated where the program would not have."""
    if isinstance(node, Op) and node.name in _DIVISIONS and not build.as_int(node.args[1]):
        return False
    return all(load.buffer.space is Space.GLOBAL for load in node.loads) and all(map(_is_safe, node.operands))


def _only_if(guards: Sequence[Expr], value: Expr) -> Expr:
    return reduce(lambda inner, guard: build.select(guard, inner, build.const(0, value.dtype)), guards[::-1], value)


class Scheduler:
    """Orders the pieces of each block by their needs and by program order; loops that need each other are fused."""

    def __init__(self, threads: Threads, needs: Collection[Need]) -> None:
        self.threads, self.needs = threads, needs
        self.varies = Uniformity(threads.kernel)
        self.fused: list[Stmt] = []

    def block(self, body: Block, depth: int = 0) -> Block:
        return self._ordered(list(self._pieces(body, ())), depth)

    # Taking apart

    def _pieces(self, body: Block, guards: tuple[Expr, ...]) -> Iterator[_Piece]:
        mask = self.threads.possible(build.all_of(guards))
        for stmt in body:
            if isinstance(stmt, If) and (has_events(stmt) or self.threads.passing(stmt.condition) is not None):
                condition = stmt.condition
                if condition.loads:
                    condition = Var("taken", condition.dtype)
                    yield self._binding(Let(condition, stmt.condition, loc=stmt.loc), guards)
                yield from self._pieces(stmt.body, (*guards, condition))
                yield from self._pieces(stmt.orelse, (*guards, build.unary("not", condition)))
            elif isinstance(stmt, Let):
                yield self._binding(stmt, guards)
            elif isinstance(stmt, Atomic | Collective) and stmt.result and guards:
                fresh = Var(stmt.result.name, stmt.result.dtype)
                cell = build.load(allocate(fresh.name, fresh.dtype, (), Space.LOCAL, stmt), ())
                kept = (replace(stmt, result=fresh), Store(cell, fresh, loc=stmt.loc))
                yield _Piece(If(guards[-1], kept, loc=stmt.loc), guards[:-1], mask)
                yield _Piece(Let(stmt.result, cell, loc=stmt.loc), (), mask)
            else:
                yield _Piece(stmt, guards, mask)

    def _binding(self, let: Let, guards: tuple[Expr, ...]) -> _Piece:
        """A binding outside its branches, where every later piece sees it. One that all threads share stays so."""
        mask, left = self.threads.possible(build.all_of(guards)), guards
        if _is_safe(let.value):
            guards = ()
        elif mask.any() and self.threads.kernel.thread not in self.varies(let.value):
            guards = tuple(guard for guard in guards if self.threads.passing(guard) is None)
        return _Piece(replace(let, value=_only_if(guards, let.value)), (), mask & bool(let.value.loads), left)

    # Ordering

    def _ordered(self, pieces: list[_Piece], depth: int) -> Block:
        holder = {stmt: piece for piece in pieces for stmt in piece.inside}
        earlier = {piece: {other for other in pieces[:n] if other.precedes(piece)} for n, piece in enumerate(pieces)}
        needed: dict[_Piece, set[_Piece]] = {piece: set() for piece in pieces}
        lagging: set[tuple[_Piece, _Piece]] = set()
        for need in self.needs:
            source, sink = holder.get(need.arrival), holder.get(need.wait)
            if source and sink and source is not sink and need.shared >= depth:
                needed[sink].add(source)
                if need.ahead and need.shared == depth:
                    lagging.add((source, sink))
        done: set[_Piece] = set()
        out: list[_Piece] = []
        while heads := [piece for piece in pieces if piece not in done and earlier[piece] <= done]:
            ready = [piece for piece in heads if not piece.is_loop and needed[piece] <= done]
            # A role may arrive before it starts the copy that completes the barrier, so waits go as late as they can.
            ready = [piece for piece in ready if not isinstance(piece.stmt, Wait | Await)] or ready
            if ready:
                same_role = (piece for piece in ready if out and np.array_equal(piece.threads, out[-1].threads))
                group = [next(same_role, ready[0])]
                out += group
            else:
                group = self._next_loops(heads, {piece: needed[piece] - done for piece in heads}, lagging)
                out += self._fuse(group, depth)
            done.update(group)
        return _assembled(out, 0)

    def _next_loops(
        self, heads: list[_Piece], needed: dict[_Piece, set[_Piece]], lagging: set[tuple[_Piece, _Piece]]
    ) -> list[_Piece]:
        """The loops to run next, as one."""
        loops = [piece for piece in heads if piece.is_loop]
        able = loops
        while any(not needed[piece].issubset(able) for piece in able):
            able = [piece for piece in able if needed[piece].issubset(able)]
        if not able:
            for loop in loops:
                if any(loop in needed[head] and not head.is_loop for head in heads):
                    raise Stuck(loop.stmt)
            raise Stuck(next((loop.stmt for loop in loops if not needed[loop].issubset(loops)), None), last=True)
        group = able[:1]
        for _ in able:
            group = [p for p in able if p in group or any(p in needed[q] or q in needed[p] for q in group)]
        behind = [source for source in group if any((source, sink) in lagging for sink in group)]
        alone = [piece for piece in group if not needed[piece]]
        if alone and (behind or not self._run_alike(group)):
            return alone[:1]
        if behind or len({type(piece.stmt) for piece in group}) > 1:
            raise Stuck(behind[0].stmt if behind else None)
        return group

    def _run_alike(self, group: list[_Piece]) -> bool:
        loops = [piece.stmt for piece in group if isinstance(piece.stmt, For)]
        bounds = {tuple(inlined(x, self.threads.scope) for x in (loop.start, loop.stop, loop.step)) for loop in loops}
        by_thread = all(self.threads.passing(guard) is not None for piece in group for guard in piece.guards)
        return by_thread and len(loops) == len(group) and len(bounds) == 1

    # Putting together

    def _fuse(self, group: list[_Piece], depth: int) -> Iterator[_Piece]:
        first = group[0].stmt
        if len(group) == 1:
            yield replace(group[0], stmt=visit.map_blocks(first, lambda body: self.block(body, depth + 1)))
            return
        self.fused.append(first)
        inner: list[_Piece] = []
        if isinstance(first, While):
            tests = [_only_if(piece.guards, piece.stmt.condition) for piece in group]  # type: ignore[attr-defined]
            head: For | While = replace(first, condition=reduce(lambda a, b: build.binary("or", a, b), tests))
            for piece in group:
                inner += self._pieces(visit.blocks(piece.stmt)[0], piece.guards)
        else:
            assert isinstance(first, For)
            head, alike, counts = first, self._run_alike(group), []
            if not alike:
                head = replace(first, var=Var(first.var.name), start=build.as_expr(0), step=build.as_expr(1))
            for piece in group:
                loop, guards = piece.stmt, piece.guards
                assert isinstance(loop, For)
                index: Expr = head.var
                if not alike:
                    start, step, count = (
                        Var(f"{loop.var.name}_{n}", loop.var.dtype) for n in ("start", "step", "count")
                    )
                    trips = build.cast(
                        build.binary("ceildiv", build.sub(loop.stop, loop.start), loop.step), count.dtype
                    )
                    for var, value in ((start, loop.start), (step, loop.step), (count, trips)):
                        yield self._binding(Let(var, build.cast(value, var.dtype), loc=loop.loc), guards)
                    counts.append(count)
                    guards = (*guards, build.binary("lt", head.var, count))
                    index = build.add(start, build.mul(head.var, step))
                if index is not loop.var:
                    inner.append(self._binding(Let(loop.var, build.cast(index, loop.var.dtype), loc=loop.loc), ()))
                inner += self._pieces(loop.body, guards)
            if counts:
                longest = reduce(lambda a, b: build.binary("max", a, b), counts[1:], build.as_expr(counts[0]))
                head = replace(head, stop=build.cast(longest, head.var.dtype))
        yield _Piece(replace(head, body=self._ordered(inner, depth + 1)), (), self.threads.all)


def _assembled(pieces: Sequence[_Piece], level: int) -> Block:
    """Puts neighbours with the same guard back under one branch."""
    out: list[Stmt] = []
    for guard, run in itertools.groupby(pieces, lambda piece: piece.guards[level : level + 1]):
        members = list(run)
        if guard:
            out.append(If(guard[0], _assembled(members, level + 1), loc=members[0].stmt.loc))
        else:
            out += (piece.stmt for piece in members)
    return tuple(out)

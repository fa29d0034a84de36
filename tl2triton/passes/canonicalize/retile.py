"""Turns the loops in which threads fill a shared tile, each its own part, into one parallel loop over the tile.

Hand-written copies and unpacking loops then load, pipeline and feed products as `T.copy` and `T.Parallel` do.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Block, For, If, Let, Parallel, Stmt, Store, While
from tl2triton.passes.analysis.liveness import locals_in
from tl2triton.passes.analysis.moves import Content, Staleness, reads_any, without_unread
from tl2triton.passes.analysis.rewriting import shortened, whole_scope
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context

_MAX_NODES = 400
_LARGE_TILE = 8192
"""A larger tile that threads write in turns would go to scratch."""

_Known = dict[Var | Buffer, Content]


@dataclass(frozen=True)
class _Write:
    """A store, in terms of memory that holds the same when it runs, with each statement around it and its condition."""

    stmt: Store
    target: Expr
    value: Expr
    path: tuple[tuple[Stmt, Expr], ...]


def retile_fills(kernel: Kernel, context: Context) -> Kernel:
    """Expects no jumps, and simplified indices."""
    stores = (stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Store))
    tiles = {
        x.target.buffer for x in stores if x.target.buffer.space is Space.SHARED and kernel.thread in x.target.variables
    }
    if tiles:
        operands = visit.read(filter(visit.is_tile_operation, visit.walk(kernel.body)))
        tiles = {tile for tile in tiles if tile in operands or tile.count > _LARGE_TILE}
    if not tiles:
        return kernel
    tracer = _Tracer(kernel, context, tiles)
    tracer.block(kernel.body, {}, ())
    retiler = _Retiler(kernel, context, tracer)
    body = tuple(retiler.block(kernel.body))
    if not retiler.moved:
        return kernel
    return replace(kernel, body=without_unread(body, set(locals_in(visit.written(body))))[0])


def _is_element_code(stmt: Stmt) -> bool:
    return all(isinstance(inner, Let | Store | If | For | Assume) for inner in visit.walk((stmt,)))


class _Tracer:
    """Follows values through variables, locals and a thread's own elements of shared tiles."""

    def __init__(self, kernel: Kernel, context: Context, tiles: set[Buffer]) -> None:
        self.tiles, self.varies, self.stale = tiles, Uniformity(kernel), Staleness(kernel, context.facts)
        self.writes: dict[Stmt, _Write] = {}
        self.reads: dict[Stmt, list[tuple[Buffer, Stmt | None]]] = defaultdict(list)
        """The buffers that each statement reads, with the store whose value it is known to get."""
        self._stores: dict[Buffer, Stmt] = {}

    def _resolved(self, node: Expr, known: _Known, stmt: Stmt) -> Expr:
        def change(part: Expr) -> Expr:
            content = known.get(part.buffer if isinstance(part, Load) else part)  # type: ignore[arg-type]
            value = content and content.at(part.operands)
            if isinstance(part, Load):
                self.reads[stmt].append((part.buffer, self._stores.get(part.buffer) if value else None))
            return value or part

        return visit.bottom_up(change)(node)

    def block(self, body: Block, before: _Known, path: tuple[tuple[Stmt, Expr], ...]) -> _Known:
        known = dict(before)
        for stmt in body:
            spoilt = self.stale.after(stmt)
            kept = {
                key: content
                for key, content in known.items()
                if key not in spoilt and not any(reads_any(x, spoilt) for x in (content.value, *content.indices))
            }
            if isinstance(stmt, Let):
                value = self._resolved(stmt.value, known, stmt)
                if value.size <= _MAX_NODES and (self.varies(stmt.var) or (path and _is_element_code(path[-1][0]))):
                    kept[stmt.var] = Content((), value)
            elif isinstance(stmt, Store):
                kept.update(self._store(stmt, known, path))
            elif isinstance(stmt, If):
                test = self._resolved(stmt.condition, known, stmt)
                self.block(stmt.body, known, (*path, (stmt, test)))
                self.block(stmt.orelse, kept, (*path, (stmt, build.unary("not", test))))
            elif isinstance(stmt, For | While):
                for node in visit.expressions(stmt):
                    self._resolved(node, {}, stmt)
                kept.update(_after_loop(stmt, self.block(stmt.body, kept, (*path, (stmt, build.TRUE))), spoilt))
            elif isinstance(stmt, Assume):
                self._resolved(stmt.condition, known, stmt)
            known = kept
        return known

    def _store(self, stmt: Store, known: _Known, path: tuple[tuple[Stmt, Expr], ...]) -> _Known:
        buffer = stmt.target.buffer
        value, *indices = (self._resolved(node, known, stmt) for node in (stmt.value, *stmt.target.indices))
        self._stores[buffer] = stmt
        if value.size > _MAX_NODES:
            return {}
        if buffer in self.tiles:
            self.writes[stmt] = _Write(stmt, build.load(buffer, indices), value, path)
        followed = buffer.space is Space.LOCAL or buffer in self.tiles
        overwritten = any(reads_any(node, {buffer}) for node in (value, *indices))
        return {buffer: Content(tuple(indices), value)} if followed and not overwritten else {}


def _after_loop(loop: For | While, last: _Known, spoilt: set[Buffer]) -> _Known:
    """The local arrays that a loop fills, an element or a row in each iteration."""
    if not isinstance(loop, For) or (build.as_int(loop.start), build.as_int(loop.step)) != (0, 1):
        return {}
    inner = {var for stmt in visit.walk(loop.body) for var in visit.bound_by(stmt)}
    targets = [target for stmt in visit.walk(loop.body) if (target := visit.target_of(stmt))]
    filled: _Known = {}
    for buffer, content in last.items():
        if isinstance(buffer, Buffer) and buffer.space is Space.LOCAL and content.indices.count(loop.var) == 1:
            whole = buffer.dims[content.indices.index(loop.var)] == constant_trips(loop)
            others = [index for index in content.indices if index is not loop.var and index not in content.axes]
            steady = not any(index.variables or index.loads for index in others) and not reads_any(
                content.value, spoilt
            )
            alone = sum(target.buffer is buffer for target in targets) == 1
            if whole and steady and alone and content.value.variables & inner <= content.axes:
                filled[buffer] = replace(content, axes=content.axes | {loop.var})
    return filled


class _Retiler:
    def __init__(self, kernel: Kernel, context: Context, tracer: _Tracer) -> None:
        self.kernel, self.context, self.tracer = kernel, context, tracer
        self.scope = whole_scope(kernel, context)
        self.threads = Threads(kernel, self.scope)
        self.moved: set[Stmt] = set()

    def block(self, body: Block) -> Iterator[Stmt]:
        for stmt in body:
            if _is_element_code(stmt):
                yield from self._fills(stmt)
            if stmt not in self.moved:
                yield stmt if visit.is_tile_operation(stmt) else visit.map_blocks(stmt, self.block)

    def _fills(self, nest: Stmt) -> Iterator[Stmt]:
        """Parallel loops that, run before a statement, do its stores to some tiles."""
        inside = list(visit.walk((nest,)))
        stores: dict[Buffer, list[Stmt]] = defaultdict(list)
        for stmt in inside:
            if isinstance(stmt, Store) and stmt.target.buffer in self.tracer.tiles and stmt not in self.moved:
                stores[stmt.target.buffer].append(stmt)
        for tile, own in stores.items():
            seen = {store for stmt in inside for buffer, store in self.tracer.reads[stmt] if buffer is tile}
            movable = (not seen or (len(own) == 1 and seen == set(own))) and all(
                stmt in self.tracer.writes for stmt in own
            )
            if movable and (loop := self._as_loop(nest, [self.tracer.writes[stmt] for stmt in own])):
                self.moved.update(own)
                reason = "its threads each write their own part, from memory"
                self.context.note("buffer", tile.name, "filled as a whole tile", reason, own[0].loc)
                yield loop

    def _as_loop(self, nest: Stmt, writes: list[_Write]) -> Parallel | None:
        views = [self._around(nest, write) for write in writes]
        first = views[0]
        if not first or any(not view or view[0] != first[0] for view in views):
            return None
        if any(write.target is not writes[0].target for write in writes):
            return None
        guard, value = first[1], writes[0].value
        for view, write in zip(filter(None, views[1:]), writes[1:], strict=True):
            value = build.select(view[1], write.value, value)
            guard = _either(guard, view[1])
        parts, spoilt = (writes[0].target, guard, value), self.tracer.stale.after(nest)
        loads = {*writes[0].target.loads[:-1], *guard.loads, *value.loads}
        if any(load.buffer.root in spoilt or load.buffer.space is Space.POINTER for load in loads):
            return None
        if any(self.tracer.varies.of_local.get(load.buffer) for load in loads):
            return None
        bound = {var for stmt in visit.walk((nest,)) for var in visit.bound_by(stmt)}
        free = frozenset().union(*(part.variables for part in parts)) - first[0].keys()
        if any(var in bound or self.tracer.varies(var) for var in free):
            return None
        return _inverted(first[0], parts, self.scope, writes[0].stmt)

    def _around(self, nest: Stmt, write: _Write) -> tuple[dict[Var, range], Expr] | None:
        """The ranges of the thread index and of the nest's loops, and the nest's other conditions on a write."""
        ranges: dict[Var, range] = {}
        mask, tests, entered = self.threads.all, [], False
        for stmt, condition in write.path:
            entered |= stmt is nest
            for part in conjuncts(condition):
                if (passing := self.threads.passing(part)) is not None:
                    mask = mask & passing
                elif entered:
                    tests.append(part)
                elif self.tracer.varies(stmt.condition if isinstance(stmt, If) and part.loads else part):
                    return None
            if entered and isinstance(stmt, For):
                if not constant_trips(stmt):
                    return None
                ranges[stmt.var] = range(*(build.as_int(bound) or 0 for bound in (stmt.start, stmt.stop, stmt.step)))
            elif not isinstance(stmt, If) and any(map(self.tracer.varies, visit.expressions(stmt))):
                return None
        active = self.threads.index[mask]
        if not len(active) or active[-1] - active[0] + 1 != len(active):
            return None
        return {self.kernel.thread: range(int(active[0]), int(active[-1]) + 1), **ranges}, build.all_of(tests)


def _either(a: Expr, b: Expr) -> Expr:
    """`a or b`, seeing through the two arms of a branch."""
    left, right = conjuncts(a), conjuncts(b)
    common = [part for part in left if part in right]
    own, other = (build.all_of(part for part in side if part not in common) for side in (left, right))
    opposite = conjuncts(build.unary("not", own)) == conjuncts(other) or build.unary("not", other) is own
    return build.all_of(common) if opposite else build.binary("or", a, b)


def _digit_of(atom: Expr) -> tuple[Expr, list[int]]:
    """For `(x // a) % b` and its like: x, and the place values at which that cuts x."""
    if isinstance(atom, Op) and atom.name in ("floordiv", "floormod") and (n := build.as_int(atom.args[1])) and n > 0:
        inner = atom.args[0]
        whole, cuts = _digit_of(inner)
        divided = isinstance(inner, Op) and inner.name == "floordiv" and cuts
        return whole, [*cuts, n * (cuts[-1] if divided else 1)]
    return atom, []


def _inverted(ranges: dict[Var, range], parts: Sequence[Expr], scope: Scope, like: Stmt) -> Parallel | None:
    """`if guard: target = value` over `ranges` as a loop over the target's indices, if those fill a box once."""

    def counter(name: str, extent: int) -> Var:
        scope.bind_range(var := Var(name), 0, extent)
        return var

    def replaced(values: dict[Var, Expr]) -> list[Expr]:
        typed = {var: build.cast(value, var.dtype) for var, value in values.items()}
        return [scope.simplify(visit.substitute(part, typed)) for part in parts]

    trips = {var: counter(var.name, len(span)) for var, span in ranges.items()}
    parts = replaced({var: build.add(build.mul(trips[var], span.step), span.start) for var, span in ranges.items()})
    atoms = [_digit_of(atom) for index in parts[0].operands for atom in scope.linear(index).terms]
    digits: dict[Expr, int] = {}
    numbers: dict[Var, Expr] = {}
    for var, trip in trips.items():
        places = sorted({1, len(ranges[var]), *(cut for whole, cuts in atoms if whole is trip for cut in cuts)})
        if places[-1] > len(ranges[var]) or any(high % low for low, high in itertools.pairwise(places)):
            return None
        own = {counter(var.name, high // low): high // low for low, high in itertools.pairwise(places)}
        numbers[trip] = build.flatten(list(own), places[:-1])
        digits.update(own)  # type: ignore[arg-type]
    parts = replaced(numbers)
    axes: dict[Var, int] = {}
    positions: dict[Var, Expr] = {}
    indices = []
    for index in parts[0].operands:
        moving, origin = scope.linear(index).partition(lambda atom: not atom.variables.isdisjoint(digits))
        order = sorted(moving.terms, key=moving.terms.__getitem__, reverse=True)
        sizes = [digits.get(digit, 0) for digit in order]
        dense = [moving.terms[digit] for digit in order] == [math.prod(sizes[n + 1 :]) for n in range(len(order))]
        if not dense or not all(sizes) or not positions.keys().isdisjoint(order):
            return None
        axis = counter("ijklmnop"[len(axes) % 8], math.prod(sizes))
        axes.update({axis: math.prod(sizes)} if order else {})
        positions.update(zip(order, build.unflatten(axis, sizes), strict=True))  # type: ignore[arg-type]
        indices.append(shortened(build.add(origin.expr(), axis), scope))
    target, guard, value = replaced(positions)
    if not axes or not (guard.variables | value.variables).isdisjoint(digits):
        return None
    store = Store(build.load(target.loads[-1].buffer, indices), value, loc=like.loc)
    body = store if guard is build.TRUE else If(guard, (store,), loc=like.loc)
    return Parallel(tuple(axes), tuple(map(build.const, axes.values())), (body,), loc=like.loc)

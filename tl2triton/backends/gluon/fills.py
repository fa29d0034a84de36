"""Finds the loads that another warp could make ahead of a block's threads, and gives each a loop of its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.liveness import overwritten
from tl2triton.backends.gluon.prefetch import is_in_words, source_of, whole_stores
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.speculation import is_harmless
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var, post_order
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Block, For, If, Let, Parallel, Stmt, Store, While
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.liveness import renamed
from tl2triton.passes.analysis.rewriting import allocate, own_loads, whole_scope
from tl2triton.passes.context import Context

_MOST_STAGED_BYTES = 32 << 10
"""In one step, of the loads that the program has no shared buffer for."""
_SMALL_BYTES = 1 << 10


class Foresight:
    """What follows from the block's index and from tensors that never change, with no help from the block's threads."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        written = visit.written(kernel.body)
        used = visit.buffers(kernel.body)
        tensors = {
            x for x in used if x.space is Space.GLOBAL and not any(may_alias(x, y, context.facts) for y in written)
        }
        self._known: set[Buffer] = tensors | {x for x in used if x.space is Space.LOCAL}
        self._late: set[Var] = {kernel.thread}
        self._formulas: dict[Stmt, dict[Buffer, Store]] = {}
        """Before each statement, the tiles of integers whose elements are known by a formula."""
        self.reached: set[Stmt] = set()
        """The statements under no other conditions than those that can be foreseen."""
        self._learn(kernel.body, {})
        state = None
        while state != (state := (len(self._known), len(self._late))):
            self.reached.clear()
            self._flow(kernel.body, True)

    def _learn(self, body: Block, formulas: dict[Buffer, Store]) -> None:
        for stmt in body:
            written = visit.written((stmt,))
            after = {buffer: x for buffer, x in formulas.items() if buffer not in written}
            self._formulas[stmt] = formulas if isinstance(stmt, If) else after
            for block in () if isinstance(stmt, Parallel) else visit.blocks(stmt):
                self._learn(block, self._formulas[stmt])
            targets = [x.buffer for part in visit.walk((stmt,)) if (x := visit.target_of(part))]
            for store in whole_stores(stmt):
                assert isinstance(stmt, Parallel)
                value = None if store.value.dtype.is_float else spelt_out(store.value, stmt)
                if value and targets.count(store.target.buffer) == 1:
                    value = self.resolved(value, stmt)
                    is_loose = value.variables.intersection(stmt.axes) - store.target.variables
                    if not (is_loose or value.is_bulky or any(load.buffer.on_chip for load in value.loads)):
                        after = after | {store.target.buffer: replace(store, value=value)}
            formulas = after

    def resolved(self, node: Expr, at: Stmt) -> Expr:
        """An expression with formulas in place of the tiles that it reads."""
        formulas = self._formulas[at]

        def change(part: Expr) -> Expr:
            if isinstance(part, Load) and (formula := formulas.get(part.buffer)):
                pairs = zip(formula.target.indices, part.indices, strict=True)
                places = {axis: build.cast(index, axis.dtype) for axis, index in pairs if isinstance(axis, Var)}
                return visit.substitute(formula.value, places)
            return part

        return visit.bottom_up(change)(node) if any(load.buffer in formulas for load in node.loads) else node

    def foresees(self, node: Expr, at: Stmt) -> bool:
        node = self.resolved(node, at)
        return self._late.isdisjoint(node.variables) and all(load.buffer in self._known for load in node.loads)

    def _flow(self, body: Block, is_reached: bool) -> None:
        for stmt in body:
            self.reached.update((stmt,) * is_reached)
            is_early = is_reached and isinstance(stmt, Let | Store | If | For | While | Assume)
            is_early = is_early and all(self.foresees(node, stmt) for node in visit.expressions(stmt))
            if isinstance(stmt, Parallel):
                self._known -= visit.written((stmt,))
                continue
            if not is_early:
                self._late.update(visit.bound_by(stmt))
                self._known -= {target.buffer} if (target := visit.target_of(stmt)) else set()
            for block in visit.blocks(stmt):
                self._flow(block, is_early)

    def is_constant(self, buffer: Buffer) -> bool:
        return buffer.space is Space.GLOBAL and buffer in self._known

    def is_early(self, stmt: Stmt) -> bool:
        return stmt in self.reached and all(self.foresees(node, stmt) for node in visit.expressions(stmt))

    def fill_of(self, loop: Stmt) -> Store | None:
        """The one store of a loop that copies a tensor's elements, or zeros, to shared memory."""
        if not (isinstance(loop, Parallel) and loop in self.reached and len(loop.body) == 1):
            return None
        store = loop.body[0]
        if not isinstance(store, Store) or store.target.buffer.space is not Space.SHARED or not source_of(store.value):
            return None
        is_foreseen = all(self.foresees(node, loop) for node in (store.value, *store.target.indices))
        return replace(store, value=self.resolved(store.value, loop)) if is_foreseen else None


def spelt_out(node: Expr, loop: Parallel) -> Expr | None:
    """An expression in a parallel loop, without the variables that the loop's body binds."""
    lets = {stmt.var: stmt.value for stmt in loop.body if isinstance(stmt, Let)}
    while not lets.keys().isdisjoint(node.variables) and not node.is_bulky:
        node = visit.substitute(node, lets)
    bound = {var for stmt in visit.walk(loop.body) for var in visit.bound_by(stmt)}
    is_changed = not visit.written(loop.body).isdisjoint(load.buffer.root for load in node.loads)
    return None if node.is_bulky or is_changed or not bound.isdisjoint(node.variables) else node


def isolate_fills(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Copies to shared memory leave the loops that do more. Beside products, loads into registers get such a copy."""
    foresight, scope = Foresight(kernel, context), whole_scope(kernel, context)
    room = _MOST_STAGED_BYTES

    def copy(target: Load, value: Expr, axes: tuple[Var, ...], loop: Parallel) -> Stmt:
        extents = tuple(loop.extents[loop.axes.index(axis)] for axis in axes)
        return visit.clone((Parallel(axes, extents, (Store(target, value, loc=loop.loc),), loc=loop.loc),))[0]

    def staging(load: Load, loop: Parallel, moving: set[Var]) -> Iterator[tuple[Load, Stmt]]:
        nonlocal room
        early = spelt_out(load, loop)
        if not isinstance(early, Load) or not foresight.foresees(early, loop) or moving.isdisjoint(early.variables):
            return
        if not is_harmless(early, scope):
            return
        sizes = {
            axis: n for axis, n in zip(loop.axes, extents_of(loop), strict=True) if n > 1 and axis in early.variables
        }
        size = math.prod(sizes.values()) * load.dtype.bits // 8
        if sizes and size <= room and is_in_words(early, sizes, scope) and kernel.safe_value(load.buffer) is None:
            room -= size
            buffer = allocate(f"{load.buffer.name}_ahead", load.dtype, list(sizes.values()), Space.SHARED, loop)
            yield Load(buffer, tuple(sizes)), copy(Load(buffer, tuple(sizes)), early, tuple(sizes), loop)

    def parted(loop: Parallel, moving: set[Var]) -> Iterator[Stmt]:
        kept, users = [], [load.buffer for stmt in visit.walk(loop.body) for load in own_loads(stmt)]
        for stmt in loop.body:
            if isinstance(stmt, Store) and stmt.target.buffer.space is Space.SHARED:
                target, value = _spelt_out_target(stmt.target, loop), spelt_out(stmt.value, loop)
                is_copy = value and source_of(value) and foresight.foresees(value, loop)
                if target and value and is_copy and users.count(target.buffer) == 1:
                    yield copy(target, value, loop.axes, loop)
                    continue
            staged: dict[Expr, Expr] = {}
            for load in _used_values(stmt):
                for staged[load], fill in staging(load, loop, moving):  # noqa: B020
                    yield fill
            kept.append(visit.map_expressions(stmt, visit.bottom_up(lambda x: staged.get(x, x))))  # noqa: B023
        if not all(isinstance(stmt, Let) for stmt in kept):
            yield replace(loop, body=tuple(kept))

    def block(body: Block, moving: set[Var]) -> Iterator[Stmt]:
        for stmt in body:
            if not isinstance(stmt, Parallel):
                steps = isinstance(stmt, For) and has_product(stmt.body)
                inner = {var for x in visit.walk((stmt,)) if isinstance(x, For | Let) for var in visit.bound_by(x)}
                yield visit.map_blocks(stmt, lambda part: block(part, inner if steps else moving))  # noqa: B023
            elif stmt in foresight.reached and stmt.axes[0] not in plan.owned and _reads_tensors(stmt):
                yield from parted(stmt, moving)
            else:
                yield stmt

    return replace(kernel, body=_with_fresh_buffers(sink_fills(tuple(block(kernel.body, set())))))


def _with_fresh_buffers(body: Block) -> Block:
    """A shared buffer that is used anew after its last fill becomes another, so that no slot is held for it."""

    def filled(stmts: Block) -> set[Buffer]:
        return {x.target.buffer for x in visit.walk(stmts) if isinstance(x, Store) and source_of(x.value)}

    for n in range(len(body)):
        if reused := {x for x in overwritten(body[n]) if x.space is Space.SHARED}:
            body = (*body[:n], *renamed(body[n:], reused & filled(body[:n]) - filled(body[n:])))
    return body


def _used_values(stmt: Stmt) -> list[Load]:
    """The global elements that a statement may use, other than as indices. Loading one in vain is harmless."""
    if not (isinstance(stmt, Store) or (isinstance(stmt, Let) and stmt.value.dtype.is_float)):
        return []
    nodes = list(post_order(stmt.value))
    indices = {x for node in nodes if isinstance(node, Load) for x in node.loads[:-1]}
    if any(isinstance(node, Op) and node.name == "address" for node in nodes):
        return []
    return [x for x in nodes if isinstance(x, Load) and x.buffer.space is Space.GLOBAL and x not in indices]


def _spelt_out_target(target: Load, loop: Parallel) -> Load | None:
    indices = [spelt_out(index, loop) for index in target.indices]
    return None if None in indices else Load(target.buffer, tuple(filter(None, indices)))


def _reads_tensors(loop: Parallel) -> bool:
    return any(buffer.space is Space.GLOBAL for buffer in visit.read((loop,)))


def only_fills(stmt: Stmt) -> bool:
    """Whether a statement does nothing but copy from tensors to shared memory."""
    inner = list(visit.walk((stmt,)))
    stores = [x for x in inner if not isinstance(x, If | Parallel | Let)]
    is_copy = (isinstance(x, Store) and x.target.buffer.space is Space.SHARED and source_of(x.value) for x in stores)
    return bool(stores) and all(is_copy)


def sink_fills(body: Block) -> Block:
    """Moves each fill down to the first statement that needs it, since that is where the consumers will wait."""
    out = [stmt if isinstance(stmt, Parallel) else visit.map_blocks(stmt, sink_fills) for stmt in body]
    for position in reversed(range(len(out))):
        if only_fills(fill := out[position]):
            read, filled = visit.read((fill,)), visit.written((fill,))
            for later in range(position + 1, len(out)):
                written = visit.written((out[later],))
                if (
                    filled & (written | visit.read((out[later],)))
                    or read & written
                    or not all(x.on_chip for x in written)
                ):
                    while later > position + 1 and only_fills(out[later - 1]) and not depends(out[later - 1], fill):
                        later -= 1
                    out.insert(later - 1, out.pop(position))
                    break
    return _with_small_fills_together(out)


def _with_small_fills_together(body: list[Stmt]) -> Block:
    """They can then share their barriers."""
    small = [x for x in body if only_fills(x) and sum(buffer.nbytes for buffer in visit.written((x,))) <= _SMALL_BYTES]
    for last, fill in itertools.pairwise(small):
        start, end = body.index(last) + 1, body.index(fill)
        if not any(depends(x, fill) or not all(b.on_chip for b in visit.written((x,))) for x in body[start:end]):
            body.insert(start, body.pop(end))
    return tuple(body)


def depends(a: Stmt, b: Stmt) -> bool:
    """Whether the order of two statements matters to a buffer or to a variable."""
    (reads, writes), (other_reads, other_writes) = ((visit.read((x,)), visit.written((x,))) for x in (a, b))
    binds = any(not visit.variables((x,)).isdisjoint(visit.bound_by(y)) for x, y in ((a, b), (b, a)))
    return bool(writes & (other_reads | other_writes) or other_writes & reads or binds)

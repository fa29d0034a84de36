"""Holds a ring of stages as one tile where only the stage last filled is ever read.

Triton's pipeliner then makes its own ring, so a hand-scheduled loop becomes an ordinary pipelined one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tl2triton.ir import visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Parallel, Stmt, Store
from tl2triton.passes.analysis.rewriting import covered_by, inlined, own_loads, shortened, thread_bound, whole_scope
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside
from tl2triton.passes.context import Context


@dataclass(frozen=True)
class _Slot:
    """The stage that was written last, and from end to end, provided that all of `conditions` hold."""

    index: Expr
    conditions: frozenset[Expr] = frozenset()


def collapse_rings(kernel: Kernel, context: Context) -> Kernel:
    """Expects simplified indices and parallel loops with constant extents."""
    loads = {load: None for stmt in visit.walk(kernel.body) for load in own_loads(stmt) if load.indices}
    tiles = [load for load in loads if load.buffer.space in (Space.SHARED, Space.FRAGMENT)]
    if not any(map(_may_be_stage, tiles)):
        return kernel
    varies = Uniformity(kernel)
    rings = {load.buffer for load in tiles if _may_be_stage(load)}
    rings -= {load.buffer for load in tiles if load.indices[0].loads or varies(load.indices[0])}
    rings -= set(visit.buffers(thread_bound(kernel, varies)))
    if rings:
        checker = _Checker(rings, whole_scope(kernel, context), varies)
        checker.block(kernel.body, {}, frozenset())
    single = {ring: replace(ring, shape=ring.shape[1:]) for ring in visit.buffers(kernel.body) if ring in rings}
    for ring in single:
        reason = "each stage is filled and then read before the next is"
        context.note("buffer", ring.name, f"one stage of its {ring.dims[0]}", reason, ring.loc)

    def pipelined(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.kind == "serial":
            fills = (inner for inner in stmt.body if visit.is_tile_operation(inner))
            if stages := [ring.dims[0] for ring in visit.written(fills) & rings]:
                return replace(stmt, kind="pipelined", stages=max(stages))
        return stmt

    def one_stage(node: Expr) -> Expr:
        return Load(single[node.buffer], node.indices[1:]) if isinstance(node, Load) and node.buffer in single else node

    if not single:
        return kernel
    return replace(kernel, body=visit.rewrite_block(visit.transform(kernel.body, pipelined), one_stage))


def _may_be_stage(load: Load) -> bool:
    index = load.indices[0]
    return len(load.indices) > 1 and load.buffer.dims[0] > 1 and not isinstance(index, Const)


class _Checker:
    """Takes out of `rings` each buffer with a read that may need another stage than the last one filled."""

    def __init__(self, rings: set[Buffer], scope: Scope, varies: Uniformity) -> None:
        self.rings, self.scope, self.varies = rings, scope, varies

    def _stage(self, element: Load) -> Expr:
        return shortened(inlined(element.indices[0], self.scope), self.scope)

    def block(self, body: Block, before: dict[Buffer, _Slot], holding: frozenset[Expr]) -> dict[Buffer, _Slot]:
        slots = dict(before)
        for stmt in body:
            if not isinstance(stmt, If):
                self._forget_overwritten(stmt, slots)
            for load in visit.loads_of(stmt):
                if load.buffer in self.rings and not self._is_held(load, slots, holding):
                    self.rings.remove(load.buffer)
            if isinstance(stmt, If):
                slots = self._branch(stmt, slots, holding)
                continue
            for inner in visit.blocks(stmt):
                self.block(inner, slots, holding)
            slots.update({x.buffer: _Slot(self._stage(x)) for x in _fills(stmt) if x.buffer in self.rings})
        return slots

    def _is_held(self, load: Load, slots: dict[Buffer, _Slot], holding: frozenset[Expr]) -> bool:
        slot = slots.get(load.buffer)
        return slot is not None and slot.index is self._stage(load) and slot.conditions <= holding

    def _forget_overwritten(self, stmt: Stmt, slots: dict[Buffer, _Slot]) -> None:
        for target in filter(None, map(visit.target_of, visit.walk((stmt,)))):
            if target.buffer in slots and slots[target.buffer].index is not self._stage(target):
                del slots[target.buffer]

    def _branch(self, stmt: If, slots: dict[Buffer, _Slot], holding: frozenset[Expr]) -> dict[Buffer, _Slot]:
        steady = not stmt.condition.loads and not self.varies(stmt.condition)
        tests = frozenset(conjuncts(inlined(stmt.condition, self.scope)) if steady else ())
        if not steady:
            # Where the condition varies, both arms run.
            self._forget_overwritten(stmt, slots)
        then, orelse = self.block(stmt.body, slots, holding | tests), self.block(stmt.orelse, slots, holding)
        if not steady:
            return slots
        return {
            ring: slot if orelse.get(ring) == slot else _Slot(slot.index, slot.conditions | tests)
            for ring, slot in then.items()
        }


def _fills(stmt: Stmt) -> list[Load]:
    """The targets with which a tile operation writes all of one stage."""
    if not visit.is_tile_operation(stmt):
        return []
    writers = [inner for inner in stmt.body if isinstance(inner, Store)] if isinstance(stmt, Parallel) else [stmt]
    axes, every = axes_inside(stmt, {}), list(filter(None, map(visit.target_of, visit.walk((stmt,)))))
    return [
        target
        for target in filter(None, map(visit.target_of, writers))
        if target.buffer.on_chip
        and covered_by(target, axes) >= set(range(1, len(target.indices)))
        and all(other.indices[:1] == target.indices[:1] for other in every if other.buffer is target.buffer)
    ]

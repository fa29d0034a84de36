"""Reads a staged copy of global memory from its source, where a tile in registers would need a gather or a search."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.access_maps import Gap, place
from tl2triton.passes.analysis.moves import Content, Staleness, only_stores, reads_any, without_unread
from tl2triton.passes.analysis.rewriting import covered_by, thread_bound
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside, sites
from tl2triton.passes.context import Context

_TILES = (Space.SHARED, Space.FRAGMENT)
_MAX_NODES = 96
_MAX_LOADS = 4
_MAX_NEIGHBOURS = 4
"""One of this many adjacent elements is picked within a thread, which costs less than a strided load."""


_Known = dict[Buffer, Content]
"""What tiles hold, in terms of global tensors alone."""


def forward_copies(kernel: Kernel, context: Context) -> Kernel:
    """Expects simplified indices and parallel loops with constant extents."""
    varies = Uniformity(kernel)
    bound = set(visit.walk(thread_bound(kernel, varies)))
    awkward = {
        (stmt, load)
        for stmt, scope, axes in sites(kernel.body, context.scope(kernel), {kernel.thread: kernel.threads})
        if stmt not in bound
        for load in visit.loads_of(stmt)
        if load.buffer.space in _TILES and _is_awkward(load, axes, scope, varies)
    }
    if not awkward:
        return kernel
    forwarder = _Forwarder(kernel, context, awkward, bound)
    body = forwarder.block(kernel.body, {})
    if not forwarder.forwarded:
        return kernel
    body, unread = without_unread(body, forwarder.staged)
    for buffer, (load, stmt) in forwarder.forwarded.items():
        decision = "no storage, read from its source" if buffer in unread else "partly read from its source"
        reason = f"it only stages global memory, and {show(load)} is no rearrangement of a tile"
        context.note("buffer", buffer.name, decision, reason, stmt.loc or buffer.loc)
    for buffer in visit.buffers(kernel.body):
        if buffer in unread and buffer not in forwarder.forwarded:
            context.note("buffer", buffer.name, "no storage", "nothing needs its copy of global memory", buffer.loc)

    return replace(kernel, body=body)


def _is_awkward(load: Load, axes: Mapping[Var, int], scope: Scope, varies: Uniformity) -> bool:
    if len(covered_by(load, axes)) == len(load.indices):
        return False
    placement = place(load, axes, scope, varies)
    if placement.kind != "pick":
        return placement.kind == "gather"
    last = [digit for dim in placement.dims for digit in dim][-1]
    adjacent = isinstance(last, Gap) and isinstance(last.value, Const) and len(placement.gaps) == 1
    return not (adjacent and placement.fields and math.prod(gap.size for gap in placement.gaps) <= _MAX_NEIGHBOURS)


class _Forwarder:
    def __init__(self, kernel: Kernel, context: Context, awkward: set[tuple[Stmt, Load]], bound: set[Stmt]) -> None:
        self.awkward, self.bound = awkward, bound
        self.stale = Staleness(kernel, context.facts)
        self.staged: set[Buffer] = set()
        self.forwarded: dict[Buffer, tuple[Load, Stmt]] = {}

    def block(self, body: Block, known: _Known) -> Block:
        out: list[Stmt] = []
        for stmt in body:
            after = self._surviving(known, stmt)
            # A loop's later iterations, and a statement's other lanes, come after its writes.
            during = known if isinstance(stmt, If) else after
            new = self._with_sources(stmt, during)
            out.append(visit.map_blocks(new, lambda inner: self.block(inner, during)))  # noqa: B023
            known = {**after, **self._filled(stmt, known)}
        return tuple(out)

    def _surviving(self, known: _Known, stmt: Stmt) -> _Known:
        spoilt = self.stale.after(stmt) if known else set()
        return {x: content for x, content in known.items() if x not in spoilt and not reads_any(content.value, spoilt)}

    def _with_sources(self, stmt: Stmt, known: _Known) -> Stmt:
        def rewrite(node: Expr) -> Expr:
            if not any(load.buffer in known for load in node.loads):
                return node
            if node not in done:
                done[node] = new = build.rebuild(node, [rewrite(operand) for operand in node.operands])
                if isinstance(node, Load) and node.buffer in known and (stmt, node) in self.awkward:
                    self.forwarded.setdefault(node.buffer, (node, stmt))
                    done[node] = known[node.buffer].at(new.operands) or new
            return done[node]

        done: dict[Expr, Expr] = {}
        return visit.map_expressions(stmt, rewrite) if known else stmt

    def _filled(self, loop: Stmt, before: _Known) -> _Known:
        """What a loop leaves in the tiles that it writes from end to end."""
        if not isinstance(loop, Parallel) or loop.per_thread or loop in self.bound:
            return {}
        axes = axes_inside(loop, {})
        elements = list(dict.fromkeys(stmt.target for stmt in visit.walk(loop.body) if isinstance(stmt, Store)))
        tiles = {x.buffer for x in elements if x.buffer.space in _TILES and len(covered_by(x, axes)) == len(x.indices)}
        if len(tiles) < len(elements) or not only_stores(loop, tiles.__contains__):
            return {}
        if any(isinstance(stmt, Parallel | For) for stmt in visit.walk(loop.body)):
            return {}
        values = _Values(before, tiles).after(loop.body, {x: _held(x, before) for x in elements})
        filled = {
            element.buffer: Content(element.indices, value, frozenset(axes))
            for element in elements
            if (value := values[element]) is not None and value.variables.isdisjoint(axes.keys() - element.variables)
        }
        self.staged.update(filled)
        return filled


def _held(load: Load, known: _Known) -> Expr | None:
    return known[load.buffer].at(load.indices) if load.buffer in known else None


_Cells = dict[Expr, Expr | None]
"""The value of each variable and written element of one iteration; None where it is no short function of globals."""


class _Values:
    """Runs one iteration of a parallel loop on expressions."""

    def __init__(self, known: _Known, written: set[Buffer]) -> None:
        self.known, self.written = known, written

    def after(self, body: Block, before: _Cells) -> _Cells:
        cells = dict(before)
        for stmt in body:
            if isinstance(stmt, Let | Store):
                cells[stmt.var if isinstance(stmt, Let) else stmt.target] = self._value(stmt.value, cells)
            elif isinstance(stmt, If):
                test = self._value(stmt.condition, cells)
                then, orelse = (self.after(arm, cells) for arm in (stmt.body, stmt.orelse))
                for cell in cells:
                    a, b = then[cell], orelse[cell]
                    cells[cell] = a if a is b else _if_short(test and a and b and build.select(test, a, b))
        return cells

    def _value(self, node: Expr, cells: _Cells) -> Expr | None:
        if node in cells:
            return cells[node]
        if node.size > _MAX_NODES:
            return None
        operands = [value for operand in node.operands if (value := self._value(operand, cells))]
        if len(operands) < len(node.operands):
            return None
        new = build.rebuild(node, operands)
        if isinstance(new, Load) and new.buffer.space is not Space.GLOBAL:
            return None if new.buffer in self.written else _if_short(_held(new, self.known))
        return _if_short(new)


def _if_short(value: Expr | None) -> Expr | None:
    return value if value and value.size <= _MAX_NODES and len(value.loads) <= _MAX_LOADS else None

"""Which axes each value varies over. The thread index is an axis like those of a parallel loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, inner_scopes
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Atomic, Block, Collective, For, If, Intrinsic, Let, Parallel, Stmt, While

Axes = frozenset[Var]
_NONE: Axes = frozenset()


def axes_inside(stmt: Stmt, axes: Mapping[Var, int]) -> Mapping[Var, int]:
    """The axes, with their extents, that a statement's body or tiles run over, given those around the statement."""
    if isinstance(stmt, Parallel):
        own = {axis: build.as_int(extent) or 1 for axis, extent in zip(stmt.axes, stmt.extents, strict=True)}
        return {**axes, **own} if stmt.per_thread else own
    own = {axis: n for tile in visit.tiles(stmt) for axis, n in zip(tile.axes, tile.extents, strict=True)}
    return own if visit.is_tile_operation(stmt) else axes


def spans_block(stmt: Collective, kernel: Kernel) -> bool:
    """Whether all the threads of a block get one result."""
    return stmt.op not in ("shuffle", "match") and stmt.stride == 1 and stmt.group >= kernel.threads


def sites(body: Block, scope: Scope, axes: Mapping[Var, int]) -> Iterator[tuple[Stmt, Scope, Mapping[Var, int]]]:
    """Every statement, with its scope and the axes that it runs over."""
    for stmt in body:
        scope.bind(stmt)
        inside = axes_inside(stmt, axes)
        yield stmt, scope, inside
        for block, inner in zip(visit.blocks(stmt), inner_scopes(stmt, scope), strict=False):
            yield from sites(block, inner, inside)
        if isinstance(stmt, Assume):
            scope = scope.assuming(stmt.condition)


class Uniformity:
    """Calling it gives the axes that an expression may vary over.

    A local holds a value for each point of the axes in `of_local`: those it varies over, among the loops that
    enclose all its uses.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._of_var: dict[Var, Axes] = {kernel.thread: frozenset((kernel.thread,)) if kernel.threads > 1 else _NONE}
        self._allowed: dict[Buffer, Axes] = {}
        self.of_local: dict[Buffer, Axes] = {}
        around = self._of_var[kernel.thread]
        self._find_allowed(kernel.body, around, _NONE)
        self._changed = True
        while self._changed:
            self._changed = False
            self._flow(kernel.body, _NONE, around)

    def __call__(self, node: Expr) -> Axes:
        of_vars = (self._of_var.get(var, _NONE) for var in node.variables)
        return _NONE.union(*of_vars, *(self.of_local.get(load.buffer, _NONE) for load in node.loads))

    def _find_allowed(self, body: Block, around: Axes, per_thread: Axes) -> None:
        for stmt in body:
            inside = frozenset(axes_inside(stmt, dict.fromkeys(around, 1)))
            target = visit.target_of(stmt)
            for load in (load for node in visit.expressions(stmt) for load in node.loads):
                if load.buffer.space is Space.LOCAL:
                    # A tile operation reads a thread's local from that thread, so only writes rule the thread out.
                    allowed = inside if load is target else inside | {self._kernel.thread}
                    allowed -= load.variables & per_thread
                    self._allowed[load.buffer] = self._allowed.get(load.buffer, allowed) & allowed
            added = frozenset(stmt.axes) if isinstance(stmt, Parallel) and stmt.per_thread else _NONE
            for block in visit.blocks(stmt):
                self._find_allowed(block, inside, per_thread | added)

    def _flow(self, body: Block, control: Axes, around: Axes) -> None:
        for stmt in body:
            inner = control
            if isinstance(stmt, Let):
                self._of_var[stmt.var] = self(stmt.value)
            elif isinstance(stmt, For):
                self._of_var[stmt.var] = self(stmt.start) | self(stmt.step)
                inner = control | self._of_var[stmt.var] | self(stmt.stop)
            elif isinstance(stmt, If | While):
                inner = control | self(stmt.condition)
            elif isinstance(stmt, Collective):
                self._of_var[stmt.result] = _NONE if spans_block(stmt, self._kernel) else around
            elif isinstance(stmt, Atomic | Intrinsic):
                self._of_var.update(dict.fromkeys(visit.bound_by(stmt), around))
            else:
                self._of_var.update({axis: frozenset((axis,)) for axis in visit.bound_by(stmt)})
            target = visit.target_of(stmt)
            if target and target.buffer.space is Space.LOCAL:
                sources = around if isinstance(stmt, Atomic) else control.union(*map(self, visit.expressions(stmt)))
                old = self.of_local.get(target.buffer, _NONE)
                self.of_local[target.buffer] = old | (sources & self._allowed[target.buffer])
                self._changed |= self.of_local[target.buffer] != old
            inside = frozenset(axes_inside(stmt, dict.fromkeys(around, 1)))
            for block in visit.blocks(stmt):
                self._flow(block, _NONE if visit.is_tile_operation(stmt) else inner, inside)

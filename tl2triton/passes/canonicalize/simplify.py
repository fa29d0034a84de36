"""Folds what range analysis decides, and puts index arithmetic where the later passes can see it."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Const, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assert, Assume, Block, For, If, Let, Parallel, Stmt, Store, While
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context

_MAX_INLINED_NODES = 48


def simplify(kernel: Kernel, context: Context) -> Kernel:
    simplifier = _Simplifier(kernel)
    body = simplifier.block(kernel.body, context.scope(kernel))
    for var, value in simplifier.inlined.items():
        context.index_names.setdefault(value, var.name)
    return replace(kernel, body=_without_unused_lets(body, set()))


class _Simplifier:
    def __init__(self, kernel: Kernel) -> None:
        self.axes = {kernel.thread}
        self.inlined: dict[Var, Expr] = {}
        self.constants: dict[Expr, Expr] = {}
        """The mutable scalars that hold a known value here."""

    def expression(self, node: Expr, scope: Scope) -> Expr:
        return scope.simplify(visit.substitute(node, self.inlined))

    def block(self, body: Block, scope: Scope) -> Block:
        out: list[Stmt] = []
        for stmt in body:
            if visit.tiles(stmt):
                scope.bind(stmt)
            elif any(_is_void(load) for node in visit.expressions(stmt) for load in node.loads):
                out += self.block(_without_void(stmt), scope)
                continue
            stmt = visit.map_expressions(stmt, lambda node: self.expression(node, scope))  # noqa: B023
            stmt = self.decided(stmt, scope)
            scope.bind(stmt)
            if self.constants:
                written = visit.written((stmt,))
                self.constants = {x: c for x, c in self.constants.items() if x.loads[0].buffer not in written}
            surviving = self.constants
            out += self.statement(stmt, scope)
            self.constants = surviving | _constant_stored(stmt)
            if isinstance(stmt, Assume):
                scope = scope.assuming(stmt.condition)
        return tuple(out)

    def decided(self, stmt: Stmt, scope: Scope) -> Stmt:
        """Folds a test that mutable scalars decide. Triton would find the dead code too, and crashes on some."""
        if not isinstance(stmt, If | While) or self.constants.keys().isdisjoint(stmt.condition.loads):
            return stmt
        test = scope.simplify(visit.bottom_up(lambda node: self.constants.get(node, node))(stmt.condition))
        folds = test is build.FALSE or (test is build.TRUE and isinstance(stmt, If))
        return replace(stmt, condition=test) if folds else stmt

    def statement(self, stmt: Stmt, scope: Scope) -> Block:
        if isinstance(stmt, Let) and self.is_index(stmt.value):
            self.inlined[stmt.var] = stmt.value
            return ()
        if isinstance(stmt, If):
            return self.branch(stmt, scope)
        if isinstance(stmt, Assume | Assert) and stmt.condition is build.TRUE:
            return ()
        if isinstance(stmt, While) and stmt.condition is build.FALSE:
            return ()
        if isinstance(stmt, For) and (trips := constant_trips(stmt)) in (0, 1):
            return self.block((Let(stmt.var, stmt.start), *stmt.body), scope) if trips else ()
        if isinstance(stmt, Parallel):
            if any(scope.bounds(extent)[1] <= 0 for extent in stmt.extents):
                return ()
            self.axes.update(stmt.axes)
        stmt = visit.map_blocks(stmt, lambda block: self.block(block, scope))
        return () if isinstance(stmt, For | Parallel) and not stmt.body else (stmt,)

    def is_index(self, value: Expr) -> bool:
        """Whether a binding is trivial, or small integer arithmetic on axes."""
        if isinstance(value, Const | Var):
            return True
        pure = not value.loads and not value.dtype.is_float and value.size <= _MAX_INLINED_NODES
        return pure and not self.axes.isdisjoint(value.variables)

    def branch(self, stmt: If, scope: Scope) -> Block:
        if isinstance(stmt.condition, Const):
            return self.block(stmt.body if stmt.condition.value else stmt.orelse, scope)
        opposite = build.unary("not", stmt.condition)
        before = self.constants
        then = self.block(stmt.body, scope.assuming(stmt.condition))
        self.constants = before
        orelse = self.block(stmt.orelse, scope.assuming(opposite)) if stmt.orelse else ()
        if then:
            return (replace(stmt, body=then, orelse=orelse),)
        return (If(opposite, orelse, loc=stmt.loc),) if orelse else ()


def _is_void(node: Expr | None) -> bool:
    """Whether an element is of an empty on-chip buffer, so that no valid run touches it."""
    return isinstance(node, Load) and node.buffer.on_chip and 0 in node.buffer.dims


def _without_void(stmt: Stmt) -> Block:
    if _is_void(visit.target_of(stmt)):
        return tuple(Let(var, build.const(0, var.dtype)) for var in visit.bound_by(stmt))
    return (visit.map_expressions(stmt, visit.bottom_up(lambda x: build.const(0, x.dtype) if _is_void(x) else x)),)


def _constant_stored(stmt: Stmt) -> dict[Expr, Expr]:
    if not isinstance(stmt, Store) or stmt.target.buffer.space is not Space.LOCAL or stmt.target.variables:
        return {}
    return {stmt.target: stmt.value} if isinstance(stmt.value, Const) and len(stmt.target.loads) == 1 else {}


def _without_unused_lets(body: Block, used: set[Var]) -> Block:
    kept: list[Stmt] = []
    for stmt in reversed(body):
        if not isinstance(stmt, Let) or stmt.var in used:
            kept.append(visit.map_blocks(stmt, lambda block: _without_unused_lets(block, used)))
            used.update(*(node.variables for node in visit.expressions(stmt)))
    return tuple(reversed(kept))

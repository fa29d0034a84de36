"""Loads the single values that a step of a pipelined loop needs during the step before."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tl2triton.backends.gluon.fills import Foresight
from tl2triton.backends.gluon.prefetch import is_prefetched
from tl2triton.backends.gluon.speculation import is_harmless
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import allocate, inlined
from tl2triton.passes.context import Context

_MOST_VALUES = 4


def load_scalars_ahead(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """For the loops that a producer serves."""
    return _load_ahead(kernel, context, plan, lambda loop: has_product(loop.body))


def prefetch_scalars(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """For the loops whose tiles are fetched ahead by the threads themselves."""
    return _load_ahead(kernel, context, plan, is_prefetched)


def _load_ahead(kernel: Kernel, context: Context, plan: Plan, is_pipelined: Callable[[For], bool]) -> Kernel:
    """The load for the step after the last is harmless, since one out of range gives zero."""
    foresight = Foresight(kernel, context)

    def change(loop: Stmt, scope: Scope) -> Stmt | Block:
        if not isinstance(loop, For) or loop.var is plan.block_loop or not is_pipelined(loop):
            return loop
        if (
            not build.as_int(loop.step)
            or loop.start.loads
            or any(isinstance(x, For) and has_product((x,)) for x in loop.body)
        ):
            return loop
        inner = {var for stmt in visit.walk(loop.body) for var in visit.bound_by(stmt)}
        found: dict[Load, Expr] = {}
        parts = (part for x in loop.body for part in (x, *(x.body if isinstance(x, Parallel) else ())))
        for load in (load for part in parts for load in visit.loads_of(part)):
            whole = inlined(load, scope)
            is_constant = all(foresight.is_constant(x.buffer) for x in whole.loads)
            if is_constant and loop.var in whole.variables and whole.variables.isdisjoint((*inner, kernel.thread)):
                later = visit.substitute(whole, {loop.var: build.add(loop.var, loop.step)})
                found |= {load: whole} if is_harmless(whole, scope) and is_harmless(later, scope) else {}
        values = {x: Var(x.loads[-1].buffer.name, x.dtype) for x in list(dict.fromkeys(found.values()))[:_MOST_VALUES]}
        cells = {
            x: Load(allocate(f"next_{var.name}", var.dtype, (), Space.LOCAL, loop), ()) for x, var in values.items()
        }

        def fetch(step: Expr) -> Block:
            return tuple(Store(cell, visit.substitute(x, {loop.var: step}), loc=loop.loc) for x, cell in cells.items())

        def reading(node: Expr) -> Expr:
            if node in found and found[node] in values:
                return values[found[node]]
            return build.rebuild(node, [reading(x) for x in node.operands]) if node.loads else node

        lets = (Let(var, cells[x], loc=loop.loc) for x, var in values.items())
        body = visit.transform(loop.body, lambda stmt: visit.map_expressions(stmt, reading))
        return *fetch(loop.start), replace(loop, body=(*lets, *fetch(build.add(loop.var, loop.step)), *body))

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))

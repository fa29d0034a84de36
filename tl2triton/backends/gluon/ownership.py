"""Settles the statements whose results show which threads run them, as the reference evaluator does."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.backends.gluon.divergence import Divergence
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, If, Let, Parallel, Stmt, Store, Sync
from tl2triton.passes.canonicalize import threads
from tl2triton.passes.context import OWN_BARRIERS, Context


def settle_owners(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """A loop that carries a thread's values and has no stated layout becomes per-thread code."""
    kernel, carrying = threads.privatise_locals(kernel)
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    for stmt, region in divergence.regions(kernel.body):
        if not region.active.any():
            change[stmt] = ()
        if not visit.is_tile_operation(stmt) or stmt in change:
            continue
        if not region.is_converged:
            raise Inexpressible("threads decide at run time whether they reach this tile operation", stmt.loc)
        team, inner = region.team, list(visit.walk((stmt,)))
        active = range(team.first, team.stop)
        if team.count < region.active.sum() and team.count > 1 and _reads_threads(stmt, divergence, region.span.cuts):
            raise Inexpressible("a tile operation reads the values of threads that are not consecutive", stmt.loc)
        why = carrying.get(stmt.axes[0]) if isinstance(stmt, Parallel) else None
        if isinstance(stmt, Parallel) and why:
            if threads.stated_owner(stmt, kernel) is None:
                change[stmt] = (threads.distributed(stmt, kernel, active, why),)
                continue
            if any(map(visit.is_collective, inner)):
                raise Inexpressible("threads exchange values inside a parallel loop with a stated layout", stmt.loc)
        if why or _reads_threads(stmt, divergence, team.cuts):
            if not isinstance(stmt, Parallel):
                raise Inexpressible("this tile operation reads values that differ between threads", stmt.loc)
            if not why:
                threads.with_owner(stmt, kernel, lambda: active)  # noqa: B023
            plan.owned.add(stmt.axes[0])
    return divergence.rewritten(change)


def update_once(kernel: Kernel, context: Context) -> Kernel:
    """Where all threads make the same update of one element, none may read what another has already written."""
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    for stmt, region in divergence.regions(kernel.body):
        if not isinstance(stmt, Store) or stmt.target not in stmt.value.loads:
            continue
        span, space, loc = region.span, stmt.target.buffer.space, stmt.loc
        is_alike = not any(divergence(node) & span.cuts for node in visit.expressions(stmt))
        if span.count == 1 or not (is_alike and region.is_converged):
            continue
        if space is Space.SHARED and not context.program.pass_configs.get(OWN_BARRIERS):
            change[stmt] = (If(build.binary("eq", kernel.thread, span.first), (replace(stmt),), loc=loc),)
        elif space not in (Space.LOCAL, Space.FRAGMENT):
            value = Var(stmt.target.buffer.name, stmt.value.dtype)
            change[stmt] = Let(value, stmt.value, loc=loc), Sync(loc=loc), replace(stmt, value=value)
    return divergence.rewritten(change)


def _reads_threads(stmt: Stmt, divergence: Divergence, cuts: int) -> bool:
    inner = list(visit.walk((stmt,)))
    free = visit.variables(inner).difference(*map(visit.bound_by, inner))
    read = visit.read(inner) - visit.written(inner)
    held = (load for part in inner for load in visit.loads_of(part) if load.buffer.space is Space.LOCAL)
    whole = (type(load)(load.buffer, ()) for load in held if load.buffer in read)
    return any(divergence(node) & cuts for node in (*free, *whole))

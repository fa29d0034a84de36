"""The masks of accesses to tensors. TMA has none, but stops at a tensor's edges by itself."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.backends.gluon.prefetch import is_zero
from tl2triton.backends.gluon.speculation import is_harmless, is_inside
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, conjuncts, transform_scoped
from tl2triton.ir.expr import Expr, Load, Op, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, If, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.rewriting import inlined
from tl2triton.passes.context import Context
from tl2triton.passes.optimize.masks import everywhere


def drop_bounds_tests(kernel: Kernel, context: Context) -> Kernel:
    """An access out of range does nothing or gives zero, so the program's own test for that can go."""

    def needed(condition: Expr, element: Load, stmt: Stmt, scope: Scope) -> Expr:
        is_checked = element.buffer.space is Space.GLOBAL and not kernel.safe_value(element.buffer)
        if not is_checked or condition.loads or not all(is_harmless(x, scope) for x in visit.expressions(stmt)):
            return condition
        known = scope.assuming(is_inside(element))
        return build.all_of(part for part in conjuncts(condition) if not known.proves(part))

    def change(stmt: Stmt, scope: Scope) -> Stmt | Block:
        match stmt:
            case Store(_, Op("select", (test, Load() as element, zero))) if is_zero(zero):
                return replace(stmt, value=build.select(needed(test, element, stmt, scope), element, zero))
            case If(test, (Store(target) | Atomic(target=target, result=None) as write,), ()):
                test = needed(test, target, write, scope)
                return stmt.body if test is build.TRUE else replace(stmt, condition=test)
        return stmt

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def only_write(loop: Parallel) -> tuple[Store | Atomic, list[Expr]] | None:
    """The one write of a parallel loop, and the conditions round it."""
    body, tests = tuple(stmt for stmt in loop.body if not isinstance(stmt, Let)), []
    while len(body) == 1 and isinstance(branch := body[0], If) and not branch.orelse:
        body = branch.body
        tests.append(branch.condition)
    return (body[0], tests) if len(body) == 1 and isinstance(body[0], Store | Atomic) else None


def unmasked(loop: Stmt, scope: Scope) -> tuple[Parallel, Expr] | None:
    """A loop of one write without its masks, and a condition under which they mask nothing."""
    if not isinstance(loop, Parallel) or len(loop.body) > 1 or not (found := only_write(loop)):
        return None
    write, tests = found
    if any(test.loads for test in tests):
        return None
    is_whole = build.all_of(everywhere(inlined(test, scope), loop, scope) for test in tests)
    return None if is_whole is build.FALSE else (replace(loop, body=(write,)), is_whole)

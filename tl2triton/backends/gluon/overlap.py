"""Reorders a loop's products, so that each has scalar work to run beside. `waits.py` then leaves it running."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.backends.gluon._dev import flag
from tl2triton.backends.gluon.fills import depends, only_fills
from tl2triton.backends.gluon.groups import fits_registers
from tl2triton.backends.gluon.liveness import fragment_words
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.expr import Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, If, Let, Parallel, Reduce, Stmt, Store
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.context import Context

_FEWEST_STEPS = 6
"""A shorter loop gains less than its longer code costs."""


def overlap_products(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    if plan.owned:
        return kernel
    for rewrite, what in ((_hoisted, "starts as early as it can"), (_skewed, "runs one step late")):
        for loop in [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, For) and has_product(stmt.body)]:

            def change(stmt: Stmt, scope: Scope) -> Stmt | Block:
                return rewrite(stmt, scope) if isinstance(stmt, For) and stmt.var is loop.var else stmt  # noqa: B023

            body = transform_scoped(kernel.body, context.scope(kernel), change)
            words = fragment_words(body)
            if body != kernel.body and (fits_registers(words, kernel.threads) or words <= fragment_words(kernel.body)):
                kernel = replace(kernel, body=body)
                reason = "the tensor cores then work beside the arithmetic"
                context.note("loop", loop.var.name, f"a product {what}", reason, loop.loc)
    return kernel


def _hoisted(loop: For, scope: Scope) -> Stmt:
    """Moves each product, with its fills, up past the arithmetic that it does not depend on."""
    body = list(loop.body)
    for product in [stmt for stmt in body if isinstance(stmt, Gemm) and not flag("nohoist")]:
        end = start = body.index(product)
        while start and only_fills(body[start - 1]):
            start -= 1
        moved, to = body[start : end + 1], start
        if not all(buffer.on_chip for buffer in visit.buffers((product,))):
            continue
        while to and _is_arithmetic(before := body[to - 1]) and not any(depends(before, stmt) for stmt in moved):
            to -= 1
        while to < start and isinstance(body[to], Let):
            to += 1
        body[to : end + 1] = [*moved, *body[to:start]]
    return loop if tuple(body) == loop.body else replace(loop, body=tuple(body))


def _is_arithmetic(stmt: Stmt) -> bool:
    is_plain = all(isinstance(part, Let | Store | If | Parallel | Reduce) for part in visit.walk((stmt,)))
    return is_plain and all(buffer.space in (Space.FRAGMENT, Space.SHARED) for buffer in visit.written((stmt,)))


def _skewed(loop: For, scope: Scope) -> Stmt | Block:
    """The last product, with what only it needs, runs after the next step's other products have started."""
    lets = tuple(stmt for stmt in loop.body if isinstance(stmt, Let))
    body = [stmt for stmt in loop.body if not isinstance(stmt, Let)]
    products = [stmt for stmt in body if isinstance(stmt, Gemm)]
    if len(products) < 2 or build.as_int(loop.step) != 1 or scope.bounds(trip_count(loop))[1] < _FEWEST_STEPS:
        return loop
    if not all(isinstance(x, Gemm) or _is_arithmetic(x) for x in body) or visit.written(body) & visit.read(lets):
        return loop
    last = products[-1]
    result, operands = last.c.target.buffer, {load.buffer for load in last.b.element.loads}
    tail = [stmt for stmt in body if visit.written((stmt,)) & {result, *operands}]
    front = [stmt for stmt in body if stmt not in tail]
    if tail[-1] is not last or products[-2] in tail or visit.written(tail) & {*visit.buffers(front)} or flag("noskew"):
        return loop
    cut = front.index(products[-2]) + 1
    head, middle = front[:cut], front[cut:]
    passed = ((x, y) for x in tail for y in (*body[body.index(x) :], *head) if y not in tail)
    is_held = result.on_chip and all(load.buffer.space is Space.FRAGMENT for load in last.a.element.loads)
    if not (is_held and middle) or any(depends(x, y) for x, y in passed):
        return loop

    def at(step: Expr, stmts: list[Stmt]) -> Block:
        return visit.clone((*lets, *stmts), {loop.var: step})

    first, end = (Var(f"{loop.var.name}_{name}", loop.var.dtype) for name in ("first", "end"))
    one = build.const(1, loop.var.dtype)
    steps: Block = (
        *at(first, front),
        replace(loop, start=build.add(first, one), stop=end, body=(*lets, *head, *at(build.sub(loop.var, one), tail), *middle)),
        *at(build.sub(end, one), tail),
    )
    if not scope.proves(build.binary("lt", loop.start, loop.stop)):
        steps = (If(build.binary("lt", first, end), steps, loc=loop.loc),)
    return Let(first, loop.start, loc=loop.loc), Let(end, loop.stop, loc=loop.loc), *steps

"""Reorders a loop's products, so that each has scalar work to run beside. `waits.py` then leaves it running."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from tl2triton.backends.gluon.fills import depends, only_fills
from tl2triton.backends.gluon.groups import fits_registers
from tl2triton.backends.gluon.liveness import fragment_words
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.expr import Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, For, Gemm, If, Let, Parallel, Pipeline, Reduce, Stmt, Store
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.context import Context

_FEWEST_STEPS = 6
"""A shorter loop gains less than its longer code costs."""

_Rewrite = Callable[[For, Scope], Stmt | Block]
_Parts = list[tuple[bool, list[Stmt]]]
"""Runs of a loop's statements, each marked as of the step before or not."""


def follow_pipelines(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Gives a loop the `order` and `stage` that its author laid out, where they are two stages and change no value."""

    def change(loop: Stmt, scope: Scope) -> Stmt | Block:
        if not isinstance(loop, For) or not loop.pipeline or context.facts.overlapping:
            return loop
        if not (parts := _laid_out(loop, loop.pipeline)):
            reason = "it needs more buffers than the program has; the back end orders the loop by itself"
            context.note("annotation", "order and stage", "ignored", reason, loop.loc)
            return loop
        plan.laid_out.add(loop.var)
        context.note("loop", loop.var.name, "runs in the order and the stages that are stated", loc=loop.loc)
        return _interleaved(loop, scope, parts)

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _laid_out(loop: For, pipeline: Pipeline) -> _Parts | None:
    """A statement of stage -1 is the producer's, and goes just before the first that needs it."""
    body = _movable(loop) or []
    groups = pipeline.group or [(n,) for n in range(len(body))]
    numbers = sorted(n for group in groups for n in group)
    if not body or numbers != list(range(len(body))) or not len(groups) == len(pipeline.order) == len(pipeline.stage):
        return None
    places = {
        body[n]: (order, stage)
        for group, order, stage in zip(groups, pipeline.order, pipeline.stage, strict=True)
        for n in group
    }
    for position, stmt in reversed(list(enumerate(body))):
        if places[stmt][1] < 0:
            places[stmt] = next((places[x] for x in body[position + 1 :] if depends(stmt, x)), (0, 0))
    if {stage for _, stage in places.values()} != {0, 1}:
        return None
    order = sorted(body, key=lambda stmt: places[stmt][0])
    for x, y in (pair for pair in itertools.combinations(body, 2) if depends(*pair)):
        # One that is a stage later must come before the next step's `x`.
        lag, is_kept = places[y][1] - places[x][1], order.index(x) < order.index(y)
        if lag < 0 or is_kept == bool(lag):
            return None
    return [(places[stmt][1] == 1, [stmt]) for stmt in order]


def overlap_products(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    if plan.owned or context.facts.overlapping:
        return kernel
    for index in [stmt.var for stmt in visit.walk(kernel.body) if isinstance(stmt, For) and has_product(stmt.body)]:
        if index in plan.laid_out:
            continue
        kernel = _tried(kernel, context, index, _hoisted, "a product starts as early as it can") or kernel
        kernel = (
            _tried(kernel, context, index, _skewed, "the last product runs one step late")
            or _tried(kernel, context, index, _rotated, "a step's first products start before the last one ends")
            or kernel
        )
    return kernel


def _tried(kernel: Kernel, context: Context, index: Var, rewrite: _Rewrite, decision: str) -> Kernel | None:
    """The kernel with one loop rewritten, if that changes it and its fragments still fit."""
    loop = next(stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, For) and stmt.var is index)

    def change(stmt: Stmt, scope: Scope) -> Stmt | Block:
        return rewrite(loop, scope) if stmt is loop else stmt

    body = transform_scoped(kernel.body, context.scope(kernel), change)
    if body == kernel.body:
        return None
    if (words := fragment_words(body)) > fragment_words(kernel.body) and not fits_registers(words, kernel.threads):
        return None
    context.note("loop", index.name, decision, "the tensor cores then work beside the arithmetic", loop.loc)
    return replace(kernel, body=body)


def _hoisted(loop: For, scope: Scope) -> Stmt:
    """Moves each product, with its fills, up past the arithmetic that it does not depend on."""
    body = list(loop.body)
    for product in [stmt for stmt in body if isinstance(stmt, Gemm)]:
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


def _movable(loop: For) -> list[Stmt] | None:
    """A loop's statements but for its bindings, if nothing but their buffers orders them."""
    lets = [stmt for stmt in loop.body if isinstance(stmt, Let)]
    body = [stmt for stmt in loop.body if not isinstance(stmt, Let)]
    inner = list(visit.walk(body))
    if not all(isinstance(x, Let | Store | If | Parallel | Reduce | Atomic | Gemm) for x in inner):
        return None
    is_ordered = any(isinstance(x, Atomic) and x.is_ordered for x in inner)
    has_pointers = any(buffer.space is Space.POINTER for buffer in visit.buffers(loop.body))
    is_stuck = is_ordered or has_pointers or visit.written(body) & visit.read(lets) or build.as_int(loop.step) != 1
    return None if is_stuck else body


def _steps_of(loop: For, scope: Scope) -> tuple[list[Stmt], list[Gemm]] | None:
    """The statements of a loop that is worth cutting, and the products among them."""
    body = _movable(loop) or []
    products = [stmt for stmt in body if isinstance(stmt, Gemm)]
    return (body, products) if len(products) > 1 and scope.bounds(trip_count(loop))[1] >= _FEWEST_STEPS else None


def _skewed(loop: For, scope: Scope) -> Stmt | Block:
    """The last product, with what only it needs, runs after the next step's other products have started."""
    if not (found := _steps_of(loop, scope)):
        return loop
    body, (*_, before, last) = found
    result, operands = last.c.target.buffer, {load.buffer for load in last.b.element.loads}
    tail = [stmt for stmt in body if visit.written((stmt,)) & {result, *operands}]
    front = [stmt for stmt in body if stmt not in tail]
    if tail[-1] is not last or before in tail or visit.written(tail) & {*visit.buffers(front)}:
        return loop
    cut = front.index(before) + 1
    head, middle = front[:cut], front[cut:]
    passed = ((x, y) for x in tail for y in (*body[body.index(x) :], *head) if y not in tail)
    is_held = result.on_chip and all(load.buffer.space is Space.FRAGMENT for load in last.a.element.loads)
    if not (is_held and middle) or any(depends(x, y) for x, y in passed):
        return loop
    return _interleaved(loop, scope, [(False, head), (True, tail), (False, middle)])


def _rotated(loop: For, scope: Scope) -> Stmt | Block:
    """What follows a step's last product runs after the next step's first products have started."""
    if not (found := _steps_of(loop, scope)):
        return loop
    body, products = found
    head = list(itertools.takewhile(lambda stmt: stmt in products[:-1] or only_fills(stmt), body))
    while head and head[-1] not in products:
        head.pop()
    cut = body.index(products[-1])
    middle, after = body[len(head) : cut], body[cut + 1 :]
    if not (head and after and middle) or any(depends(x, y) for x in head for y in after):
        return loop
    return _interleaved(loop, scope, [(True, [body[cut]]), (False, head), (True, after), (False, middle)])


def _interleaved(loop: For, scope: Scope, parts: _Parts) -> Block:
    """A loop whose body is `parts`, between the rest of both end steps."""
    lets = tuple(stmt for stmt in loop.body if isinstance(stmt, Let))
    first, end = (Var(f"{loop.var.name}_{name}", loop.var.dtype) for name in ("first", "end"))
    one = build.const(1, loop.var.dtype)

    def at(step: Expr, is_late: bool) -> Block:
        own = {stmt for late, stmts in parts if late == is_late for stmt in stmts}
        return visit.clone((*lets, *(stmt for stmt in loop.body if stmt in own)), {loop.var: step})

    each = (
        visit.clone((*lets, *stmts), {loop.var: build.sub(loop.var, one)}) if late else stmts for late, stmts in parts
    )
    inner = replace(loop, start=build.add(first, one), stop=end, body=(*lets, *itertools.chain(*each)))
    steps: Block = (*at(first, False), inner, *at(build.sub(end, one), True))
    if not scope.proves(build.binary("lt", loop.start, loop.stop)):
        steps = (If(build.binary("lt", first, end), steps, loc=loop.loc),)
    return Let(first, loop.start, loc=loop.loc), Let(end, loop.stop, loc=loop.loc), *steps

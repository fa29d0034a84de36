"""Delays a loop's last product by one step, so that the tensor cores run it beside the next step's arithmetic.

In a chain of products such as attention's, each product otherwise waits for the arithmetic before it, and the
arithmetic for the product before that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, If, Let, Parallel, Reduce, Stmt, Store
from tl2triton.passes.analysis.footprint import WORDS_IN_FOUR_WARPS
from tl2triton.passes.analysis.rewriting import copy_tile, whole_tile
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context

LAUNCHED = Var("launched", BOOL)
"""True, in a way that Triton cannot fold; `codegen.helpers.launched` says why."""

_MAX_WORDS = 224 * 256
"""What two warp groups can hold in registers beside their addresses."""
_MIN_TRIPS = 4


@dataclass(frozen=True)
class _Parts:
    """A loop's body. `tail` ends in the last product, and nothing else in the loop reads what it writes."""

    lets: Block
    head: Block
    middle: Block
    tail: Block


def overlap_products(kernel: Kernel, context: Context) -> Kernel:
    options = context.options
    allowed = context.may_reshape_products
    if options.overlap is False or not (allowed or options.overlap) or kernel.thread in visit.variables(kernel.body):
        return kernel

    def change(loop: Stmt, scope: Scope) -> Stmt | Block:
        if not isinstance(loop, For) or build.as_int(loop.step) != 1 or not (parts := _parts(loop)):
            return loop
        if not options.overlap and not _pays(loop, parts, context):
            return loop
        reason = "the tensor cores then work beside the next step's arithmetic"
        context.note("loop", loop.var.name, "the last product runs one step late", reason, loop.loc)
        return _skewed(loop, parts, scope)

    if sum(isinstance(stmt, Gemm) for stmt in visit.walk(kernel.body)) < 2:
        return kernel
    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _parts(loop: For) -> _Parts | None:
    changing = visit.written(loop.body)
    lets = tuple(stmt for stmt in loop.body if isinstance(stmt, Let))
    body = [stmt for stmt in loop.body if not isinstance(stmt, Let)]
    gemms = [stmt for stmt in body if isinstance(stmt, Gemm)]
    plain = all(isinstance(stmt, Let | Store | If | Parallel | Gemm | Reduce) for stmt in visit.walk(loop.body))
    if not plain or len(gemms) < 2 or changing & visit.read(lets):
        return None
    if any(buffer.space not in (Space.SHARED, Space.FRAGMENT) for buffer in changing):
        return None
    owned = set(visit.buffers(gemms[-1:])) & changing
    tail = [stmt for stmt in body if visit.written((stmt,)) & owned]
    front = [stmt for stmt in body if stmt not in tail]
    if not visit.written(tail) <= owned or owned & visit.read(front) or tail[-1] is not gemms[-1] or gemms[-2] in tail:
        return None
    for stmt in tail:
        later = [other for other in body[body.index(stmt) :] if other not in tail]
        if visit.read((stmt,)) & visit.written(later):
            return None
    cut = front.index(gemms[-2]) + 1
    while cut < len(front) and isinstance(front[cut], If):
        cut += 1
    return _Parts(lets, tuple(front[:cut]), tuple(front[cut:]), tuple(tail))


def _pays(loop: For, parts: _Parts, context: Context) -> bool:
    """Whether there is arithmetic to hide, and one block fills a multiprocessor, so that no other can hide it."""
    last = parts.tail[-1]
    assert isinstance(last, Gemm)
    (rows, columns), depth = last.c.extents, last.a.extents[1]
    alone = rows * (columns + depth) > WORDS_IN_FOUR_WARPS
    fits = (
        rows == 128
        and alone
        and rows * (columns + depth * 5 // 2) <= _MAX_WORDS
        and context.options.num_warps in (None, 8)
    )
    chained = bool(visit.read(parts.tail) & visit.written(parts.head)) and last.a.element.dtype.bits == 16
    return fits and chained and bool(parts.middle) and (constant_trips(loop) or _MIN_TRIPS) >= _MIN_TRIPS


def _skewed(loop: For, parts: _Parts, scope: Scope) -> Block:
    overwritten = [buffer for buffer in visit.buffers(parts.tail) if buffer in visit.written(parts.head)]
    held: dict[Buffer, Buffer] = {buffer: replace(buffer, name=f"last_{buffer.name}") for buffer in overwritten}
    keep = tuple(copy_tile(whole_tile(old), whole_tile(new), parts.tail[0]) for old, new in held.items())

    def from_held(node: Expr) -> Expr:
        return Load(held[node.buffer], node.indices) if isinstance(node, Load) and node.buffer in held else node

    def at(step: Expr, *blocks: Block) -> Block:
        return visit.clone(sum(blocks, parts.lets), {loop.var: step})

    tail, one = visit.rewrite_block(parts.tail, from_held), build.const(1, loop.var.dtype)
    first, end = Var(f"{loop.var.name}_first", loop.var.dtype), Var(f"{loop.var.name}_end", loop.var.dtype)
    body = (*parts.lets, *parts.head, *at(build.sub(loop.var, one), tail), *parts.middle, *keep)
    steps: Block = (
        If(LAUNCHED, at(first, parts.head), loc=loop.loc),
        *at(first, parts.middle, keep),
        replace(loop, start=build.add(first, one), stop=end, body=body),
        *at(build.sub(end, one), tail),
    )
    if not scope.proves(build.binary("lt", loop.start, loop.stop)):
        steps = (If(build.binary("lt", first, end), steps, loc=loop.loc),)
    bounds = ((first, loop.start), (end, loop.stop))
    return (*(Let(var, build.cast(bound, var.dtype), loc=loop.loc) for var, bound in bounds), *steps)

"""Orders a kernel's blocks, and lets a resident program run many, so that its producer loads one during the last."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tl2triton.backends.emit.grid import map_blocks
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.stages import spare_bytes
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel, Swizzle
from tl2triton.ir.stmt import Assume, Atomic, For, Gemm, If, Let, Stmt, While
from tl2triton.passes.analysis.footprint import has_product, most_blocks_per_sm
from tl2triton.passes.analysis.rewriting import inlined, whole_scope
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.context import Context

_PANEL = 8
_ROUNDS_TO_PAIR = 8


@dataclass
class Grid:
    swizzle: Swizzle | None
    scratch: tuple[Buffer, ...] = ()
    persistent: bool = False
    cooperative: bool = False
    programs_per_sm: int = 1


def schedule_blocks(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Not where blocks may wait for one another, since those count on the order in which they start."""
    stmts, scope = list(visit.walk(kernel.body)), whole_scope(kernel, context)
    if any(isinstance(x, While) or (isinstance(x, Atomic) and (x.result or x.order != "relaxed")) for x in stmts):
        return kernel
    along, across = (build.as_int(extent) or 4 * _PANEL for extent in kernel.grid[:2])
    if not kernel.swizzle and sum(isinstance(x, Gemm) for x in stmts) == 1 and along > 2 * _PANEL and across > 2:
        kernel = replace(kernel, swizzle=Swizzle(_PANEL))
        context.note(
            "launch", kernel.name, f"blocks run in panels of {_PANEL}", "they share operands in L2", kernel.loc
        )
    around = [x for x in stmts if isinstance(x, For | If) and has_product((x,))]
    sizes = [inlined(trip_count(x) if isinstance(x, For) else x.condition, scope) for x in around]
    causes = {var for size in sizes for var in size.variables} & {
        var for x in stmts if isinstance(x, Let) for var in visit.bound_by(x)
    }
    causes |= {var for size in sizes for var in size.variables} & set(kernel.blocks)
    is_loaded = any(size.loads for size in sizes) or not causes <= set(kernel.blocks)
    rounds = most_blocks_per_sm(kernel, context)
    has_arrays = any(buffer.space is Space.LOCAL and buffer.count > 1 for buffer in visit.buffers(kernel.body))
    persists = kernel.threads > WARP_GROUP and rounds != 1 and spare_bytes(kernel, context) >= 0 and not has_arrays
    persists = persists and any(isinstance(x, For) for x in around) and not is_loaded and not context.facts.small_grid
    if not causes:
        return _persistent(kernel, context, plan) if persists else kernel
    if len(causes) > 1 or is_loaded or rounds == 1:
        return kernel
    (block,) = causes
    axis = kernel.blocks.index(block)
    count = build.as_int(kernel.grid[axis]) or 0
    if persists and axis == 0 and count % 2 == 0 and count and (rounds or 0) >= _ROUNDS_TO_PAIR and not kernel.swizzle:
        return _persistent(kernel, context, plan, in_pairs=True)
    trips = [size for size in sizes if size.dtype.is_integer]
    if _work(trips, block, build.const(0), scope) >= _work(trips, block, build.const((count or 64) - 1), scope):
        return kernel
    context.note(
        "launch", kernel.name, "the longest blocks start first", "the short ones then fill the end", kernel.loc
    )
    place = Var(block.name, block.dtype)
    blocks = tuple(place if var is block else var for var in kernel.blocks)
    last = build.sub(build.cast(kernel.grid[axis], block.dtype), 1)
    body = (*_placed(block, build.sub(last, place), kernel.grid[axis], kernel), *kernel.body)
    return replace(kernel, blocks=blocks, body=body)  # type: ignore[arg-type]


def _work(trips: list[Expr], block: Var, index: Expr, scope: Scope) -> int:
    """The most steps that a block may take."""
    return sum(scope.bounds(visit.substitute(count, {block: index}))[1] for count in trips)


def _placed(block: Var, value: Expr, extent: Expr, kernel: Kernel) -> tuple[Stmt, ...]:
    """A block's index, which the algebra knows only to be in its range."""
    inside = build.binary("max", build.binary("min", value, build.sub(build.cast(extent, value.dtype), 1)), 0)
    return Let(block, inside, loc=kernel.loc), Assume(build.binary("lt", block, extent), loc=kernel.loc)


def _persistent(kernel: Kernel, context: Context, plan: Plan, in_pairs: bool = False) -> Kernel:
    """With `in_pairs`, a program runs a block from each end of the first axis in turn, which evens out its work."""
    blocks = map_blocks(kernel, replace(context, notes=[]), Grid(kernel.swizzle, persistent=True))
    (total,), (block,), loc = blocks.grid, blocks.programs, kernel.loc
    if build.as_int(total) and math.prod(build.as_int(extent) or 1 for extent in kernel.grid) > INT32.highest // 2:
        return kernel
    resident, program, turn = context.facts.target.multiprocessors, Var("program"), Var("turn")
    bindings, each = dict(blocks.bindings), 2 if in_pairs else 1
    units = build.binary("floordiv", total, each)
    unit = build.add(program, build.mul(build.binary("floordiv", turn, each), resident))
    if in_pairs:
        first, count = kernel.blocks[0], kernel.grid[0]
        pair, is_second = (
            build.binary("floordiv", bindings[first], 2),
            build.binary("eq", build.binary("floormod", turn, 2), 1),
        )
        bindings[first] = build.select(is_second, pair, build.sub(build.sub(count, 1), pair))
    head: list[Stmt] = [Let(block, build.mul(unit, each), loc=loc)]
    for var, value in bindings.items():
        extent = kernel.grid[kernel.blocks.index(var)] if var in kernel.blocks else None
        head += _placed(var, value, extent, kernel) if extent else (Let(var, value, loc=loc),)
    turns = build.mul(build.binary("ceildiv", build.sub(units, program), resident), each)
    loop = For(turn, build.const(0), turns, build.const(1), (*head, *kernel.body), loc=loc)
    plan.block_loop, one = turn, build.const(1)
    reason = "the next block's loads overlap the last one's end" + ", and pairs of them are equally long" * in_pairs
    context.note("launch", kernel.name, "each resident program loops over blocks", reason, loc)
    grid = build.binary("min", units, resident), one, one
    return replace(kernel, grid=grid, blocks=(program, Var("y"), Var("z")), swizzle=None, body=(loop,))

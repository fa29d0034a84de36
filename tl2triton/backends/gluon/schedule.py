"""Orders a kernel's blocks, and lets a resident program run many, so that its producer loads one during the last."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tl2triton.backends.emit.grid import map_blocks, sweeping
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.stages import spare_bytes
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel, Swizzle
from tl2triton.ir.stmt import Assume, Atomic, For, Gemm, If, Let, Stmt, While
from tl2triton.passes.analysis.footprint import has_product, most_blocks_per_sm
from tl2triton.passes.analysis.rewriting import inlined, whole_scope
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.context import Context

_MANY = 64
"""Stands for an extent of the grid that is known only at run time."""
_ROUNDS_TO_PAIR = 8


@dataclass
class Grid:
    swizzle: Swizzle | None
    scratch: Collection[Buffer] = ()
    persistent: bool = False
    cooperative: bool = False
    programs_per_sm: int = 1


def schedule_blocks(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Not where blocks may wait for one another, since those count on the order in which they start."""
    stmts, scope = list(visit.walk(kernel.body)), whole_scope(kernel, context)
    if any(isinstance(x, While) or (isinstance(x, Atomic) and x.is_ordered) for x in stmts):
        return kernel
    if not kernel.swizzle and sum(isinstance(x, Gemm) for x in stmts) == 1:
        kernel = replace(kernel, swizzle=sweeping(kernel))
    around = [x for x in stmts if isinstance(x, For | If) and has_product((x,))]
    sizes = [inlined(trip_count(x) if isinstance(x, For) else x.condition, scope) for x in around]
    used = {var for size in sizes for var in size.variables}
    # Only the hardware can even out blocks whose work depends on data.
    if any(size.loads for size in sizes) or any(isinstance(x, Let) and x.var in used for x in stmts):
        return kernel
    causes, rounds = used.intersection(kernel.blocks), most_blocks_per_sm(kernel, context)
    if rounds == 1 or len(causes) > 1:
        return kernel
    persists = any(isinstance(x, For) for x in around) and _may_persist(kernel, context)
    if not causes:
        return _persistent(kernel, context, plan) if persists else kernel
    (block,) = causes
    axis = kernel.blocks.index(block)
    count = build.as_int(kernel.grid[axis])
    if persists and axis == 0 and count and count % 2 == 0 and (rounds or 0) >= _ROUNDS_TO_PAIR and not kernel.swizzle:
        return _persistent(kernel, context, plan, in_pairs=True)
    trips = [size for size in sizes if size.dtype.is_integer]
    if _work(trips, block, build.const(0), scope) >= _work(trips, block, build.const((count or _MANY) - 1), scope):
        return kernel
    reason = "the short ones then fill the end"
    context.note("launch", kernel.name, "the longest blocks start first", reason, kernel.loc)
    place, extent = Var(block.name, block.dtype), kernel.grid[axis]
    blocks = tuple(place if var is block else var for var in kernel.blocks)
    head = _placed(block, build.sub(build.sub(build.cast(extent, block.dtype), 1), place), extent, kernel)
    return replace(kernel, blocks=blocks, body=(*head, *kernel.body))  # type: ignore[arg-type]


def _may_persist(kernel: Kernel, context: Context) -> bool:
    """Whether a block has a multiprocessor to itself, and room for its results beside the next one's operands."""
    # An array may go to shared memory, which is cleared only once.
    has_arrays = any(buffer.space is Space.LOCAL and buffer.count > 1 for buffer in visit.buffers(kernel.body))
    is_alone = kernel.threads > WARP_GROUP and not context.facts.small_grid
    return is_alone and spare_bytes(kernel, context) >= 0 and not has_arrays


def _work(trips: list[Expr], block: Var, index: Expr, scope: Scope) -> int:
    """The most steps that a block may take."""
    return sum(scope.bounds(visit.substitute(count, {block: index}))[1] for count in trips)


def _placed(block: Var, value: Expr, extent: Expr, kernel: Kernel) -> tuple[Stmt, ...]:
    """A block's index, which the algebra knows only to be in its range."""
    inside = build.binary("max", build.binary("min", value, build.sub(build.cast(extent, value.dtype), 1)), 0)
    return Let(block, inside, loc=kernel.loc), Assume(build.binary("lt", block, extent), loc=kernel.loc)


def _persistent(kernel: Kernel, context: Context, plan: Plan, in_pairs: bool = False) -> Kernel:
    """With `in_pairs`, a program runs a block from each end of the first axis in turn, which evens out its work."""
    blocks = map_blocks(kernel, context, Grid(kernel.swizzle, persistent=True))
    (total,), (block,), loc = blocks.grid, blocks.programs, kernel.loc
    resident, program, turn = context.facts.target.multiprocessors, Var("program"), Var("turn")
    bindings, each = dict(blocks.bindings), 2 if in_pairs else 1
    units = build.binary("floordiv", total, each)
    unit = build.add(program, build.mul(build.binary("floordiv", turn, each), resident))
    if in_pairs:
        first, count = kernel.blocks[0], kernel.grid[0]
        pair = build.binary("floordiv", bindings[first], 2)
        is_second = build.binary("eq", build.binary("floormod", turn, 2), 1)
        bindings[first] = build.select(is_second, pair, build.sub(build.sub(count, 1), pair))
    head: list[Stmt] = [Let(block, build.mul(unit, each), loc=loc)]
    for var, value in bindings.items():
        extent = kernel.grid[kernel.blocks.index(var)] if var in kernel.blocks else None
        head += _placed(var, value, extent, kernel) if extent else (Let(var, value, loc=loc),)
    turns = build.mul(build.binary("ceildiv", build.sub(units, program), resident), each)
    loop = For(turn, build.const(0), turns, build.const(1), (*head, *kernel.body), loc=loc)
    plan.block_loop, one = turn, build.const(1)
    if in_pairs:
        context.note("launch", kernel.name, "blocks run in pairs, a long and a short", "those are equally long", loc)
    grid = build.binary("min", units, resident), one, one
    return replace(kernel, grid=grid, blocks=(program, Var("y"), Var("z")), swizzle=None, body=(loop,))

"""Maps Triton programs to TileLang blocks: swizzling, persistent loops, large grids and scratch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Expr, Var
from tl2triton.ir.program import Kernel, Swizzle
from tl2triton.passes.context import Context

MAX_GRID_YZ = 65535
_PANEL = 8
PANEL_WIDTH = Var("panel_width")
"""The rows of a block's panel, of which there is at least one."""


class GridPlan(Protocol):
    """The part of a back end's plan that decides which program runs which blocks."""

    swizzle: Swizzle | None
    scratch: Collection[Buffer]
    persistent: bool
    cooperative: bool
    programs_per_sm: int


@dataclass(frozen=True)
class BlockMap:
    grid: tuple[Expr, ...]
    programs: tuple[Var, ...]
    """The position on each axis of `grid`."""
    bindings: dict[Var, Expr]
    """The block ids, and the steps towards them, in order."""
    programs_per_sm: int | None = None


def sweeping(kernel: Kernel) -> Swizzle | None:
    """The order for the blocks of a lone product, if its grid is wide enough to need one."""
    along, across = (build.as_int(extent) or _PANEL * 4 for extent in kernel.grid[:2])
    return Swizzle(_PANEL) if along > 2 * _PANEL and across > 2 else None


def map_blocks(kernel: Kernel, context: Context, plan: GridPlan) -> BlockMap:
    grid = tuple(build.cast(extent, INT32) for extent in kernel.grid)
    sizes = [build.as_int(extent) for extent in grid]
    large = any(context.facts.large_grid if size is None else size > MAX_GRID_YZ for size in sizes[1:])
    swizzle = plan.swizzle if 1 not in sizes[:2] else None
    if not (large or swizzle or plan.scratch or plan.persistent):
        rank = max((axis + 1 for axis, size in enumerate(sizes) if size != 1), default=1)
        return BlockMap(grid[:rank], kernel.blocks[:rank], dict.fromkeys(kernel.blocks[rank:], build.const(0)))
    program, (bx, by, bz), (gx, gy) = Var("pid"), kernel.blocks, grid[:2]
    in_plane = program if sizes[2] == 1 else _mod(program, build.mul(gx, gy))
    bindings = {bz: build.const(0) if sizes[2] == 1 else _div(program, build.mul(gx, gy))}
    if swizzle:
        bindings |= _swizzled(in_plane, swizzle, (bx, by), (gx, gy))
        decision = f"blocks run in {swizzle.order} panels of {swizzle.panel}"
        is_asked = any(own.loc == kernel.loc and own.swizzle for own in context.program.kernels)
        reason = "as T.use_swizzle asks" if is_asked else "neighbouring blocks then share operands in L2"
        context.note("launch", kernel.name, decision, reason, kernel.loc)
    else:
        bindings |= (
            {bx: in_plane, by: build.const(0)} if sizes[1] == 1 else {bx: _mod(in_plane, gx), by: _div(in_plane, gx)}
        )
    total = reduce(build.mul, (extent if build.as_int(extent) else build.binary("max", extent, 0) for extent in grid))
    loops = (plan.scratch or plan.persistent) and not plan.cooperative
    if loops:
        reason = (
            "scratch is sized by resident programs"
            if plan.scratch
            else "the next block's loads overlap the last stores"
        )
        context.note("launch", kernel.name, "each resident program loops over blocks", reason, kernel.loc)
    return BlockMap((total,), (program,), bindings, plan.programs_per_sm if loops else None)


def _div(a: build.Operand, b: build.Operand) -> Expr:
    return build.binary("truncdiv", a, b)


def _mod(a: build.Operand, b: build.Operand) -> Expr:
    return build.binary("truncmod", a, b)


def _swizzled(index: Expr, swizzle: Swizzle, blocks: tuple[Var, Var], grid: tuple[Expr, Expr]) -> dict[Var, Expr]:
    """TileLang's order: panels of `swizzle.panel` rows, each swept along its length, odd ones backwards."""
    first, width = int(swizzle.order != "row"), swizzle.panel
    along, across, length, span = blocks[first], blocks[1 - first], grid[first], grid[1 - first]
    panel, place, rows = Var("panel"), Var("place"), PANEL_WIDTH
    step, is_even = _div(place, rows), build.binary("eq", _mod(panel, 2), 0)
    whole = (size := build.as_int(span)) is not None and size % width == 0
    return {
        panel: _div(index, build.mul(length, width)),
        place: _mod(index, build.mul(length, width)),
        rows: build.const(width) if whole else build.binary("min", build.sub(span, build.mul(panel, width)), width),
        along: build.select(is_even, step, build.sub(build.sub(length, 1), step)),
        across: build.add(build.mul(panel, width), _mod(place, rows)),
    }

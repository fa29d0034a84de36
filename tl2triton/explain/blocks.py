"""A picture of the order in which a kernel's blocks run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tl2triton.backends.emit.grid import map_blocks
from tl2triton.backends.tile.plan import Plan
from tl2triton.ir import build, sizes
from tl2triton.ir.program import Kernel, Program
from tl2triton.passes.context import Context

_MAX_SIDE = 32
_DYNAMIC_SIDE = 20
_SIZE = 384


def drawn_grid(kernel: Kernel) -> tuple[int, int]:
    """The first two extents of the grid, or stand-ins where they are large or known only at run time."""
    columns, rows = (max(min(build.as_int(extent) or _DYNAMIC_SIDE, _MAX_SIDE), 1) for extent in kernel.grid[:2])
    return columns, rows


def block_order(program: Program, kernel: Kernel, columns: int, rows: int) -> list[tuple[int, int]]:
    """The block that each program of a grid computes, found by evaluating the compiler's own mapping."""
    kernel = replace(kernel, grid=(build.const(columns), build.const(rows), build.const(1)))
    mapping = map_blocks(kernel, Context(program), Plan(swizzle=kernel.swizzle))
    order = []
    for index in range(columns * rows):
        position = (index,) if len(mapping.programs) == 1 else (index % columns, index // columns)
        values: dict[Any, Any] = dict(zip(mapping.programs, position, strict=True))
        for var, value in mapping.bindings.items():
            values[var] = sizes.evaluate(value, values)
        order.append((values[kernel.blocks[0]], values[kernel.blocks[1]]))
    return order


def picture(order: list[tuple[int, int]], columns: int, rows: int) -> str:
    """An SVG image: each block's colour gives its turn, and a line joins them in order."""
    scale = min(_SIZE // max(columns, rows), 40)
    cells = "".join(
        f'<rect x="{x}" y="{y}" width="1" height="1" fill="hsl({210 - 180 * turn // len(order)} 70% 78%)">'
        f"<title>program {turn}: block ({x}, {y})</title></rect>"
        for turn, (x, y) in enumerate(order)
    )
    path = " ".join(f"{x + 0.5},{y + 0.5}" for x, y in order)
    return (
        f'<svg role="img" aria-label="The order of the blocks" viewBox="0 0 {columns} {rows}" '
        f'width="{columns * scale}" height="{rows * scale}"><g stroke="#fff" stroke-width="0.04">{cells}</g>'
        f'<g pointer-events="none"><polyline points="{path}" fill="none" stroke="#234" stroke-width="0.05"/>'
        f'<circle cx="{order[0][0] + 0.5}" cy="{order[0][1] + 0.5}" r="0.25" fill="#234"/></g></svg>'
    )

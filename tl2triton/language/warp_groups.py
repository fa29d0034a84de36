"""Joins the products that warp groups make in one raw `wgmma`, where their tiles are adjacent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Load, Var
from tl2triton.ir.stmt import Block, Gemm, If, Jump, Tile


def _is_part(part: Tile, whole: Tile, corner: tuple[int, int]) -> bool:
    places = {axis: build.add(own, start) for axis, own, start in zip(whole.axes, part.axes, corner, strict=True)}
    a, b, scope = part.element, visit.substitute(whole.element, places), Scope()
    for axis, extent in zip(part.axes, part.extents, strict=True):
        scope.bind_range(axis, 0, extent)
    if not (isinstance(a, Load) and isinstance(b, Load) and a.buffer is b.buffer):
        return False
    return all(scope.linear(x) == scope.linear(y) for x, y in zip(a.indices, b.indices, strict=True))


def _joined(parts: Sequence[Gemm]) -> Gemm | None:
    first = parts[0]
    (m, n), k = first.c.extents, first.a.extents[1]
    for down in (size for size in range(1, len(parts) + 1) if len(parts) % size == 0):
        corners = ((group % down * m, group // down * n) for group in range(len(parts)))
        if all(
            part.clear is first.clear
            and _is_part(part.a, first.a, (top, 0))
            and _is_part(part.b, first.b, (0, left))
            and _is_part(part.c, first.c, (top, left))
            for part, (top, left) in zip(parts, corners, strict=True)
        ):
            rows, columns = m * down, n * len(parts) // down
            a, b = replace(first.a, extents=(rows, k)), replace(first.b, extents=(k, columns))
            return replace(first, a=a, b=b, c=replace(first.c, extents=(rows, columns)))
    return None


def _replaced(axes: Sequence[Var], body: Block) -> Block:
    alone = {n: x.body[0] for n, x in enumerate(body) if isinstance(x, If) and len(x.body) == 1 and not x.orelse}
    parts = {n: x for n, x in alone.items() if isinstance(x, Gemm) and x.c.axes[0] in axes}
    if len(parts) == len(axes) and (joined := _joined(list(parts.values()))):
        return (*body[: min(parts)], joined, *body[max(parts) + 1 :])
    return tuple(visit.map_blocks(stmt, lambda block: _replaced(axes, block)) for stmt in body)


def join_groups(axes: Sequence[Var], body: Block) -> Block:
    """`axes` has the first axis of each group's result. A jump might keep one of the groups away."""
    return body if any(isinstance(stmt, Jump) for stmt in visit.walk(body)) else _replaced(axes, body)

"""Joins raw `wgmma`s on adjacent tiles: those of several warp groups, and those that follow one another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Load, Var
from tl2triton.ir.stmt import Block, For, Gemm, If, Jump, Stmt, Tile

_MOST_STEPS = 64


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


def _extended(first: Gemm, second: Gemm) -> Gemm | None:
    """One product for two that lie side by side along M, N or K."""
    sizes, others = ((*x.c.extents, x.a.extents[1]) for x in (first, second))
    for axis in range(3):
        top, left, deep = (size * (n == axis) for n, size in enumerate(sizes))
        if (
            all(sizes[n] == others[n] for n in range(3) if n != axis)
            and second.clear is (build.FALSE if deep else first.clear)
            and _is_part(second.a, first.a, (top, deep))
            and _is_part(second.b, first.b, (deep, left))
            and _is_part(second.c, first.c, (top, left))
        ):
            m, n, k = (size + others[n] * (n == axis) for n, size in enumerate(sizes))
            a, b = replace(first.a, extents=(m, k)), replace(first.b, extents=(k, n))
            return replace(first, a=a, b=b, c=replace(first.c, extents=(m, n)))
    return None


@dataclass(eq=False)
class Steps:
    """A rewrite that joins the products which one warp group, or all, make in a row or in a loop."""

    axes: set[Var] = field(default_factory=set)
    """The first axis of each one's result."""

    def __call__(self, body: Block) -> Block:
        out: list[Stmt] = []
        for stmt in body:
            out.append(self._whole(visit.map_blocks(stmt, self)))
            while out[1:] and (x := self._step(out[-2])) and (y := self._step(out[-1])) and (both := _extended(x, y)):
                out[-2:] = [both]
        return tuple(out)

    def _step(self, stmt: Stmt) -> Gemm | None:
        if not (isinstance(stmt, Gemm) and stmt.c.axes[0] in self.axes and stmt.pending is None):
            return None
        operands = (load.buffer.root for x in (stmt.a.element, stmt.clear) for load in x.loads)
        return None if stmt.c.target.buffer.root in operands else stmt

    def _whole(self, loop: Stmt) -> Stmt:
        if not (isinstance(loop, For) and all(map(self._step, loop.body))):
            return loop
        start, stop, step = map(build.as_int, (loop.start, loop.stop, loop.step))
        if start is None or stop is None or not step or len(range(start, stop, step)) > _MOST_STEPS:
            return loop
        turns = ({loop.var: build.const(n, loop.var.dtype)} for n in range(start, stop, step))
        steps = (visit.map_expressions(x, partial(visit.substitute, values=turn)) for turn in turns for x in loop.body)
        return joined[0] if len(joined := self(tuple(steps))) == 1 else loop

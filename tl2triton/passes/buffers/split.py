"""Holds a buffer as several tiles, and splits the loops, products and reductions that run over more than one.

Triton has no slices, and pads each side of a tile to a power of two.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, is_power_of_two
from tl2triton.ir.expr import Buffer, Expr, Load, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Gemm, Parallel, Reduce, Stmt, Tile
from tl2triton.passes.analysis.rewriting import shortened, whole_scope
from tl2triton.passes.analysis.trips import on_chip_accesses
from tl2triton.passes.analysis.uniformity import axes_inside
from tl2triton.passes.buffers.split_plan import Cuts, Rule, Survey, at_powers_of_two, at_slices, pieces, shared_axes
from tl2triton.passes.canonicalize.threads import separate_temporaries
from tl2triton.passes.context import Context


def split_buffers(kernel: Kernel, context: Context) -> Kernel:
    """Expects simplified indices and parallel loops with constant extents."""
    if _has_slices(kernel.body):
        kernel = _cut(kernel, context, at_slices, "it is used in constant slices")
    sides = (n for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm) for n in stmt.a.extents + stmt.b.extents)
    if not all(map(is_power_of_two, sides)):
        kernel = _cut(kernel, context, at_powers_of_two, "a product would spend much of its work on padding")
    return kernel


def _has_slices(body: Block) -> bool:
    extents: dict[Expr, int] = {axis: n for stmt in visit.walk(body) for axis, n in axes_inside(stmt, {}).items()}
    sides = (side for load in on_chip_accesses(body) for side in zip(load.indices, load.buffer.dims, strict=True))
    return any(size > 1 and extents.get(index) != size for index, size in sides)


def _cut(kernel: Kernel, context: Context, rule: Rule, reason: str) -> Kernel:
    cuts = Survey(kernel, whole_scope(kernel, context)).plan(rule)
    if not cuts:
        return kernel
    split = replace(kernel, body=visit.transform(kernel.body, lambda stmt: _split(stmt, cuts)))
    homes = _Homes(cuts, whole_scope(split, context))
    for buffer in dict.fromkeys(line[0] for line in cuts if not isinstance(line, Var)):
        sides = (_described(side) for side in homes.sides(buffer))
        context.note("buffer", buffer.name, f"pieces of {' x '.join(sides)}", reason, buffer.loc)
    return separate_temporaries(replace(split, body=visit.rewrite_block(split.body, homes.element)), context)


def _described(side: list[range]) -> str:
    sizes = [len(piece) for piece in side]
    if len(set(sizes)) > 1:
        return f"({' + '.join(map(str, sizes))})"
    return f"({len(sizes)} * {sizes[0]})" if len(sizes) > 1 else str(sizes[0])


def _split(stmt: Stmt, cuts: Cuts) -> Iterator[Stmt]:
    """A statement, once for each piece of its axes."""
    cut = [axes for axes in shared_axes(stmt) if axes[0] in cuts]
    extents = axes_inside(stmt, {})
    for choice in itertools.product(*(pieces(cuts[axes[0]], extents[axes[0]]) for axes in cut)):
        part = {axis: piece for axes, piece in zip(cut, choice, strict=True) for axis in axes}
        yield from visit.clone((_part(stmt, part),)) if part else (stmt,)


def _part(stmt: Stmt, part: Mapping[Var, range]) -> Stmt:
    """A statement for one piece of each axis. It binds the same variables as the whole."""
    moved = {axis: build.add(axis, build.const(piece.start, axis.dtype)) for axis, piece in part.items()}

    def shift(node: Expr) -> Expr:
        return visit.substitute(node, moved)

    def narrowed(tile: Tile) -> Tile:
        extents = (len(part[axis]) if axis in part else n for axis, n in zip(tile.axes, tile.extents, strict=True))
        return Tile(tile.axes, tuple(extents), shift(tile.element))

    if isinstance(stmt, Parallel):
        sizes = zip(stmt.axes, stmt.extents, strict=True)
        extents = tuple(build.const(len(part[axis])) if axis in part else n for axis, n in sizes)
        body = visit.transform(stmt.body, lambda inner: visit.map_expressions(inner, shift))
        return replace(stmt, extents=extents, body=body, layout=None)
    stmt = visit.map_expressions(stmt, shift, narrowed)
    if isinstance(stmt, Gemm) and part.get(stmt.a.axes[1], range(1)).start:
        return replace(stmt, clear=build.FALSE)
    if isinstance(stmt, Reduce) and part.get(stmt.source.axes[stmt.axis], range(1)).start:
        return replace(stmt, clear=False)
    return stmt


class _Homes:
    """Sends each access to the piece that holds it."""

    def __init__(self, cuts: Cuts, scope: Scope) -> None:
        self.cuts, self.scope = cuts, scope
        self._pieces: dict[tuple[Buffer, tuple[range, ...]], Buffer] = {}

    def sides(self, buffer: Buffer) -> list[list[range]]:
        return [pieces(self.cuts.get((buffer, dim), ()), size) for dim, size in enumerate(buffer.dims)]

    def element(self, node: Expr) -> Expr:
        if not isinstance(node, Load) or not node.buffer.on_chip:
            return node
        buffer, sides = node.buffer, self.sides(node.buffer)
        if all(len(side) == 1 for side in sides):
            return node
        box = tuple(self._piece(side, index) for side, index in zip(sides, node.indices, strict=True))
        if (buffer, box) not in self._pieces:
            numbers = (str(side.index(piece)) for side, piece in zip(sides, box, strict=True) if len(side) > 1)
            shape = tuple(build.const(len(piece)) for piece in box)
            self._pieces[buffer, box] = replace(buffer, name="_".join((buffer.name, *numbers)), shape=shape)
        indices = (
            shortened(build.sub(index, piece.start), self.scope) if piece.start else index
            for index, piece in zip(node.indices, box, strict=True)
        )
        return build.load(self._pieces[buffer, box], indices)

    def _piece(self, side: list[range], index: Expr) -> range:
        """An index that can leave the buffer is under a condition that keeps it in."""
        low, high = (min(max(end, 0), side[-1].stop - 1) for end in self.scope.bounds(index))
        piece = next(piece for piece in side if low in piece)
        assert high in piece, "an access runs over a cut"
        return piece

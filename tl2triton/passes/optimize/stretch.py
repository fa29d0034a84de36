"""Runs several consecutive blocks, or steps of a loop, as one, by making tiles longer along one dimension.

Where `v` counts the blocks or steps, `v` becomes `v * factor + part`, and `part` becomes the top digit of one axis of
each tile operation that depends on it. `A[v * 64 + i]` over 64 rows is then `A[v * 128 + i]` over 128.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, is_power_of_two, scoped
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.stmt import Block, Gemm, Let, Parallel, Reduce, Scan, Stmt, Tile, TileCall

Dimension = Var | tuple[Buffer, int]
"""An axis of a tile operation, or a dimension of an on-chip buffer."""


class Stretch:
    """One stretch of a block of statements. If `possible`, `result()` gives the stretched block.

    The caller shows that the parts are independent, and that a product summed along the stretch may be.
    """

    def __init__(self, body: Block, var: Var, count: Expr, factor: int, scope: Scope) -> None:
        self.factor, self.scope = factor, scope
        self.var, self.part = Var(var.name, var.dtype), Var("part", var.dtype)
        self.count = scope.simplify(build.binary("ceildiv", count, build.const(factor, count.dtype)))
        scope.bind_range(self.var, 0, self.count)
        scope.bind_range(self.part, 0, factor)
        for _ in scoped(body, scope):
            pass
        self.body = self._substituted(body, {var: build.add(build.mul(self.var, factor), self.part)})
        self.buffers: dict[Buffer, Buffer] = {}
        self._extents: dict[Var, int] = {}
        self._ties: list[set[Dimension]] = []
        self._rigid: set[Dimension] = set()
        self.dimensions: set[Dimension] = set()
        for stmt in visit.walk(self.body):
            if visit.is_tile_operation(stmt):
                self._survey(stmt)
        while more := [tie for tie in self._ties if tie & self.dimensions and not tie <= self.dimensions]:
            self.dimensions.update(*more)
        self.possible = bool(self.dimensions) and not self.dimensions & self._rigid and self._fits(self.body)

    def _substituted(self, body: Block, values: dict[Var, Expr]) -> Block:
        def change(node: Expr) -> Expr:
            return node if node.variables.isdisjoint(values) else self.scope.simplify(visit.substitute(node, values))

        out: list[Stmt] = []
        for stmt in body:
            stmt = visit.map_expressions(stmt, change)
            if isinstance(stmt, Let) and self.part in stmt.value.variables and not stmt.value.loads:
                values[stmt.var] = stmt.value
            else:
                out.append(visit.map_blocks(stmt, lambda block: self._substituted(block, values)))
        return tuple(out)

    def _survey(self, operation: Stmt) -> None:
        """Finds which dimensions must grow together, which cannot grow, and which the parts lie along."""
        for axes, nodes in _operands(operation):
            self._extents.update(axes)
            self._rigid.update(axis for axis, extent in axes.items() if not is_power_of_two(extent))
            for load in (load for node in nodes for load in node.loads):
                for dim, index in enumerate(load.indices):
                    along = index.variables & axes.keys()
                    if load.buffer.on_chip:
                        self._ties.append({*along, (load.buffer, dim)})
                        if len(along) != 1 or index.loads or index.variables - along:
                            self._rigid.add((load.buffer, dim))
                    elif len(along) == 1 and self.part in index.variables:
                        self.dimensions.update(along)
        if isinstance(operation, Gemm):
            a, b, c = operation.a.axes, operation.b.axes, operation.c.axes
            self._ties += [{a[0], c[0]}, {a[1], b[0]}, {b[1], c[1]}]
        elif isinstance(operation, Reduce | Scan):
            source = list(operation.source.axes)
            self._rigid.add(source.pop(operation.axis) if isinstance(operation, Reduce) else source[operation.axis])
            self._ties += map(set, zip(source, operation.target.axes, strict=True))
        elif isinstance(operation, TileCall):
            self._rigid.update(visit.bound_by(operation))

    def _dims_of(self, buffer: Buffer) -> list[int]:
        return [dim for dim in range(len(buffer.shape)) if (buffer, dim) in self.dimensions]

    def _differs(self, nodes: Iterable[Expr]) -> bool:
        """Whether the parts may see different values."""
        return any(self.part in n.variables or any(self._dims_of(load.buffer) for load in n.loads) for n in nodes)

    def _fits(self, body: Block) -> bool:
        """Whether each thing that differs between parts has exactly one axis to take them."""
        return all(self._operation_fits(s) if visit.is_tile_operation(s) else self._is_common(s) for s in body)

    def _is_common(self, stmt: Stmt) -> bool:
        same = not isinstance(stmt, Parallel) and not self._differs(visit.expressions(stmt))
        return same and all(map(self._fits, visit.blocks(stmt)))

    def _operation_fits(self, stmt: Stmt) -> bool:
        inside = list(visit.walk((stmt,)))
        if any(isinstance(inner, Parallel) for inner in inside[1:]) or self._differs(_scalars(stmt)):
            return False
        shared = [buffer for buffer in visit.written(inside) if buffer.space in (Space.SHARED, Space.FRAGMENT)]
        collapses = self.grows(stmt) and not isinstance(stmt, Gemm) and not all(map(self._dims_of, shared))
        return not collapses and all(self._operand_fits(axes, nodes) for axes, nodes in _operands(stmt))

    def _operand_fits(self, axes: dict[Var, int], nodes: list[Expr]) -> bool:
        grown = len(self.dimensions & axes.keys())
        doubled = any(len(self._dims_of(load.buffer)) > 1 for node in nodes for load in node.loads)
        return not doubled and (grown == 1 or (grown == 0 and not self._differs(nodes)))

    def grows(self, stmt: Stmt) -> bool:
        return not self.dimensions.isdisjoint(visit.bound_by(stmt))

    def result(self) -> Block:
        def change(stmt: Stmt) -> Stmt:
            if not self.grows(stmt):
                return stmt
            if not isinstance(stmt, Parallel):
                return visit.map_expressions(stmt, lambda node: node, self._tile)
            axes, extents, rewrite = self._longer(stmt.axes)
            body = visit.transform(stmt.body, lambda inner: visit.map_expressions(inner, rewrite))
            return replace(stmt, axes=axes, extents=tuple(map(build.const, extents)), body=body, layout=None)

        return visit.transform(self.body, change)

    def _tile(self, tile: Tile) -> Tile:
        if self.dimensions.isdisjoint(tile.axes):
            return tile
        axes, extents, rewrite = self._longer(tile.axes)
        return Tile(axes, extents, rewrite(tile.element))

    def _longer(self, axes: tuple[Var, ...]) -> tuple[tuple[Var, ...], tuple[int, ...], visit.Rewrite]:
        (old,) = self.dimensions & set(axes)
        assert isinstance(old, Var)
        new, extent = Var(old.name, old.dtype), self._extents[old]
        self.scope.bind_range(new, 0, extent * self.factor)
        part = build.cast(build.binary("floordiv", new, extent), self.part.dtype)
        values: dict[Expr, Expr] = {self.part: part, old: build.binary("floormod", new, extent)}

        def change(node: Expr) -> Expr:
            if not isinstance(node, Load) or not (dims := self._dims_of(node.buffer)):
                return values.get(node, node)
            shape, indices, dim = list(node.buffer.shape), list(node.indices), dims[0]
            indices[dim] = build.add(build.mul(part, shape[dim]), indices[dim])
            shape[dim] = build.mul(shape[dim], self.factor)
            return Load(self.buffers.setdefault(node.buffer, replace(node.buffer, shape=tuple(shape))), tuple(indices))

        rewrite = visit.bottom_up(change)
        extents = tuple(self._extents[axis] * (self.factor if axis is old else 1) for axis in axes)
        return tuple(new if axis is old else axis for axis in axes), extents, lambda n: self.scope.simplify(rewrite(n))


def _operands(operation: Stmt) -> list[tuple[dict[Var, int], list[Expr]]]:
    """Each set of axes that an operation runs over, with the expressions under it."""
    if isinstance(operation, Parallel):
        axes = {axis: build.as_int(n) or 0 for axis, n in zip(operation.axes, operation.extents, strict=True)}
        return [(axes, [node for stmt in visit.walk(operation.body) for node in visit.expressions(stmt)])]
    return [(dict(zip(tile.axes, tile.extents, strict=True)), [tile.element]) for tile in visit.tiles(operation)]


def _scalars(operation: Stmt) -> list[Expr]:
    elements = [tile.element for tile in visit.tiles(operation)]
    return [node for node in visit.expressions(operation) if node not in elements]

"""Finds the left operands that keep two of every four elements, which the sparse tensor cores take as they are."""

from __future__ import annotations

from dataclasses import dataclass

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Expr, Load, Op, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.stmt import Tile

GROUP = 4


@dataclass(frozen=True)
class Sparsity:
    kept: Tile
    """The elements that may not be zero. It has the operand's axes, and half its columns."""
    fields: tuple[tuple[Expr, Expr], ...]
    """For both elements of the group at the operand's axes: the word, and the place of the two bits that place it."""


def sparsity_of(tile: Tile, scope: Scope) -> Sparsity | None:
    node, (_, column), loads, fields = tile.element, tile.axes, list[Load](), list[tuple[Expr, Expr]]()
    while isinstance(node, Op) and node.name == "select" and len(loads) < 2:
        test, value, node = node.args
        if not (isinstance(value, Load) and (found := _field(test, column, scope))):
            return None
        loads.insert(0, value)
        fields.insert(0, found)
    if len(loads) != 2 or node is not build.const(0, node.dtype) or loads[0].buffer is not loads[1].buffer:
        return None
    if any(load.buffer.space is not Space.SHARED or len(load.loads) > 1 for load in tile.element.loads):
        return None
    group = Var("group")
    scope.bind_range(group, 0, tile.extents[1] // GROUP)

    def forms(nodes: tuple[Expr, ...]) -> list[list[Linear]]:
        """At each of a group's columns."""
        places = ({column: build.add(build.mul(group, GROUP), n)} for n in range(GROUP))
        return [[scope.linear(scope.simplify(visit.substitute(x, at))) for x in nodes] for at in places]

    shared = (*(x for load in loads for x in load.indices), *(x for field in fields for x in field))
    rows = forms(shared)
    if any((x - y).constant != 0 for row in rows for x, y in zip(row, rows[0], strict=True)):
        return None
    first, second = (forms(load.indices)[0] for load in loads)
    steps = [(y - x).constant for x, y in zip(first, second, strict=True)]
    if sorted(steps, key=str) != [0] * (len(steps) - 1) + [1]:
        return None
    moved = (x + Linear({column: 1}) - Linear({group: 2}) if step else x for x, step in zip(first, steps, strict=True))
    kept = Load(loads[0].buffer, tuple(form.expr() for form in moved))
    extents = tile.extents[0], tile.extents[1] // 2
    return None if group in kept.variables else Sparsity(Tile(tile.axes, extents, kept), tuple(fields))


def _field(test: Expr, column: Var, scope: Scope) -> tuple[Expr, Expr] | None:
    """The word and the shift of `word >> shift & 3 == column % 4`."""
    match test:
        case Op("eq", (Op("and", (Op("shr", (word, shift)), mask)), place)) if build.as_int(mask) == 3:
            gap = scope.linear(place) - scope.linear(build.binary("floormod", column, GROUP))
            return (word, shift) if gap.constant == 0 else None
    return None

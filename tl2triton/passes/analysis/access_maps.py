"""How an on-chip access lays loop axes over a buffer, bit by bit.

Axes and dimensions are padded to powers of two. An index such as `i * 32 + j`, `j // 32` or `2 * c + 1` then only
moves runs of bits, so the access is a reshape, a permutation and a broadcast of the tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from tl2triton.ir import build
from tl2triton.ir.algebra import Scope, is_power_of_two, padded
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Var

Varies = Callable[[Expr], frozenset[Var]]


@dataclass(frozen=True)
class Field:
    """A digit of an index that is the digit `(axis // low) % size` of a loop axis."""

    axis: Var
    low: int
    size: int


@dataclass(frozen=True)
class Gap:
    """A digit of an index that no axis runs over: `value` selects one of its `size` places."""

    value: Expr
    size: int


@dataclass(frozen=True)
class Placement:
    """For each dimension of the buffer, its digits from the most significant."""

    dims: tuple[tuple[Field | Gap, ...], ...]
    kind: Literal["direct", "pick", "gather"]
    """"direct" has no gap. In a "pick", each part of the tile decides by itself whether it is selected."""
    lanes: int
    """The size of the one-hot tensor that would write this access."""

    @property
    def fields(self) -> list[Field]:
        return [digit for dim in self.dims for digit in dim if isinstance(digit, Field)]

    @property
    def gaps(self) -> list[Gap]:
        return [digit for dim in self.dims for digit in dim if isinstance(digit, Gap)]


def tile_shape(buffer: Buffer) -> tuple[int, ...]:
    """The shape of the Triton tensor that holds a buffer."""
    return tuple(padded(extent) for extent in buffer.dims if extent > 1)


def place(load: Load, axes: Mapping[Var, int], scope: Scope, varies: Varies | None = None) -> Placement:
    """Matches an access against loop axes, given with their extents."""
    varies = varies or (lambda node: node.variables & axes.keys())  # type: ignore[assignment,return-value]
    assert varies is not None
    dims: list[tuple[Field | Gap, ...]] = []
    taken: list[Field] = []
    for index, extent in zip(load.indices, load.buffer.dims, strict=True):
        size, used = padded(extent), [field.axis for field in taken]
        if isinstance(index, Var) and size > 1 and padded(axes.get(index, 0)) == size and index not in used:
            taken.append(Field(index, 1, size))
            dims.append((taken[-1],))
            continue
        found = (_digits(index, size, axes, scope, varies, narrow) for narrow in (False, True))
        digits = () if size == 1 else next((d for d in found if d and not _overlap(d, taken)), (Gap(index, size),))
        taken += [digit for digit in digits if isinstance(digit, Field)]
        dims.append(digits)
    gaps = [digit for dim in dims for digit in dim if isinstance(digit, Gap)]
    loose = {axis for gap in gaps for axis in varies(gap.value)}
    covered = {axis: math.prod(field.size for field in taken if field.axis is axis) for axis in loose}
    extra = math.prod(padded(axes[axis]) // covered[axis] for axis in loose)
    lanes = extra * math.prod(padded(extent) for extent in load.buffer.dims)
    return Placement(tuple(dims), "gather" if extra > 1 else "pick" if gaps else "direct", lanes)


def _overlap(digits: tuple[Field | Gap, ...], taken: list[Field]) -> bool:
    fields = sorted((*taken, *(d for d in digits if isinstance(d, Field))), key=lambda f: (id(f.axis), f.low))
    return any(a.axis is b.axis and a.low * a.size > b.low for a, b in zip(fields, fields[1:], strict=False))


def _field(atom: Expr, axes: Mapping[Var, int]) -> Field | None:
    if isinstance(atom, Var):
        return Field(atom, 1, padded(axes[atom])) if atom in axes else None
    if not isinstance(atom, Op) or atom.name not in ("floordiv", "floormod"):
        return None
    inner, n = _field(atom.args[0], axes), build.as_int(atom.args[1])
    if inner is None or n is None or not is_power_of_two(n):
        return None
    if atom.name == "floormod":
        return Field(inner.axis, inner.low, min(inner.size, n))
    return Field(inner.axis, inner.low * n, max(inner.size // n, 1))


def _digits(
    index: Expr, size: int, axes: Mapping[Var, int], scope: Scope, varies: Varies, narrow: bool
) -> tuple[Field | Gap, ...] | None:
    """With `narrow`, a field is only as wide as the enclosing conditions allow it to be."""
    placed: list[tuple[int, Field]] = []
    if isinstance(index, Var) and index in axes:
        terms, rest = {index: 1}, build.as_expr(0)
    else:
        varying, uniform = scope.linear(index).partition(lambda atom: bool(varies(atom)))
        terms, rest = dict(varying.terms), uniform.expr()  # type: ignore[arg-type]
    for atom, weight in terms.items():
        field = _field(atom, axes)
        if field is None or not is_power_of_two(weight):
            return None
        width = min(field.size, max(size // weight, 1), padded(scope.bounds(atom)[1] + 1) if narrow else size)
        if width > 1:
            if scope.linear(_digit(rest, weight, width)).constant != 0:
                return None
            placed.append((weight, Field(field.axis, field.low, width)))
    digits: list[Field | Gap] = []
    top = size
    for weight, field in sorted(placed, key=lambda item: -item[0]):
        end = weight * field.size
        if end > top:
            return None
        if end < top:
            digits.append(Gap(scope.simplify(_digit(rest, end, top // end)), top // end))
        digits.append(field)
        top = weight
    if top > 1:
        digits.append(Gap(scope.simplify(_digit(rest, 1, top)) if placed else rest, top))
    return tuple(digits)


def _digit(value: Expr, weight: int, size: int) -> Expr:
    return build.binary("floormod", build.binary("floordiv", value, weight), size)

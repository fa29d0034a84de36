"""Finds the expression of the source's names that gives a number, from what the number is as they vary."""

from __future__ import annotations

import ast
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from tl2triton.codegen.standalone.trees import constant, filled
from tl2triton.ir.algebra import padded

Point = tuple[Mapping[str, Any], Any]
"""The value of each name, and the number."""

_MOST_NAMES, _MOST_CANDIDATES = 4, 8


@dataclass(frozen=True)
class _Factor:
    text: str
    """Of the names `a` and `b`. Where the quotient must be rounded up, `cdiv` does it."""
    compute: Callable[..., Any]
    cost: int
    divides: bool = False


_OF_ONE = (
    _Factor("a", lambda a: a, 0),
    _Factor("a", lambda a: Fraction(1, a), 2, divides=True),
    _Factor("triton.next_power_of_2(a)", padded, 2),
    _Factor("a * a", lambda a: a * a, 3),
)
_OF_TWO = (
    _Factor("cdiv(a, b)", lambda a, b: -(-a // b), 1),
    _Factor("a + b", lambda a, b: a + b, 2),
    _Factor("a - b", lambda a, b: a - b, 3),
    _Factor("triton.next_power_of_2(a + b)", lambda a, b: padded(a + b), 3),
)
_Product = tuple[tuple[_Factor, tuple[str, ...]], ...]


def _products(names: Sequence[str]) -> Iterator[_Product]:
    """Each product in which every name stands once."""
    if not names:
        yield ()
        return
    first, *others = names
    for rest in _products(others):
        yield from (((factor, (first,)), *rest) for factor in _OF_ONE)
    for second in others:
        for rest in _products([name for name in others if name != second]):
            for factor in _OF_TWO:
                pairs = [(first, second), (second, first)][: 1 if "+" in factor.text else 2]
                yield from (((factor, pair), *rest) for pair in pairs)


def _scale(product: _Product, offset: int, points: Sequence[Point]) -> Fraction | None:
    """What the product must be multiplied by, if that is the same whole number or reciprocal at every point."""
    scale = None
    for values, number in points:
        value = math.prod(factor.compute(*(values[name] for name in names)) for factor, names in product)
        if scale is None and value:
            scale = Fraction(number - offset) / value
            if scale <= 0 or 1 not in (scale.numerator, scale.denominator):
                return None
        elif scale is None or scale * value != number - offset:
            return None
    return scale


def _integer(points: Sequence[Point], names: Sequence[str], cdiv: str, always_cdiv: bool) -> ast.expr | None:
    names = [name for name in names if all(type(x.get(name)) is int and x[name] > 0 for x, _ in points)]
    best: Any = None
    for count in range(1, _MOST_NAMES + 1):
        if best and best[0] <= 2 * count:
            break
        for chosen in itertools.combinations(names[:_MOST_CANDIDATES], count):
            for product, offset in itertools.product(_products(chosen), (0, -1, 1)):
                cost = 2 * count + sum(factor.cost for factor, _ in product) + 2 * abs(offset)
                if (not best or cost < best[0]) and (scale := _scale(product, offset, points)):
                    cost += 3 * (scale != 1)
                    best = (cost, product, scale, offset) if not best or cost < best[0] else best
    if not best:
        return None
    _, product, scale, offset = best
    above, below = list[Any](), list[Any]()
    for factor, own in product:
        text = factor.text.replace("cdiv", cdiv)
        if "cdiv" in text and not always_cdiv and all(values[own[0]] % values[own[1]] == 0 for values, _ in points):
            text = "a // b"
        (below if factor.divides else above).append(filled(text, **dict(zip("ab", map(constant, own), strict=False))))
    above += [ast.Constant(scale.numerator)] * (scale.numerator > 1 or not above)
    below += [ast.Constant(scale.denominator)] * (scale.denominator > 1)
    top, *bottom = (reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), part) for part in (above, below) if part)
    node = ast.BinOp(top, ast.FloorDiv(), bottom[0]) if bottom else top
    return ast.BinOp(node, ast.Add() if offset > 0 else ast.Sub(), ast.Constant(1)) if offset else node


def _as_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0] if abs(number) < 3e38 else number


def _float(points: Sequence[Point], names: Sequence[str], rounded: Callable[[float], float]) -> ast.expr | None:
    for text, compute in (("a", float), ("1.0 / a", lambda a: 1 / a)):
        for name in (name for name in names if all(values.get(name) for values, _ in points)):
            if all(rounded(compute(values[name])) == rounded(number) for values, number in points):
                is_float = text != "a" or all(isinstance(values[name], float) for values, _ in points)
                return filled(text if is_float else "float(a)", a=constant(name))
    return None


def formula(
    points: Sequence[Point], names: Sequence[str], cdiv: str, always_cdiv: bool = False, single: bool = False
) -> ast.expr | None:
    """The simplest expression of `names` that gives the number at every point, with the same Python type.

    `cdiv` is the function that rounds a quotient up. With `single`, floats need agree only as 32-bit ones.
    """
    kinds = {type(number) for _, number in points}
    if kinds == {int}:
        return _integer(points, names, cdiv, always_cdiv)
    numbers = [name for name in names if all(type(values.get(name)) in (int, float) for values, _ in points)]
    return _float(points, numbers, _as_float32 if single else float) if kinds == {float} else None

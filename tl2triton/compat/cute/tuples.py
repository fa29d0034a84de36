"""Nested tuples whose leaves are integers, sizes, or steps along an axis of a coordinate."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tl2triton.frontend.values import expr
from tl2triton.ir.algebra import Scope

__all__ = ["E", "IntTuple", "ScaledBasis", "compatible", "congruent", "flatten_to_tuple", "from_python", "product"]
__all__ += ["to_python"]


@dataclass(frozen=True)
class ScaledBasis:
    """`value` steps along the axis at the path `mode` of a nested coordinate."""

    value: Any
    mode: Any

    def __post_init__(self) -> None:
        vars(self)["mode"] = flatten_to_tuple(self.mode)

    def __mul__(self, factor: Any) -> ScaledBasis:
        return ScaledBasis(self.value * factor, self.mode)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "@".join(map(str, (self.value, *reversed(self.mode))))


def E(mode: Any) -> ScaledBasis:
    return ScaledBasis(1, mode)


@dataclass(frozen=True)
class IntTuple:
    """A nested tuple whose `+` adds leaf by leaf."""

    value: Any

    def __add__(self, other: Any) -> IntTuple:
        return IntTuple(add(self.value, to_python(other)))

    def __mul__(self, other: Any) -> IntTuple:
        return IntTuple(scale(self.value, to_python(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        is_tuple = isinstance(self.value, tuple)
        return f"({','.join(repr(IntTuple(item)) for item in self.value)})" if is_tuple else str(self.value)

    @staticmethod
    def parse(text: str) -> IntTuple:
        def step(leaf: Any) -> Any:
            value, *path = map(int, leaf.split("@"))
            return ScaledBasis(value, path[::-1]) if path else value

        if not re.fullmatch(r"[-\d@(),\s]+", text):
            raise ValueError(f"{text!r} is no tuple of integers")
        nested = ast.literal_eval(re.sub(r"[-\d@]+", r"'\g<0>'", text).replace(")", ",)").strip())
        return IntTuple(shaped(nested, map(step, flatten_to_tuple(nested))))


def to_python(t: Any) -> Any:
    return t.value if isinstance(t, IntTuple) else tuple(map(to_python, t)) if isinstance(t, list | tuple) else t


def from_python(value: Any) -> IntTuple:
    return IntTuple(to_python(value))


def flatten_to_tuple(value: Any) -> tuple[Any, ...]:
    value = to_python(value)
    return tuple(leaf for item in value for leaf in flatten_to_tuple(item)) if isinstance(value, tuple) else (value,)


def shaped(profile: Any, leaves: Iterator[Any]) -> Any:
    """The next leaves, nested as `profile` is."""
    return tuple(shaped(item, leaves) for item in profile) if isinstance(profile, tuple) else next(leaves)


def product(shape: Any) -> Any:
    return math.prod(flatten_to_tuple(shape))


def same(a: Any, b: Any) -> bool:
    if isinstance(a, ScaledBasis) and isinstance(b, ScaledBasis):
        return a.mode == b.mode and same(a.value, b.value)
    if any(isinstance(side, ScaledBasis | tuple) for side in (a, b)):
        return False
    return a == b if isinstance(a - b, int) else Scope().bounds(expr(a - b)) == (0, 0)


def _coordinate(value: Any) -> Any:
    if not isinstance(value, ScaledBasis):
        return value
    nested = value.value
    for axis in reversed(value.mode):
        nested = (*[0] * axis, nested)
    return nested


def add(a: Any, b: Any) -> Any:
    a, b = _coordinate(a), _coordinate(b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(itertools.starmap(add, itertools.zip_longest(a, b, fillvalue=0)))
    return b if same(a, 0) else a if same(b, 0) else a + b


def scale(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(b, tuple | ScaledBasis) else (a, b)
    return tuple(scale(item, b) for item in a) if isinstance(a, tuple) else a * b


def congruent(a: Any, b: Any) -> bool:
    """Whether the two are nested alike."""
    a, b = (shaped(to_python(side), itertools.repeat(0)) for side in (a, b))
    return a == b


def compatible(a: Any, b: Any) -> bool:
    """Whether every coordinate of the shape `a` is one of `b`."""
    a, b = to_python(a), to_python(b)
    if not isinstance(a, tuple):
        return same(a, product(b))
    return isinstance(b, tuple) and len(a) == len(b) and all(map(compatible, a, b))

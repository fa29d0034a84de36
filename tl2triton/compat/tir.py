"""The names of `tvm.tirx` that kernels touch, where `T` has none of the same name and meaning."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tl2triton.language as T
from tl2triton.frontend import arrays, builder, functions, parameters, values
from tl2triton.ir import expr

PrimExpr, PrimFunc = values.Symbolic, functions.PrimFunc
Buffer, BufferRegion = arrays.Array, arrays.Region
FloorDiv, FloorMod = indexdiv, indexmod = operator.floordiv, operator.mod


def all(*conditions: Any) -> Any:
    return functools.reduce(T.And, conditions)


def any(*conditions: Any) -> Any:
    return functools.reduce(T.Or, conditions)


def const(value: Any, dtype: Any = None, span: Any = None) -> Any:
    return values.wrap(values.parts_of(value)) if dtype is None else values.cast(value, dtype)


class _Kind(type):
    """A constructor that `isinstance` also accepts, though all scalars are of one class here."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, values.Value) and cls.holds(values.expr(value))  # type: ignore[attr-defined]


class Var(metaclass=_Kind):
    def __new__(cls, name: str, dtype: Any = "int32", span: Any = None) -> Any:
        return functions.Variable(name, dtype)

    @staticmethod
    def holds(node: expr.Expr) -> bool:
        return isinstance(node, expr.Var)


class IntImm(metaclass=_Kind):
    def __new__(cls, dtype: Any, value: Any, span: Any = None) -> Any:
        return const(value, dtype)

    @staticmethod
    def holds(node: expr.Expr) -> bool:
        return isinstance(node, expr.Const) and not node.dtype.is_float


class FloatImm(IntImm):
    @staticmethod
    def holds(node: expr.Expr) -> bool:
        return isinstance(node, expr.Const) and node.dtype.is_float


SizeVar = Var


def decl_buffer(*args: Any, **kwargs: Any) -> arrays.Array:
    """Outside a program, a buffer that only has a shape and a type, as the makers of layouts want."""
    return (_free_buffer if builder.active() is None else T.decl_buffer)(*args, **kwargs)


def _free_buffer(shape: Any, dtype: Any = "float32", name: str = "buffer", *, scope: str = "global") -> arrays.Array:
    element = values.dtype(dtype)
    space = expr.Space(scope.split(".")[-1 if "fragment" in scope else 0])
    return arrays.Array(expr.Buffer(name, element.element, parameters.sizes(shape), space), element)


@dataclass(frozen=True)
class IndexMap:
    """A function from indices to indices."""

    function: Callable[..., Any]
    ndim: int

    @staticmethod
    def from_func(mapping_function: Callable[..., Any], ndim: int | None = None, **options: Any) -> IndexMap:
        return IndexMap(mapping_function, ndim or len(inspect.signature(mapping_function).parameters))

    def map_indices(self, indices: Sequence[Any]) -> list[Any]:
        if len(indices) != self.ndim:
            raise ValueError(f"the map takes {self.ndim} indices, got {len(indices)}")
        result = self.function(*indices)
        return list(result) if isinstance(result, list | tuple) else [result]

    def map_shape(self, shape: Sequence[Any]) -> list[Any]:
        return T.Layout(shape, self.function).get_output_shape()


class Range:
    """From `begin` up to `end`, or from 0 up to a single argument."""

    def __init__(self, begin: Any, end: Any = None, span: Any = None) -> None:
        self.min: Any = 0 if end is None else begin
        self.extent = begin if end is None else end - begin

    @staticmethod
    def from_min_extent(min_value: Any, extent: Any, span: Any = None) -> Range:
        made = Range(extent)
        made.min = min_value
        return made

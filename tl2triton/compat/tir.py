"""The names of `tvm.tirx` that kernels touch, where `T` has none of the same name and meaning."""

from __future__ import annotations

import functools
import operator
from typing import Any

import tl2triton.language as T
from tl2triton.frontend import arrays, functions, values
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

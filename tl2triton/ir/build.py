"""Typed constructors for expressions: TileLang's conversion rules, with constants folded."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tl2triton.errors import CompileError
from tl2triton.ir import ops
from tl2triton.ir.dtypes import BOOL, E8M0, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, promote
from tl2triton.ir.expr import Apply, Buffer, Const, Expr, Load, Op

Operand = Expr | bool | int | float

TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)


def const(value: bool | int | float, dtype: DType | None = None) -> Const:
    """A constant, converted to `dtype`. With none, a float is fp32 and an int the first of int32, int64 that fits."""
    return _integer(value, dtype) if type(value) is int else _converted(value, dtype)


def _converted(value: bool | int | float, dtype: DType | None) -> Const:
    if dtype is None:
        if isinstance(value, bool | float):
            dtype = BOOL if isinstance(value, bool) else FLOAT32
        else:
            dtype = next((t for t in (INT32, INT64, UINT64) if t.lowest <= value <= t.highest), None)
            if dtype is None:
                raise CompileError(f"the integer {value} does not fit in 64 bits")
    if dtype is BOOL:
        return Const(bool(value), BOOL)
    if dtype.is_float:
        return Const(_rounded(float(value), dtype), dtype)
    whole = (
        int(value) if math.isfinite(value) else 0 if value != value else dtype.highest if value > 0 else dtype.lowest
    )
    return Const((whole - dtype.lowest) % (1 << dtype.bits) + dtype.lowest, dtype)


_integer = lru_cache(maxsize=1024)(_converted)


def _rounded(value: float, dtype: DType) -> float:
    if dtype is FLOAT64 or value != value:
        return value
    if dtype.bits <= 8:
        value = min(max(abs(value) if dtype is E8M0 else value, dtype.lowest), dtype.highest)
    if dtype is E8M0:
        return 2.0 ** math.ceil(math.log2(value))
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype.numpy))


def as_expr(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def as_int(value: Operand) -> int | None:
    """The value of an integer constant, else None."""
    if isinstance(value, Const):
        return int(value.value) if value.dtype.is_integer else None
    return value if isinstance(value, int) else None


def cast(value: Operand, dtype: DType) -> Expr:
    if not isinstance(value, Expr):
        return const(value, dtype)
    if value.dtype is dtype:
        return value
    return const(value.value, dtype) if isinstance(value, Const) else Op("cast", (value,), dtype)


def reinterpret(value: Operand, dtype: DType) -> Expr:
    value = as_expr(value)
    if value.dtype.bits != dtype.bits:
        raise CompileError(f"cannot reinterpret {value.dtype} as {dtype}: their widths differ")
    if isinstance(value, Op) and value.name == "reinterpret":
        value = value.args[0]
    if value.dtype is dtype:
        return value
    if BOOL in (dtype, value.dtype) or (dtype.is_integer and value.dtype.is_integer):
        return cast(value, dtype)
    if isinstance(value, Const) and value.value == value.value:
        folded = np.array(value.value, value.dtype.numpy).view(dtype.numpy).item()
        if folded == folded:
            return Const(folded, dtype)
    return Op("reinterpret", (value,), dtype)


def unify(*values: Operand) -> tuple[Expr, ...]:
    """The operands, converted to their common type."""
    if isinstance(values[0], Expr) and all(getattr(value, "dtype", None) is values[0].dtype for value in values):
        return values  # type: ignore[return-value]
    dtype = reduce(promote, (as_expr(value).dtype for value in values))
    return tuple(cast(value, dtype) for value in values)


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "xor", *ops.COMPARISONS)},
    "div": operator.truediv,
    "floormod": operator.mod,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - b * _truncdiv(a, b),
    "ceildiv": lambda a, b: -(-a // b),
    "min": lambda a, b: b if a != a else min(a, b),
    "max": lambda a, b: b if a != a else max(a, b),
    "and": operator.and_,
    "or": operator.or_,
    "shl": lambda a, b: a << min(b, 64),
    "shr": operator.rshift,
}
_INTEGER_ONLY = ("floordiv", "floormod", "truncdiv", "truncmod", "ceildiv", *ops.BITWISE)
_RIGHT_IDENTITY = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "floordiv": 1,
    "truncdiv": 1,
    "ceildiv": 1,
    "shl": 0,
    "shr": 0,
    "or": 0,
}


def binary(name: str, left: Operand, right: Operand) -> Expr:
    """An arithmetic, comparison or bitwise operation."""
    a, b = as_expr(left), as_expr(right)
    if name in _INTEGER_ONLY and (a.dtype.is_float or b.dtype.is_float):
        raise CompileError(f"{name} needs integers, got {a.dtype} and {b.dtype}", hint="convert with T.cast first")
    if name in ("shl", "shr") and isinstance(b, Const) and a.dtype is not BOOL:
        b = cast(b, a.dtype)
    else:
        a, b = unify(left, right)
    if a.dtype is BOOL and name not in ("and", "or", "xor", "eq", "ne"):
        a, b = cast(a, INT32), cast(b, INT32)
    if name == "div" and not a.dtype.is_float:
        raise CompileError("`/` between integers is ambiguous", hint="use `//`, or convert one side with T.cast")
    dtype = BOOL if name in ops.COMPARISONS else a.dtype
    if isinstance(a, Const) and isinstance(b, Const):
        try:
            return const(_FOLDS[name](a.value, b.value), dtype)
        except (ZeroDivisionError, ValueError):
            pass
    return _without_identity(name, a, b) or Op(name, (a, b), dtype)


def _without_identity(name: str, a: Expr, b: Expr) -> Expr | None:
    if a.dtype is BOOL and name in ("and", "or"):
        absorbing, neutral = (FALSE, TRUE) if name == "and" else (TRUE, FALSE)
        return absorbing if absorbing in (a, b) else b if a in (neutral, b) else a if b is neutral else None
    x, y = as_int(a), as_int(b)
    if y is not None and y == _RIGHT_IDENTITY.get(name):
        return a
    if x is not None and name in ("add", "mul", "or") and x == _RIGHT_IDENTITY[name]:
        return b
    if (name == "mul" and 0 in (x, y)) or (name in ("floormod", "truncmod") and y == 1):
        return const(0, a.dtype)
    return None


def unary(name: str, value: Operand) -> Expr:
    """`neg`, `abs`, `not`, `isnan`, `popcount` or `clz`."""
    x = as_expr(value)
    if name == "isnan":
        return Op(name, (x,), BOOL) if x.dtype.is_float else FALSE
    if x.dtype.is_float and name not in ("neg", "abs"):
        raise CompileError(f"{name} needs an integer or a bool, got {x.dtype}")
    if x.dtype is BOOL and name != "not":
        x = cast(x, INT32)
    if isinstance(x, Const) and name in ("neg", "abs", "not"):
        flipped = not x.value if x.dtype is BOOL else -x.value - 1
        return const({"neg": -x.value, "abs": abs(x.value), "not": flipped}[name], x.dtype)
    if name == "not" and isinstance(x, Op):
        if x.name == "not":
            return x.args[0]
        if x.name in _OPPOSITE and not x.args[0].dtype.is_float:
            return Op(_OPPOSITE[x.name], x.args, BOOL)
    return Op(name, (x,), x.dtype)


_OPPOSITE = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}


def select(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    condition = cast(condition, BOOL)
    a, b = unify(then, otherwise)
    if isinstance(condition, Const) or a is b:
        return a if condition is TRUE else b
    return Op("select", (condition, a, b), a.dtype)


def function(name: str, *values: Operand) -> Expr:
    """A row of `ops.FUNCTIONS`. Integer operands become fp32."""
    row = ops.function_of(name)
    assert row is not None, name
    if len(values) != row.arity:
        raise CompileError(f"{name} takes {row.arity} operand(s), got {len(values)}")
    args = unify(*values)
    if not args[0].dtype.is_float:
        args = tuple(cast(arg, FLOAT32) for arg in args)
    if all(isinstance(arg, Const) for arg in args):
        with np.errstate(all="ignore"):
            return const(float(row.reference(*(arg.value for arg in args))), args[0].dtype)  # type: ignore[attr-defined]
    return Op(name, args, args[0].dtype)


def rebuild(node: Expr, operands: Sequence[Expr]) -> Expr:
    """`node` with other operands, folded again."""
    args = tuple(operands)
    if args == node.operands:
        return node
    if isinstance(node, Load):
        return Load(node.buffer, args)
    if isinstance(node, Apply):
        return Apply(node.function, args, node.dtype)
    assert isinstance(node, Op)
    if node.name in _FOLDS:
        return binary(node.name, *args)
    if node.name in ("cast", "reinterpret"):
        return (cast if node.name == "cast" else reinterpret)(args[0], node.dtype)
    if node.name == "select":
        return select(*args)
    if node.name in ("philox", "address"):
        return Op(node.name, args, node.dtype)
    return function(node.name, *args) if ops.function_of(node.name) else unary(node.name, *args)


def load(buffer: Buffer, indices: Iterable[Operand]) -> Load:
    return Load(buffer, tuple(as_expr(index) for index in indices))


def add(a: Operand, b: Operand) -> Expr:
    return binary("add", a, b)


def sub(a: Operand, b: Operand) -> Expr:
    return binary("sub", a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return binary("mul", a, b)


def all_of(conditions: Iterable[Operand]) -> Expr:
    return reduce(lambda a, b: binary("and", a, b), map(as_expr, conditions), as_expr(True))


def bounds_tests(element: Load) -> list[Expr]:
    """The conditions under which each index is inside its buffer."""
    axes = zip(element.indices, element.buffer.shape, strict=True)
    return [test for index, extent in axes for test in (binary("ge", index, 0), binary("lt", index, extent))]


def identity(combiner: str, dtype: DType) -> Const:
    """The value that leaves others unchanged under one of `ops.COLLECTIVES`."""
    if combiner in ("max", "min"):
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
        return const(low if combiner == "max" else high, dtype)
    return const({"and": -1, "mul": 1}.get(combiner, 0), dtype)


def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    """A buffer's strides in elements, row-major where it declares none."""
    return buffer.strides if buffer.strides is not None else row_major(buffer.shape)


def row_major(shape: Sequence[Operand]) -> tuple[Expr, ...]:
    return tuple(reduce(mul, shape[axis + 1 :], as_expr(1)) for axis in range(len(shape)))  # type: ignore[misc]


def flatten(indices: Sequence[Operand], strides: Sequence[Operand]) -> Expr:
    return reduce(add, (mul(i, stride) for i, stride in zip(indices, strides, strict=True)), as_expr(0))


def unflatten(index: Operand, shape: Sequence[Operand]) -> tuple[Expr, ...]:
    """The row-major coordinates of a flat index that is in range."""
    quotients = [binary("floordiv", index, stride) for stride in row_major(shape)]
    return tuple(binary("floormod", q, shape[axis]) if axis else q for axis, q in enumerate(quotients))

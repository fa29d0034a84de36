"""Scalar operations as Triton operations, with TileLang's results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tl2triton.backends.emit.tensor import (
    Axis,
    Tensor,
    apply,
    as_bits,
    axes_of,
    bare,
    broadcast,
    constant,
    converted,
    infix,
    make,
    negated,
    reinterpreted,
    typed,
)
from tl2triton.ir import build, dtypes, ops
from tl2triton.ir.algebra import Scope, is_power_of_two
from tl2triton.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from tl2triton.ir.expr import Const, Op
from tl2triton.lir.nodes import Combiner, Item, Literal, UserFunction, Value
from tl2triton.lir.types import UNKNOWN, tuple_of
from tl2triton.passes.context import Context

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod", "ceildiv")


def working_type(dtype: DType) -> DType:
    """The type in which Triton's reductions and functions compute on `dtype`."""
    if dtype.bits >= 32:
        return dtype
    return FLOAT32 if dtype.is_float else INT32


def _widened(compute: Callable[..., Tensor], result: DType, *args: Tensor) -> Tensor:
    return converted(compute(*(_in_working_type(arg) for arg in args)), result)


def _in_working_type(tensor: Tensor) -> Tensor:
    value = bare(tensor)
    if isinstance(value, Literal) and tensor.dtype.bits < 32:
        return constant(value.value, working_type(tensor.dtype))  # type: ignore[arg-type]
    return converted(tensor, working_type(tensor.dtype))


def combine(name: str, a: Tensor, b: Tensor) -> Tensor:
    """A binary operation whose result has its operands' type."""
    dtype = a.dtype
    if dtype is BOOL:
        return infix({"add": "|", "max": "|", "min": "&"}.get(name) or _OPERATORS[name], a, b)
    if name in ("min", "max"):
        return _widened(lambda x, y: apply(f"{name}imum", x.dtype, x, y), dtype, a, b)
    if dtype.is_float and dtype.bits < 32 and dtype is not FLOAT16:
        return _widened(lambda x, y: infix(_OPERATORS[name], x, y), dtype, a, b)
    if a.axes and dtype is not FLOAT64:
        b = replace(b, value=bare(b))
    return infix(_OPERATORS[name], a, b)


def reduction(name: str, tensor: Tensor, over: Sequence[Axis], propagate_nan: bool = False) -> Tensor:
    """Combines a tensor along those of its axes that are in `over`."""
    if not any(axis in tensor.axes for axis in over):
        return tensor
    dtype, tensor = tensor.dtype, _in_working_type(tensor)
    for axis in reversed([axis for axis in tensor.axes if axis in over]):
        position, kept = tensor.axes.index(axis), [other for other in tensor.axes if other is not axis]
        if name in ("add", "max", "min") and not propagate_nan:
            tensor = make(f"reduce_{name}", tensor.dtype, kept, tensor.value, position)
        else:
            combiner = Combiner(f"combine_{name}{'_nan' if propagate_nan else ''}")
            tensor = make("reduce", tensor.dtype, kept, tensor.value, position, combiner)
    return converted(tensor, dtype)


def identity(name: str, dtype: DType) -> Tensor:
    return constant(build.identity(name, dtype).value, dtype)


def user_call(function: Any, dtype: DType, axes: Sequence[Axis], args: Sequence[Value]) -> Tensor:
    """The result of a user's Triton function, converted to `dtype`."""
    return make("cast", dtype, axes, make("user_function", UNKNOWN, axes, UserFunction(function), *args).value, dtype)


def operation(node: Op, args: Sequence[Tensor], scope: Scope, context: Context) -> Tensor:
    name, x = node.name, args[0]
    if name in _OPERATORS or name in ("min", "max"):
        return combine(name, *args)
    if name in _COMPARISONS:
        a, b = (_in_working_type(arg) if arg.dtype.is_float else arg for arg in args)
        b = replace(b, value=bare(b)) if a.dtype.kind == "int" or a.dtype.bits < 32 else b
        return infix(_COMPARISONS[name], a, b, BOOL)
    if name in DIVISIONS:
        return _integer_division(node, x, args[1], scope)
    if name == "div" and isinstance(by := node.args[1], Const) and math.frexp(by.value)[0] == 0.5:
        inverse = build.const(1 / by.value, by.dtype)
        if inverse.value * by.value == 1:
            return combine("mul", x, constant(inverse.value, inverse.dtype))
    if name == "copysign":
        return _copysign(*args)
    if name == "pow" and x.dtype is FLOAT32 and not context.options.fast_math:
        return apply("power", FLOAT32, *args)
    if name == "div" or ops.function_of(name):
        return _widened(lambda *wide: _function("divide" if name == "div" else name, wide, context), x.dtype, *args)
    if name == "popcount" and context.facts.target.backend != "cuda":
        return _bit_count(node, x, "count_bits")
    return _STRUCTURAL[name](node, *args)


def _function(name: str, args: Sequence[Tensor], context: Context) -> Tensor:
    row, dtype = ops.function_of(name), args[0].dtype
    assert row is not None
    fast = context.options.fast_math or name.startswith("fast_")
    name = name.removeprefix("fast_")
    if name == "divide" and (fast or dtype is FLOAT64):
        return infix("/", args[0], args[1])
    if dtype is FLOAT64:
        return apply("fast_sqrt" if name == "sqrt" else name, dtype, *args)
    available = row.fast and (row.fast.startswith("tl.") or context.facts.target.backend == "cuda")
    return apply(f"fast_{name}" if fast and available else name, dtype, *args)


def _integer_division(node: Op, a: Tensor, b: Tensor, scope: Scope) -> Tensor:
    """Triton's `//` and `%` truncate, which is also the floor where nothing is negative.

    It takes the quotients of a run such as 0, 1, 2, ... to be alike and the remainders to be a run, which is false
    below zero (its #7749). So a tile that may be negative is made opaque first.
    """
    name, by = node.name, build.as_int(node.args[1])
    spelling = "%" if name.endswith("mod") else "//"
    natural = node.dtype.kind == "uint" or all(scope.bounds(arg)[0] >= 0 for arg in node.args)
    understood = natural or (name.startswith("trunc") and scope.bounds(node.args[0])[0] >= 0)
    dividend = apply("opaque", a.dtype, a) if a.axes and not understood else a
    if name == "ceildiv":
        fits = by is not None and scope.bounds(node.args[0])[1] + by <= max(node.dtype.highest, INT32.highest + by)
        if natural and fits and node.dtype in (INT32, INT64):
            return apply("cdiv", a.dtype, a, replace(b, value=bare(b)))
    elif natural or name.startswith("trunc"):
        return infix(spelling, dividend if natural or a.axes else _as_tensor(a), b)
    elif by and is_power_of_two(by):
        return (
            combine("and", a, constant(by - 1, a.dtype))
            if spelling == "%"
            else combine("shr", a, constant(by.bit_length() - 1, a.dtype))
        )
    return apply(name, a.dtype, dividend, b)


def _as_tensor(scalar: Tensor) -> Tensor:
    """A scalar that the interpreter cannot take for a Python int, whose `//` would floor."""
    return make("cast", scalar.dtype, (), scalar.value, scalar.dtype)


def _negative(node: Op, x: Tensor) -> Tensor:
    if x.dtype.is_float:
        # Triton's unary minus is 0 - x, which loses the sign of zero.
        return _widened(lambda wide: combine("mul", wide, constant(-1.0, wide.dtype)), x.dtype, x)
    return apply("neg", x.dtype, x)


def _copysign(size: Tensor, sign: Tensor) -> Tensor:
    """On the bits, since a conversion would change those of a NaN."""
    a, b = (as_bits(typed(x)) for x in (size, sign))
    rest, top = (constant(bits, a.dtype) for bits in (a.dtype.highest, a.dtype.lowest))
    return reinterpreted(combine("or", combine("and", a, rest), combine("and", b, top)), size.dtype)


def _bit_count(node: Op, x: Tensor, op: str | None = None) -> Tensor:
    bits = x.dtype.bits
    unsigned = converted(reinterpreted(x, dtypes.integer(bits, signed=False)), UINT32) if bits < 32 else x
    word = reinterpreted(typed(unsigned), INT64 if bits == 64 else INT32)
    count = apply(op or node.name, INT32, word)
    return converted(
        infix("-", count, constant(32 - bits, INT32)) if node.name == "clz" and bits < 32 else count, x.dtype
    )


def _philox(node: Op, seed: Tensor, *rest: Tensor) -> Tensor:
    axes = axes_of(seed, *rest)
    counters = (broadcast(counter, axes) for counter in rest[:4])
    word = build.as_int(node.args[5]) or 0
    return Tensor(Item(apply("philox", tuple_of(UINT32, 4), seed, *counters).value, word), UINT32, axes)


_STRUCTURAL: dict[str, Callable[..., Tensor]] = {
    "neg": _negative,
    "abs": lambda node, x: _widened(lambda wide: apply("abs", wide.dtype, wide), x.dtype, x),
    "not": lambda node, x: negated(x) if x.dtype is BOOL else apply("~", x.dtype, x),
    "cast": lambda node, x: converted(x, node.dtype),
    "reinterpret": lambda node, x: reinterpreted(x, node.dtype),
    "isnan": lambda node, x: infix("!=", _in_working_type(x), _in_working_type(x), BOOL),
    "popcount": _bit_count,
    "clz": _bit_count,
    "philox": _philox,
}

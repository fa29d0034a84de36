"""Scalar types, conversions, conditionals and integer operations."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, functions, lazy, values
from tl2triton.frontend.values import Symbolic, Value, dtype, elementwise, plain
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, E5M2, INT32, INT64, UINT32
from tl2triton.ir.expr import Expr
from tl2triton.language import stochastic

__all__ = [
    "And",
    "AnyDType",
    "Cast",
    "FloatImm",
    "IntImm",
    "Not",
    "Or",
    "PrimExpr",
    "Ref",
    "Select",
    "SizeVar",
    "Var",
    "__ffs",
    "__fns",
    "abs",
    "align_up",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "cdiv",
    "ceildiv",
    "clamp",
    "clz",
    "dtype",
    "fabs",
    "floordiv",
    "floormod",
    "get_tvm_dtype",
    "if_then_else",
    "index_to_coordinates",
    "infinity",
    "is_f8f6f4_family",
    "is_float4",
    "is_float4_e2m1_unpacked",
    "is_float4_e2m1fn",
    "isnullptr",
    "likely",
    "max",
    "max_value",
    "min",
    "min_value",
    "popcount",
    "q_multiply_shift",
    "q_multiply_shift_per_axis",
    "reinterpret",
    "shift_left",
    "shift_right",
    "truncdiv",
    "truncmod",
    "tvm_thread_invariant",
    "validate_gemm_ab_dtypes",
]

PrimExpr, Ref, Var = Symbolic, values.Ref, functions.Variable
SizeVar = Var
AnyDType = get_tvm_dtype = dtype


def is_float4(value: Any) -> bool:
    """Whether a dtype is a 4-bit float."""
    return dtype(value).is_float4()


def is_float4_e2m1fn(value: Any) -> bool:
    """Whether a dtype is the packed 4-bit float."""
    return dtype(value).is_float4_e2m1fn()


def is_float4_e2m1_unpacked(value: Any) -> bool:
    """Whether a dtype is the 4-bit float that takes a byte."""
    return dtype(value).is_float4_e2m1_unpacked()


def is_f8f6f4_family(value: Any) -> bool:
    """Whether a dtype is a float of 8, 6 or 4 bits."""
    return dtype(value).scalar_name.startswith(("float8", "float6_", "float4"))


def validate_gemm_ab_dtypes(
    a_dtype: Any, b_dtype: Any, *, a_in_tmem: bool = False, allow_f8f6f4_mixed: bool = False
) -> None:
    """Raises ValueError if TileLang's products cannot take this pair of operand types."""
    may_mix = allow_f8f6f4_mixed and is_f8f6f4_family(a_dtype) and is_f8f6f4_family(b_dtype)
    if dtype(a_dtype) != dtype(b_dtype) and not a_in_tmem and not may_mix:
        raise ValueError(f"a product cannot mix {a_dtype} with {b_dtype}; only the f8f6f4 family may be mixed")


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None, span: Any = None) -> Any:
    """Converts a value. To an integer it truncates; to a float it rounds to nearest even. fp8 always saturates.

    With `round="rs"`, the random word `rbits` chooses between the two neighbours of an fp32.
    """
    to = values.dtype(dtype)
    if round not in ("", "rn", "rs"):
        hint = "T.call_triton can apply your own conversion"
        raise UnsupportedError(f'T.cast rounds with "rn" or "rs" only, not with round={round!r}', hint=hint)
    if (round == "rs") != (rbits is not None):
        raise CompileError('T.cast takes round="rs" and rbits together, or neither')
    if round == "rs":
        if not sat:
            raise CompileError("stochastic rounding always saturates, so it cannot take sat=False")
        return stochastic.rounded(value, to, rbits)
    if round and to.scalar_name == "tfloat32":
        return _rounded_to_tf32(values.cast(value, values.dtype("float32").with_lanes(to.lanes)), sat)
    return values.cast(value, to)


def _rounded_to_tf32(x: Any, saturate: bool) -> Any:
    """A tfloat32 is held as the fp32 that has its value."""
    bits = reinterpret(x, dtype("uint32").with_lanes(x.dtype.lanes))
    rounded = reinterpret((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13, x.dtype)
    largest = (2 - 2**-10) * 2.0**127
    return Select(x != x, x, clamp(rounded, -largest, largest) if saturate else rounded)


def Cast(dtype: Any, value: Any, span: Any = None) -> Any:
    """`T.cast` with the type first."""
    return values.cast(value, dtype)


IntImm = FloatImm = Cast


def reinterpret(value: Any, dtype: Any, span: Any = None) -> Any:
    """The same bits as another type. The arguments may come in either order."""
    if isinstance(value, str):
        value, dtype = dtype, value
    parts, to = values.parts_of(value), values.dtype(dtype)
    if to == "handle" and not parts[0].dtype.is_float:
        return values.cast(value, to)
    if (have := parts[0].dtype.bits * len(parts)) != to.bits * to.lanes:
        raise CompileError(f"cannot reinterpret {have} bits as {to}: their widths differ")
    return values.wrap(values.repacked(parts, to.element))


def if_then_else(cond: Any, t: Any, f: Any, span: Any = None) -> Any:
    """`t` where `cond` holds, else `f`. Only the chosen one's loads and atomics happen."""
    return _result(lazy.select(cond, t, f), cond, t, f)


def Select(condition: Any, true_value: Any, false_value: Any, span: Any = None) -> Any:
    """`T.if_then_else`, but the atomics of both values happen."""
    return elementwise(build.select, condition, true_value, false_value)


def likely(cond: Any, span: Any = None) -> Any:
    """The condition itself."""
    return cond


tvm_thread_invariant = likely


def _result(value: Any, *operands: Any) -> Any:
    """Python's integers give a Python integer."""
    if all(isinstance(operand, int) for operand in operands) and build.as_int(values.expr(value)) is not None:
        return int(value)
    return value


def _binary(name: str, doc: str) -> Any:
    def function(a: Any, b: Any, span: Any = None) -> Any:
        if "div" in name or "mod" in name:
            values.check_divisor(b)
        return _result(elementwise(partial(build.binary, name), a, b), a, b)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


ceildiv = cdiv = _binary("ceildiv", "a / b, rounded up.")
floordiv = _binary("floordiv", "a // b, rounded down.")
floormod = _binary("floormod", "a % b, with the sign of b.")
truncdiv = _binary("truncdiv", "a / b, rounded towards zero.")
truncmod = _binary("truncmod", "The remainder with the sign of a.")
bitwise_and = _binary("and", "a & b.")
bitwise_or = _binary("or", "a | b.")
bitwise_xor = _binary("xor", "a ^ b.")
shift_left = _binary("shl", "a << b.")
shift_right = _binary("shr", "a >> b, arithmetic if a is signed.")
And, Or = bitwise_and, bitwise_or


def _extreme(name: str, operands: tuple[Any, ...]) -> Any:
    return _result(reduce(partial(elementwise, partial(build.binary, name)), operands), *operands)


def min(a: Any, b: Any, *others: Any) -> Any:
    """The smallest operand, skipping NaN."""
    return _extreme("min", (a, b, *others))


def max(a: Any, b: Any, *others: Any) -> Any:
    """The largest operand, skipping NaN."""
    return _extreme("max", (a, b, *others))


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    """A value limited to a range; NaN gives `min_val`."""
    return min(max(dst, min_val), max_val)


def align_up(x: Any, y: Any) -> Any:
    """The first multiple of y that is not below x."""
    return ceildiv(x, y) * y


def abs(x: Any, span: Any = None) -> Any:
    """The magnitude."""
    return _result(elementwise(partial(build.unary, "abs"), x), x)


fabs = abs


def bitwise_not(x: Any, span: Any = None) -> Any:
    """~x."""
    return elementwise(partial(build.unary, "not"), x)


def Not(a: Any, span: Any = None) -> Any:
    """The opposite of a condition."""
    return bitwise_not(values.cast(a, BOOL.name))


def popcount(x: Any) -> Any:
    """The number of set bits."""
    return elementwise(partial(build.unary, "popcount"), x)


def clz(x: Any) -> Any:
    """The number of leading zero bits, as int32."""
    return values.cast(elementwise(partial(build.unary, "clz"), x), INT32.name)


def __ffs(value: Any) -> Any:
    """The position of the lowest set bit, counted from 1; 0 if there is none."""
    word = Value(values.integer(value, "the operand of T.__ffs"))
    return word.dtype.bits - clz(word & (~word + 1).astype(word.dtype))


def __fns(mask: Any, base: Any, offset: Any) -> Any:
    """The position of the `offset`-th set bit from bit `base`, downwards if it is negative; else 0xFFFFFFFF."""
    word, start, count = (values.cast(x, kind) for x, kind in ((mask, "uint32"), (base, "int32"), (offset, "int32")))
    above, below = word >> start << start, word << (31 - start) >> (31 - start)
    word = Select(count > 0, above, Select(count < 0, below, above & below))
    total = values.cast(popcount(word), "int32")
    rank = Select(count > 0, count, Select(count < 0, total + count + 1, 1))
    word, rank, place = lazy.kept(word), lazy.kept(rank), values.cast(0, "int32")
    for step in (16, 8, 4, 2, 1):
        reached = values.cast(popcount(word << (32 - step - place)), "int32")
        place = lazy.kept(place + Select(reached < rank, step, 0))
    return values.cast(Select((rank >= 1) & (rank <= total), place, -1), UINT32.name)


def q_multiply_shift(x: Any, y: Any, q: Any, s: Any) -> Any:
    """x * y * 2**s as int32, where y has q bits of fraction. A tie is rounded upwards."""
    return q_multiply_shift_per_axis(x, y, max(s, 0), max(-s, 0), q, True, True)


def q_multiply_shift_per_axis(
    x: Any, y: Any, ls: Any, rs: Any, q: Any, is_lshift_required: Any, is_rshift_required: Any
) -> Any:
    """`T.q_multiply_shift` with the two shifts apart. As in TileLang, the right one is made whatever its flag."""
    one, wide, factor, left, right = (values.cast(operand, "int64") for operand in (1, x, y, ls, rs + q))
    product = Select(is_lshift_required, wide << left, wide) * factor
    return values.cast(product + (one << right - 1) >> right, "int32")


def isnullptr(x: Any, span: Any = None) -> Any:
    """Whether a pointer is null."""
    return Value(build.binary("eq", build.cast(values.expr(x), INT64), 0))


def _constant(to: Any, value: Any) -> Any:
    kind = dtype(to)
    return values.wrap([build.const(value(kind.element), kind.element)] * kind.lanes)


def infinity(dtype: Any, span: Any = None) -> Any:
    """Positive infinity, in a float type that has it."""
    element = values.dtype(dtype).element
    if not element.is_float or (element.bits <= 8 and element is not E5M2):
        raise CompileError(f"{element} has no infinity", hint="use T.max_value")
    return reinterpret(values.cast(0x7C, "uint8"), dtype) if element is E5M2 else _constant(dtype, lambda _: math.inf)


def max_value(dtype: Any, span: Any = None) -> Any:
    """The largest finite value of a type."""
    return _constant(dtype, lambda element: element.highest)


def min_value(dtype: Any, span: Any = None) -> Any:
    """The lowest finite value of a type."""
    return _constant(dtype, lambda element: element.lowest)


def index_to_coordinates(index: Any, shape: Any) -> list[Any]:
    """The row-major coordinates of a flat index, each taken modulo its extent."""
    extents: list[Expr] = [arrays.extent(size, "an extent") for size in shape]
    first, *rest = build.unflatten(values.integer(index, "an index"), extents)
    return list(map(plain, (build.binary("floormod", first, extents[0]), *rest)))

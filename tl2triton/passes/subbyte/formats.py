"""Number formats that Triton lacks, as arithmetic on 8-bit carriers.

A 4-bit integer's carrier holds its value, and a float's holds its bits.
"""

from __future__ import annotations

from dataclasses import dataclass

from tl2triton.hardware.target import Target
from tl2triton.ir import build, dtypes
from tl2triton.ir.build import binary, cast, const, reinterpret, select
from tl2triton.ir.dtypes import E8M0, FLOAT32, FLOAT64, INT4, INT8, INT32, UINT4, UINT8, DType
from tl2triton.ir.expr import Expr


@dataclass(frozen=True)
class _Format:
    mantissa: int
    bias: int
    nan: int | None
    """The code that NaN converts to. Where it is the sign bit alone, there is no negative zero."""


_FORMATS = {
    dtypes.E2M1: _Format(1, 1, None),
    dtypes.E4M3: _Format(3, 7, 0x7F),
    dtypes.E4M3FNUZ: _Format(3, 8, 0x80),
    dtypes.E5M2FNUZ: _Format(2, 16, 0x80),
}
_WIDE = {FLOAT32: _Format(23, 127, None), FLOAT64: _Format(52, 1023, None)}
_NAN = float("nan")


def lacking(target: Target) -> frozenset[DType]:
    """The types that Triton cannot hold on a target."""
    missing = {INT4, UINT4, E8M0, dtypes.E2M1}
    if target.backend != "hip":
        missing |= {dtypes.E4M3FNUZ, dtypes.E5M2FNUZ}
    if target.backend == "cuda" and target.capability < 89:
        missing.add(dtypes.E4M3)
    return frozenset(missing)


def carrier(dtype: DType) -> DType:
    return INT8 if dtype is INT4 else UINT8


def from_bits(bits: Expr, dtype: DType) -> Expr:
    """The carrier for the low bits of an integer."""
    byte = cast(bits, carrier(dtype))
    if dtype is INT4:
        return binary("shr", binary("shl", byte, 4), 4)
    return binary("and", byte, const(15, UINT8)) if dtype.bits == 4 else byte


def to_bits(held: Expr, dtype: DType) -> Expr:
    """A carrier's bits, as uint8."""
    return from_bits(held, UINT4) if dtype is INT4 else held


def decode(held: Expr, dtype: DType) -> Expr:
    """A carrier's value, as fp32 or as an 8-bit integer."""
    if dtype.is_integer:
        return held
    code = cast(held, INT32)
    if dtype is E8M0:
        value = reinterpret(binary("max", binary("shl", code, 23), 1 << 22), FLOAT32)
        return select(binary("eq", code, 0xFF), _NAN, value)
    form, sign = _FORMATS[dtype], 1 << dtype.bits - 1
    magnitude = binary("and", code, sign - 1)
    # With the two mantissas lined up, subnormals included, only the exponent's bias differs.
    bits = binary(
        "or", binary("shl", magnitude, 23 - form.mantissa), binary("shl", binary("and", code, sign), 32 - dtype.bits)
    )
    value = build.mul(reinterpret(bits, FLOAT32), 2.0 ** (127 - form.bias))
    if form.nan is None:
        return value
    return select(binary("eq", code if form.nan == sign else magnitude, form.nan), _NAN, value)


def encode(value: Expr, dtype: DType) -> Expr:
    """The carrier for any value that Triton holds, converted to `dtype`."""
    if dtype.is_integer:
        return from_bits(cast(value, INT32) if value.dtype.is_float else value, dtype)
    inexact = value.dtype is FLOAT64 or (dtype is E8M0 and value.dtype.is_integer)
    x = cast(value, FLOAT64 if inexact else FLOAT32)
    code = _exponent_above(x) if dtype is E8M0 else _nearest(x, dtype)
    nan = 0xFF if dtype is E8M0 else _FORMATS[dtype].nan
    return cast(select(build.unary("isnan", x), (1 << dtype.bits - 1) - 1 if nan is None else nan, code), UINT8)


def _bits(x: Expr) -> Expr:
    return reinterpret(x, dtypes.integer(x.dtype.bits))


def _saturated(x: Expr, dtype: DType) -> Expr:
    return binary("min", build.unary("abs", x), const(dtype.highest, x.dtype))


def _exponent_above(x: Expr) -> Expr:
    wide, size = _WIDE[x.dtype], _saturated(x, E8M0)
    exponent = binary("shr", build.add(_bits(size), (1 << wide.mantissa) - 1), wide.mantissa)
    return select(binary("le", size, const(E8M0.lowest, x.dtype)), 0, build.sub(exponent, wide.bias - 127))


def _nearest(x: Expr, dtype: DType) -> Expr:
    form, wide, size = _FORMATS[dtype], _WIDE[x.dtype], _saturated(x, dtype)
    dropped, sign = wide.mantissa - form.mantissa, 1 << dtype.bits - 1
    odd = binary("and", binary("shr", _bits(size), dropped), 1)
    half_and_bias = (1 << dropped - 1) - 1 - (wide.bias - form.bias << wide.mantissa)
    normal = binary("shr", build.add(build.add(_bits(size), half_and_bias), odd), dropped)
    # Adding a number whose last place is the format's smallest step makes the hardware round to that step.
    anchor = const(2.0 ** (1 - form.bias + dropped), x.dtype)
    subnormal = build.sub(_bits(build.add(size, anchor)), _bits(anchor))
    magnitude = select(binary("lt", size, const(2.0 ** (1 - form.bias), x.dtype)), subnormal, normal)
    code = binary("or", magnitude, binary("and", binary("shr", _bits(x), x.dtype.bits - dtype.bits), sign))
    return select(binary("eq", magnitude, 0), 0, code) if form.nan == sign else code

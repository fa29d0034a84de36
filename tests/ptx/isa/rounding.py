"""Exact rounding to each float format, in each of PTX's modes.

A real number is carried as the nearest float64 and an error, of which only the sign counts.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from tests.ptx.types import DTYPES, bits_of

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER = {
    **{"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil},
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_SPLITTER = 2.0**27 + 1


def two_sum(a, b):
    """The rounded sum of two float64s, and its exact error."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    return total, np.where(np.isinf(total) & np.isfinite(a) & np.isfinite(b), -total, np.nan_to_num(error))


def _two_product(a, b):
    """Dekker's exact product, for operands far from the ends of the range."""
    a_high, b_high = (x * _SPLITTER - (x * _SPLITTER - x) for x in (a, b))
    product, a_low, b_low = a * b, a - a_high, b - b_high
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _to_odd(nearest, error):
    """An inexact value gets a last bit of one, after which it rounds to a narrower format as the real number does."""
    moves = (error != 0) & (nearest.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def fused(a, b, c):
    """a * b + c in float64 with one rounding, by Boldo and Melquiond's method."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product, product_error = _two_product(a, b)
    total, error = two_sum(c, product)
    result = total + _to_odd(*two_sum(error, product_error))
    finite = np.isfinite(a) & np.isfinite(b)
    general = finite & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(general, result, np.where(finite & np.isinf(c), c, a * b + c))
    sizes = np.abs([a, b, product])
    for at in np.flatnonzero(general & ((sizes.min(0) < 1e-270) | (sizes.max(0) > 1e290) | (abs(c) > 1e290))):
        result[at] = _nearest(Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at]))
    return result


def _nearest(fraction):
    try:
        return float(fraction)
    except OverflowError:
        return math.inf if fraction > 0 else -math.inf


def error_of(excess, nearest, *operands):
    """The sign of `excess(nearest, *operands)` on fractions, for each float64 result. It is slow."""
    nearest, *operands = np.broadcast_arrays(nearest, *operands)
    errors = np.zeros(len(nearest))
    for at in np.flatnonzero(np.isfinite(operands).all(0) & ~np.isnan(nearest)):
        overflowed = np.isinf(nearest[at])
        try:
            amount = excess(Fraction(0 if overflowed else nearest[at]), *(Fraction(x[at]) for x in operands))
        except ZeroDivisionError:
            continue
        errors[at] = -nearest[at] if overflowed else (amount > 0) - (amount < 0)
    return errors


def rounded(nearest, kind, mode="rn", error=None, saturates=False):
    """With `saturates`, whatever is beyond the format's largest number becomes that number."""
    dtype = DTYPES[kind]
    if kind == "f64":
        if mode == "rn" or error is None:
            return nearest
        towards = {"rz": -np.sign(nearest), "rm": -1.0, "rp": 1.0}[mode]
        return np.where(error * towards > 0, np.nextafter(nearest, towards * np.inf), nearest)
    value = nearest if error is None else _to_odd(nearest, error)
    if mode == "rn" and kind in ("f32", "f16") and not saturates:
        return value.astype(dtype)
    limits = ml_dtypes.finfo(dtype)
    digits = 10 if kind == "tf32" else limits.nmant
    largest = float(limits.max) if kind != "tf32" else (2 - 2.0**-digits) * 2.0**127
    step = np.ldexp(1.0, np.maximum(np.frexp(value)[1] - 1, limits.minexp) - digits)
    result = TO_INTEGER[mode](value / step) * step
    stays_finite = saturates or np.isfinite(value) & {"rz": True, "rm": value > 0, "rp": value < 0}.get(mode, False)
    beyond = np.copysign(np.where(stays_finite, largest, np.inf), value)
    return np.where(abs(result) > largest, beyond, result).astype(dtype)


def flushed(values):
    """Subnormal numbers become zeros of the same sign."""
    tiny = abs(values) < ml_dtypes.finfo(values.dtype).smallest_normal
    return np.where(tiny, values * np.zeros(1, values.dtype), values) if np.count_nonzero(tiny) else values


def canonical(values):
    """A NaN that a GPU computes in 32 bits or fewer has every bit set but its sign."""
    if values.itemsize == 8 or not np.count_nonzero(is_nan := values != values):
        return values
    bits = bits_of(values.dtype)
    return np.where(is_nan, bits.type(np.iinfo(bits).max >> 1), values.view(bits)).view(values.dtype)


def clamped(values, highest):
    """Into the range from +0 to `highest`, as `.sat` and `.relu` do. Only `.sat` makes 0 of NaN."""
    zero = np.zeros(1, values.dtype)
    if highest is None:
        return np.where(values <= 0, zero, values)
    return np.where(values > 0, np.minimum(values, zero + np.ones(1, values.dtype) * highest), zero)

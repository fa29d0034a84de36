"""The scalar operations. A new maths function is one row of `FUNCTIONS`.

Beside those in the tables below:

- add, sub, mul, div, floordiv, floormod, truncdiv, truncmod, ceildiv, min and max take two operands of the result's
  type. div takes floats, and the other divisions integers. min and max skip NaN.
- neg, abs, isnan and not (a complement, or a bool's negation) take one operand. So do popcount and clz, whose result
  has its type.
- select takes (condition, a, b). Only the chosen arm's loads happen.
- cast truncates a float to an integer, tests != 0 for a bool, and rounds to the nearest even float. 8- and 4-bit
  floats saturate, and e8m0 rounds up. reinterpret keeps the bits.
- philox takes a uint64 seed, four uint32 counters and a constant 0..3, and gives that word of Philox-4x32-10.
- address takes a `Load` of a global and gives its byte address as int64. It reads nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
"""Two operands of one type; the result is bool."""

BITWISE = ("and", "or", "xor", "shl", "shr")
"""Two operands of the result's type: integers, or bools for the first three. Both sides are evaluated."""


@dataclass(frozen=True)
class Function:
    """A float function: operands and result have one type. Types under 32 bits are computed in fp32 and rounded.

    Its name as an operation is the precise form; `fast_<name>` is the approximate one, which fast math also selects.
    """

    arity: int
    reference: Callable[..., Any]
    precise: str
    fast: str | None = None


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.vectorize(function, otypes=[np.float64])


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


FUNCTIONS = {
    "exp": Function(1, np.exp, "libdevice.exp", "tl.exp"),
    "exp2": Function(1, np.exp2, "tl.exp2"),
    "exp10": Function(1, lambda x: np.power(10.0, x), "libdevice.exp10"),
    "expm1": Function(1, np.expm1, "libdevice.expm1"),
    "log": Function(1, np.log, "tl.log", "libdevice.fast_logf"),
    "log2": Function(1, np.log2, "tl.log2", "libdevice.fast_log2f"),
    "log10": Function(1, np.log10, "libdevice.log10", "libdevice.fast_log10f"),
    "log1p": Function(1, np.log1p, "libdevice.log1p"),
    "sqrt": Function(1, np.sqrt, "tl.sqrt_rn", "tl.sqrt"),
    "rsqrt": Function(1, lambda x: 1 / np.sqrt(x), "tl.rsqrt"),
    "cbrt": Function(1, np.cbrt, "libdevice.cbrt"),
    "sin": Function(1, np.sin, "tl.sin", "libdevice.fast_sinf"),
    "cos": Function(1, np.cos, "tl.cos", "libdevice.fast_cosf"),
    "tan": Function(1, np.tan, "libdevice.tan", "libdevice.fast_tanf"),
    "asin": Function(1, np.arcsin, "libdevice.asin"),
    "acos": Function(1, np.arccos, "libdevice.acos"),
    "atan": Function(1, np.arctan, "libdevice.atan"),
    "sinh": Function(1, np.sinh, "libdevice.sinh"),
    "cosh": Function(1, np.cosh, "libdevice.cosh"),
    "tanh": Function(1, np.tanh, "libdevice.tanh"),
    "asinh": Function(1, np.arcsinh, "libdevice.asinh"),
    "acosh": Function(1, np.arccosh, "libdevice.acosh"),
    "atanh": Function(1, np.arctanh, "libdevice.atanh"),
    "erf": Function(1, _each(math.erf), "tl.erf"),
    "erfc": Function(1, _each(math.erfc), "libdevice.erfc"),
    "floor": Function(1, np.floor, "tl.floor"),
    "ceil": Function(1, np.ceil, "tl.ceil"),
    "trunc": Function(1, np.trunc, "libdevice.trunc"),
    "rint": Function(1, np.rint, "libdevice.rint"),
    "round_away": Function(1, _round_away, "libdevice.round"),
    "pow": Function(2, np.power, "libdevice.pow"),
    "atan2": Function(2, np.arctan2, "libdevice.atan2"),
    "hypot": Function(2, np.hypot, "libdevice.hypot"),
    "fmod": Function(2, np.fmod, "libdevice.fmod"),
    "copysign": Function(2, np.copysign, "libdevice.copysign"),
    "divide": Function(2, np.divide, "tl.div_rn", "tl.fdiv"),
    "fma": Function(3, lambda a, b, c: np.asarray(a, np.float64) * b + c, "tl.fma"),
}


def function_of(name: str) -> Function | None:
    """The row for the operation `name`, in its precise or its fast form."""
    return FUNCTIONS.get(name.removeprefix("fast_"))


COMBINERS = ("add", "max", "min", "and", "or", "xor")
"""The operations that reductions, scans, atomics and collectives combine values with."""

COLLECTIVES = (*COMBINERS, "mul")
"""The operations that threads can combine their values with."""

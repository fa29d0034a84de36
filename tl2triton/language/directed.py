"""Rounding towards zero, upwards or downwards: the nearest result moves one step if it erred to the wrong side.

The side is the sign of an exact sum of float64 terms. Each product among them is exact, so fusing one changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from tl2triton.ir import build
from tl2triton.ir.build import add, binary, cast, const, mul, reinterpret, select, sub, unary
from tl2triton.ir.dtypes import FLOAT64, INT32, INT64, integer
from tl2triton.ir.expr import Expr

_NEGLIGIBLE = -300
"""A term with an exponent so far below the largest counts by its sign alone, and is raised to this."""


def fused(mode: str, nearest: Expr, a: Expr, b: Expr, c: Expr) -> Expr:
    """a * b + c, given the nearest number to it."""
    if mode == "rd":  # Terms that cancel give a negative zero.
        nearest = unary("neg", build.function("fma", unary("neg", a), b, unary("neg", c)))
    return _moved(mode, nearest, _signed_sum(a, b, c, unary("neg", nearest)), _finite(a, b, c))


def product(mode: str, nearest: Expr, a: Expr, b: Expr) -> Expr:
    """a * b, given the nearest number to it."""
    return _moved(mode, nearest, _signed_sum(a, b, unary("neg", nearest)), _finite(a, b))


def quotient(mode: str, nearest: Expr, a: Expr, b: Expr) -> Expr:
    """a / b, given the nearest number to it."""
    error = _signed_sum(unary("neg", nearest), unary("abs", b), select(binary("lt", b, 0), unary("neg", a), a))
    return _moved(mode, nearest, error, binary("and", _finite(a, b), binary("ne", b, 0)))


def root(mode: str, nearest: Expr, a: Expr) -> Expr:
    """The square root of a, given the nearest number to it."""
    return _moved(mode, nearest, _signed_sum(unary("neg", nearest), nearest, a), _finite(nearest))


def _finite(*operands: Expr) -> Expr:
    return build.all_of(binary("lt", unary("abs", x), math.inf) for x in operands)


def _moved(mode: str, nearest: Expr, error: Expr, is_ordinary: Expr) -> Expr:
    """`error` has the sign of the exact result less the nearest, unless that has overflowed."""
    word = reinterpret(nearest, integer(nearest.dtype.bits))
    is_negative = binary("lt", word, 0)
    outward = select(_finite(nearest), select(is_negative, unary("neg", error), error), const(-1, FLOAT64))
    grows = {"rz": build.FALSE, "ru": unary("not", is_negative), "rd": is_negative}[mode]
    step = select(grows, cast(binary("gt", outward, 0), INT32), unary("neg", binary("lt", outward, 0)))
    return reinterpret(add(word, select(is_ordinary, step, 0)), nearest.dtype)


def _signed_sum(a: Expr, b: Expr, *addends: Expr) -> Expr:
    """A float64 with the sign of a * b plus the addends, all finite."""
    if a.dtype is not FLOAT64:
        return _leading_part([mul(cast(a, FLOAT64), cast(b, FLOAT64)), *(cast(x, FLOAT64) for x in addends)])
    (a, a_power), (b, b_power), *others = map(_normalized, (a, b, *addends))
    top = reduce(partial(binary, "max"), (power for _, power in others), add(a_power, b_power))

    def scaled(x: Expr, power: Expr) -> Expr:
        return mul(x, _power_of_two(binary("max", sub(power, top), _NEGLIGIBLE)))

    products = [mul(x, y) for x in _halves(scaled(a, add(a_power, b_power))) for y in _halves(b)]
    return _leading_part([*products, *(scaled(*other) for other in others)])


def _power_of_two(power: Expr) -> Expr:
    return reinterpret(binary("shl", add(power, 1023), 52), FLOAT64)


def _normalized(x: Expr) -> tuple[Expr, Expr]:
    """A number of magnitude 1 to 2, or else 0, and the power of two that makes it x."""
    is_tiny, is_zero = binary("lt", unary("abs", x), const(2.0**-1022, FLOAT64)), binary("eq", x, 0)
    word = reinterpret(select(is_tiny, mul(x, 2.0**64), x), INT64)
    power = sub(binary("and", binary("shr", word, 52), 0x7FF), select(is_tiny, 1023 + 64, 1023))
    fraction = reinterpret(binary("or", binary("and", word, ~(0x7FF << 52)), 1023 << 52), FLOAT64)
    return select(is_zero, x, fraction), select(is_zero, -4096, power)


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Two numbers of 26 bits whose sum is x."""
    high = reinterpret(binary("and", add(reinterpret(x, INT64), 1 << 26), -1 << 27), FLOAT64)
    return high, sub(x, high)


def _leading_part(terms: Sequence[Expr]) -> Expr:
    """The largest of the parts, with no bits in common, that add up exactly to the terms. It has the sum's sign."""
    parts: list[Expr] = []
    for total in terms:
        for n, part in enumerate(parts):
            before, total = total, add(total, part)
            taken = sub(total, before)
            parts[n] = add(sub(before, sub(total, taken)), sub(part, taken))
        parts.append(total)
    return reduce(lambda lower, part: select(binary("ne", part, 0), part, lower), parts)

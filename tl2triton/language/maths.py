"""Floating-point functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import values
from tl2triton.frontend.values import Value, elementwise
from tl2triton.ir import build, ops
from tl2triton.ir.dtypes import FLOAT32, FLOAT64, integer
from tl2triton.ir.expr import Const, Expr
from tl2triton.language import directed, scalars
from tl2triton.language.annotating import also_named

__all__ = [
    "__cos",
    "__exp",
    "__exp10",
    "__log",
    "__log10",
    "__log2",
    "__sin",
    "__tan",
    "abs2",
    "acos",
    "acosh",
    "add2",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "clamp_symmetric",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp10",
    "exp2",
    "fast_rcp",
    "floor",
    "fma",
    "fma2",
    "fmod",
    "fmul",
    "hypot",
    "ieee_add",
    "ieee_fdiv",
    "ieee_fmaf",
    "ieee_frcp",
    "ieee_frsqrt",
    "ieee_fsqrt",
    "ieee_mul",
    "ieee_sub",
    "isfinite",
    "isinf",
    "isnan",
    "ldexp",
    "log",
    "log10",
    "log1p",
    "log2",
    "max2",
    "min2",
    "mul2",
    "nearbyint",
    "nextafter",
    "pow",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "sub2",
    "tan",
    "tanh",
    "trunc",
]

_SQUARINGS = 64
"""The largest constant exponent that is multiplied out."""


def apply(name: str, *operands: Any) -> Any:
    """A row of `ops.FUNCTIONS`, for each lane."""
    return elementwise(partial(build.function, name), *operands)


def _function(name: str, doc: str, spelling: str | None = None, parameters: Sequence[str] = "xyz") -> Any:
    def function(*operands: Any, span: Any = None, dtype: Any = None, **named: Any) -> Any:
        row = ops.function_of(name)
        wanted = list(parameters[len(operands) :][: len(named)])
        if set(wanted) != set(named):
            raise CompileError(f"T.{function.__name__} cannot take {', '.join(named)} by name here")
        operands += tuple(named[parameter] for parameter in wanted)
        if row and len(operands) != row.arity:
            raise CompileError(f"T.{function.__name__} takes {row.arity} operand(s), got {len(operands)}")
        return apply(name, *operands)

    function.__name__ = function.__qualname__ = spelling or name
    function.__doc__ = doc
    return function


exp = _function("exp", "e to the power x.")
exp2 = _function("exp2", "2 to the power x.")
exp10 = _function("exp10", "10 to the power x.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
log10 = _function("log10", "The logarithm to base 10.")
log1p = _function("log1p", "log(1 + x), accurate near 0.")
sqrt = _function("sqrt", "The square root.")
rsqrt = _function("rsqrt", "1 / sqrt(x).")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
tan = _function("tan", "The tangent.")
asin = _function("asin", "The inverse sine.")
acos = _function("acos", "The inverse cosine.")
atan = _function("atan", "The inverse tangent.")
atan2 = _function("atan2", "The angle of the point (x, y), given as y, x.", parameters=("x1", "x2"))
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
tanh = _function("tanh", "The hyperbolic tangent.")
asinh = _function("asinh", "The inverse hyperbolic sine.")
acosh = _function("acosh", "The inverse hyperbolic cosine.")
atanh = _function("atanh", "The inverse hyperbolic tangent.")
erf = _function("erf", "The error function.")
hypot = _function("hypot", "sqrt(x * x + y * y), without overflow.", parameters=("x1", "x2"))
fmod = _function("fmod", "The remainder of x / y with the sign of x.")
fma = fma2 = _function("fma", "x * y + z, rounded once.")
__exp = _function("fast_exp", "A fast, approximate T.exp.", "__exp")
__exp10 = _function("fast_exp10", "A fast, approximate T.exp10.", "__exp10")
__log = _function("fast_log", "A fast, approximate T.log.", "__log")
__log2 = _function("fast_log2", "A fast, approximate T.log2.", "__log2")
__log10 = _function("fast_log10", "A fast, approximate T.log10.", "__log10")
__sin = _function("fast_sin", "A fast, approximate T.sin.", "__sin")
__cos = _function("fast_cos", "A fast, approximate T.cos.", "__cos")
__tan = _function("fast_tan", "A fast, approximate T.tan.", "__tan")
max2, min2 = map(also_named(x="a", y="b"), (scalars.max, scalars.min))
abs2 = scalars.abs


def _whole(name: str, x: Any) -> Any:
    return apply(name, x) if values.parts_of(x)[0].dtype.is_float else x


def floor(x: Any, span: Any = None) -> Any:
    """Rounds down."""
    return _whole("floor", x)


def ceil(x: Any, span: Any = None) -> Any:
    """Rounds up."""
    return _whole("ceil", x)


def trunc(x: Any, span: Any = None) -> Any:
    """Rounds towards zero."""
    return _whole("trunc", x)


def round(x: Any, rounding_mode: str | None = "ties-to-even", span: Any = None) -> Any:
    """Rounds to the nearest whole number: "ties-to-even" or "ties-away-from-zero"."""
    modes = {"ties-to-even": "rint", "ties-away-from-zero": "round_away"}
    rounding_mode = "ties-to-even" if rounding_mode is None else rounding_mode
    if rounding_mode not in modes:
        raise CompileError(f"{rounding_mode!r} is not a rounding mode", hint=f"use {' or '.join(modes)}")
    return _whole(modes[rounding_mode], x)


nearbyint = round


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + exp(-values.wrap(values.parts_of(x))))


def _power(base: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return base if exponent else build.const(1, base.dtype)
    half = _power(base, exponent // 2)
    return build.mul(build.mul(half, half), base) if exponent % 2 else build.mul(half, half)


def pow(x: Any, y: Any, span: Any = None) -> Any:
    """x to the power y. A small constant integer y is multiplied out, in the type of x."""
    exponent = build.as_int(values.parts_of(y)[0])
    if exponent is not None and 0 <= exponent <= _SQUARINGS:
        return elementwise(lambda base: _power(build.as_expr(base), exponent), x)
    return apply("pow", x, y)


def ldexp(x: Any, exponent: Any) -> Any:
    """x times 2 to the power `exponent`."""

    def scaled(value: Any, power: Any) -> Expr:
        kind = build.as_expr(value).dtype
        whole = build.binary("min", build.binary("max", build.cast(power, integer(32)), -3000), 3000)
        third = build.binary("truncdiv", whole, 3)
        result = build.cast(value, FLOAT64)
        for part in (third, third, build.sub(whole, build.mul(third, 2))):
            bits = build.binary("shl", build.cast(build.add(part, 1023), integer(64)), 52)
            result = build.mul(result, build.reinterpret(bits, FLOAT64))
        return build.cast(result, kind if kind.is_float else FLOAT32)

    return elementwise(scaled, x, exponent)


def nextafter(x: Any, y: Any) -> Any:
    """The next value after x in the direction of y. A float x keeps its type; a 16-bit one sees all of a wider y."""

    def neighbour(start: Any, goal: Any) -> Expr:
        a, b = map(Value, build.unify(start, goal))
        if isinstance(start, Expr) and start.dtype.is_float:
            a, b = Value(start), b if start.dtype.bits == 16 else b.astype(start.dtype.name)
        if not a.dtype.element.is_float or a.dtype.bits < 16:
            raise CompileError(f"T.nextafter needs a float of 16 bits or more, got {a.dtype}")
        word = values.dtype(f"int{a.dtype.bits}")
        step = word(scalars.reinterpret(a, word) + scalars.Select((a < b) == (a > 0), 1, -1))
        moved = scalars.Select(
            a == 0, copysign(scalars.reinterpret(word(1), a.dtype), b), scalars.reinterpret(step, a.dtype)
        )
        spoilt, reached = (a + b).astype(a.dtype), b.astype(a.dtype)
        return values.expr(scalars.Select(isnan(a) | isnan(b), spoilt, scalars.Select(a == b, reached, moved)))

    return elementwise(neighbour, x, y)


def isnan(x: Any, span: Any = None) -> Any:
    """Whether x is NaN."""
    return elementwise(partial(build.unary, "isnan"), x)


def _is_infinite(x: Any) -> Expr:
    node = build.as_expr(x)
    return (
        build.binary("eq", build.unary("abs", build.unify(node, 0.0)[0]), math.inf)
        if node.dtype.is_float
        else build.FALSE
    )


def isinf(x: Any, span: Any = None) -> Any:
    """Whether x is infinite."""
    return elementwise(_is_infinite, x)


def isfinite(x: Any, span: Any = None) -> Any:
    """Whether x is neither infinite nor NaN."""
    return ~(isinf(x) | isnan(x))


def clamp_symmetric(x: Any, limit: Any) -> Any:
    """x limited to the range from -limit to limit; NaN if either is."""
    bound = values.cast(limit, values.parts_of(x)[0].dtype.name)
    return scalars.Select(isnan(x) | isnan(bound), x + bound, copysign(scalars.min(scalars.abs(x), bound), x))


def copysign(x: Any, y: Any) -> Any:
    """x with the sign of y. A float x keeps its type, since a conversion would change the bits of a NaN."""

    def one(size: Expr, sign: Expr) -> Expr:
        if size.dtype.is_float and sign.dtype.is_float and size.dtype is not sign.dtype and size.dtype.bits >= 16:
            negative = build.binary("lt", build.reinterpret(sign, integer(sign.dtype.bits)), 0)
            sign = build.select(negative, build.const(-1, size.dtype), build.const(1, size.dtype))
        return build.function("copysign", size, sign)

    return elementwise(lambda a, b: one(build.as_expr(a), build.as_expr(b)), x, y)


def fast_rcp(x: Any) -> Any:
    """A fast, approximate 1 / x."""
    return apply("fast_divide", 1, x)


def _in_mode(mode: Any, nearest: Any, redirect: Callable[..., Expr], *operands: Any) -> Any:
    """The nearest result, or else what `redirect` makes of the mode, that result and the operands."""
    if mode not in ("rn", "rz", "ru", "rd"):
        raise CompileError(f"{mode!r} is not a rounding mode", hint="use rn, rz, ru or rd")
    if mode == "rn":
        return nearest
    if (kind := values.parts_of(nearest)[0].dtype) not in (FLOAT32, FLOAT64):
        raise CompileError(f"the rounding mode {mode!r} needs float32 or float64, got {kind}")
    return elementwise(lambda *lanes: redirect(mode, *(build.cast(x, kind) for x in lanes)), nearest, *operands)


def _exactly(name: str, *operands: Any) -> Any:
    """Computed in float64, which fast math leaves precise; rounding such a quotient or root again is harmless."""

    def rounded(*lanes: Any) -> Expr:
        kind = build.function(name, *lanes).dtype
        return build.cast(build.function(name, *(build.cast(build.cast(x, kind), FLOAT64) for x in lanes)), kind)

    return elementwise(rounded, *operands)


def ieee_add(x: Any, y: Any, rounding_mode: str = "rn") -> Any:
    """x + y, rounded to nearest ("rn"), towards zero ("rz"), upwards ("ru") or downwards ("rd")."""
    return ieee_fmaf(x, 1, y, rounding_mode)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> Any:
    """x - y, rounded as by T.ieee_add."""
    return ieee_fmaf(y, -1, x, rounding_mode)


def _unfused_product(x: Any, y: Any) -> Expr:
    """Adds a zero of the product's sign. No compiler can drop that addition, so none can fuse another in its place."""
    product = build.mul(x, y)
    if not product.dtype.is_float or isinstance(product, Const):
        return product
    return build.function("fma", x, y, build.function("copysign", build.const(0, product.dtype), product))


def ieee_mul(x: Any, y: Any, rounding_mode: str = "rn") -> Any:
    """x * y, rounded as by T.ieee_add before anything is added to it."""
    return _in_mode(rounding_mode, elementwise(_unfused_product, x, y), directed.product, x, y)


def ieee_fmaf(x: Any, y: Any, z: Any, rounding_mode: str = "rn") -> Any:
    """x * y + z, rounded once as by T.ieee_add."""
    return _in_mode(rounding_mode, apply("fma", x, y, z), directed.fused, x, y, z)


def ieee_fdiv(x: Any, y: Any, rounding_mode: str = "rn") -> Any:
    """x / y, rounded as by T.ieee_add."""
    return _in_mode(rounding_mode, _exactly("divide", x, y), directed.quotient, x, y)


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Any:
    """1 / x, rounded as by T.ieee_add."""
    return ieee_fdiv(1, x, rounding_mode)


def ieee_fsqrt(x: Any, rounding_mode: str = "rn") -> Any:
    """The square root, rounded as by T.ieee_add."""
    return _in_mode(rounding_mode, _exactly("sqrt", x), directed.root, x)


def ieee_frsqrt(x: Any) -> Any:
    """1 / sqrt(x), computed in float64."""
    return values.cast(1 / apply("sqrt", values.cast(x, "float64")), values.parts_of(x)[0].dtype.name)


def add2(x: Any, y: Any) -> Any:
    """x + y, for each lane."""
    return elementwise(build.add, x, y)


def sub2(x: Any, y: Any) -> Any:
    """x - y, for each lane."""
    return elementwise(build.sub, x, y)


def mul2(x: Any, y: Any) -> Any:
    """x * y, for each lane."""
    return elementwise(build.mul, x, y)


fmul = ieee_mul

"""Floating-point arithmetic.

An approximate instruction gives the correctly rounded result, so a GPU's may differ in its last bits. A `mul` and an
`add` with no rounding modifier stay apart, though the assembler is free to fuse them.
"""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.rounding import MODES, canonical, clamped, error_of, flushed, fused, rounded, two_sum
from tests.ptx.isa.table import Formula, computes
from tests.ptx.types import FLOATS, bits_of, pairwise

_APPROXIMATIONS = {
    "ex2": (np.exp2, ("f32", "f16", "f16x2", "bf16", "bf16x2")),
    "tanh": (np.tanh, ("f32", "f16", "f16x2", "bf16", "bf16x2")),
    "lg2": (np.log2, ("f32",)),
    "sin": (np.sin, ("f32",)),
    "cos": (np.cos, ("f32",)),
    "rsqrt": (lambda x: 1 / np.sqrt(x), ("f32", "f64")),
}
_ROUNDED = {
    # The function, and what has the sign of the true result less the one given.
    "mul": (np.multiply, lambda result, a, b: a * b - result),
    "div": (np.divide, lambda result, a, b: a / b - result),
    "rcp": (np.reciprocal, lambda result, a: 1 / a - result),
    "sqrt": (np.sqrt, lambda result, a: a - result * result),
}
_CLASSES = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & (flushed(x) == x),
    "subnormal": lambda x: np.isfinite(x) & (flushed(x) != x),
}


def _wide(values):
    return values.astype(np.float64, copy=False)


def _formula(opcode, kind, count, compute, clamps=()):
    """Adds what all float instructions share: pairs, `.ftz`, clamping, and the one NaN."""
    flushes = kind != "f64" and opcode.has("ftz")
    clamp = opcode.take(*clamps) if kind != "f64" else None

    def single(*operands):
        result = flushed(compute(*map(flushed, operands))) if flushes else compute(*operands)
        return canonical(clamped(result, 1 if clamp == "sat" else None) if clamp else result)

    return Formula(pairwise(single, kind), (kind,), (kind,) * count)


def _sum(a, b, kind, mode):
    """Of two float64s, rounded once."""
    total, error = two_sum(a, b)
    # An exact zero is negative when rounding down, unless both terms are positive zeros.
    return rounded(np.where(total == 0, -(-a - b), total) if mode == "rm" else total, kind, mode, error)


@computes("add", "sub", floats=[True])
def add(opcode):
    kind, mode = opcode.type(*FLOATS), opcode.take(*MODES) or "rn"
    element, sign = kind.removesuffix("x2"), 1 if opcode.name == "add" else -1

    def directed(a, b):
        return _sum(_wide(a), sign * _wide(b), element, mode)

    # NumPy adds 16-bit floats in float32, which is wide enough for the second rounding to do no harm.
    return _formula(opcode, kind, 2, (np.add if sign > 0 else np.subtract) if mode == "rn" else directed, ["sat"])


@computes("fma", "mad", floats=[True])
def multiply_add(opcode):
    kind, mode = opcode.type(*FLOATS), opcode.need(*MODES)
    element = kind.removesuffix("x2")

    def double(a, b, c):
        nearest = fused(a, b, c)
        if mode == "rn":
            return nearest
        error = error_of(lambda result, a, b, c: a * b + c - result, nearest, a, b, c)
        nearest = np.where((nearest == 0) & (error == 0), -fused(-a, b, -c), nearest) if mode == "rm" else nearest
        return rounded(nearest, "f64", mode, error)

    def narrow(a, b, c):
        product, addend = _wide(a) * _wide(b), _wide(c)
        if element == "f32" and mode == "rn":
            # Rounding twice goes wrong only where the first lands halfway between two float32s.
            result = (total := product + addend).astype(np.float32)
            if not np.count_nonzero((total.view(np.int64) & 0x0FFFFFFF == 0) & (abs(result - total) > 0)):
                return result
        return _sum(product, addend, element, mode)

    return _formula(opcode, kind, 3, double if kind == "f64" else narrow, ["sat", "relu"])


@computes(*_ROUNDED, floats=[True])
def correctly_rounded(opcode):
    name, (function, excess) = opcode.name, _ROUNDED[opcode.name]
    kind = opcode.type(*FLOATS) if name == "mul" else opcode.type("f32", "f64")
    estimates = ("approx", "full") if name == "div" else ("approx",)
    mode = opcode.take(*MODES) or "rn" if name == "mul" else opcode.need(*MODES, *estimates)
    if kind == "f64" and mode in estimates:
        if name != "rcp" or not opcode.has("ftz"):
            raise Unsupported(f"there is no {opcode.text}")
        return _coarse(function)

    def directed(*operands):
        nearest = function(*map(_wide, operands))
        error = error_of(excess, nearest, *operands) if kind == "f64" else None
        return rounded(nearest, kind.removesuffix("x2"), mode, error)

    def by_reciprocal(a, b):
        return np.where(abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)

    compute = by_reciprocal if (name, mode) == ("div", "approx") else directed if mode in MODES[1:] else function
    return _formula(opcode, kind, function.nin, compute, ["sat"] * (name == "mul"))


def _coarse(function):
    """The estimates with `.ftz.f64` read and write only the upper 32 bits."""

    def upper(values):
        return flushed((values.view(np.uint64) >> 32 << 32).view(np.float64))

    return Formula(lambda a: upper(function(upper(a))), ("f64",), ("f64",))


@computes(*_APPROXIMATIONS, floats=[True])
def approximate(opcode):
    function, kinds = _APPROXIMATIONS[opcode.name]
    kind, _ = opcode.type(*kinds), opcode.need("approx")
    if kind == "f64" and opcode.has("ftz"):
        return _coarse(function)
    return _formula(opcode, kind, 1, lambda a: rounded(function(_wide(a)), kind.removesuffix("x2")))


@computes("abs", "neg", floats=[True])
def sign(opcode):
    return _formula(opcode, opcode.type(*FLOATS), 1, np.abs if opcode.name == "abs" else np.negative)


@computes("copysign", floats=[True])
def copy_sign(opcode):
    kind = opcode.type("f32", "f64")
    return Formula(lambda sign, magnitude: np.copysign(magnitude, sign), (kind,), (kind, kind))


def extreme(name, a, b, propagates=False):
    """`min` or `max`. -0 is less than +0, and a NaN loses to a number unless it `propagates`."""
    x, y = a.view(bits_of(a.dtype)), b.view(bits_of(a.dtype))
    tie = (x | y if name == "min" else x & y).view(a.dtype)
    numbers = {"min": np.minimum, "max": np.maximum} if propagates else {"min": np.fmin, "max": np.fmax}
    if not propagates:
        # A signalling NaN would win in NumPy.
        a, b = np.where(a != a, b, a), np.where(b != b, a, b)
    return np.where(a == b, np.where((x ^ y) << 1 == 0, tie, a), numbers[name](a, b))


@computes("min", "max", floats=[True])
def choose(opcode):
    kind, propagates = opcode.type(*FLOATS), opcode.has("NaN")

    def by_magnitude(a, b):
        result = extreme(opcode.name, abs(a), abs(b), propagates)
        return np.where(np.signbit(a) ^ np.signbit(b), -result, result)

    if opcode.has("xorsign") and opcode.need("abs"):
        return _formula(opcode, kind, 2, by_magnitude)
    return _formula(opcode, kind, 2, lambda a, b: extreme(opcode.name, a, b, propagates))


@computes("testp", floats=[True])
def classify(opcode):
    return Formula(_CLASSES[opcode.need(*_CLASSES)], ("pred",), (opcode.type("f32", "f64"),))

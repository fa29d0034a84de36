"""`cvt`, between any two of the integer and float types."""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.rounding import MODES, TO_INTEGER, canonical, clamped, flushed, rounded, two_sum
from tests.ptx.isa.table import Formula, computes
from tests.ptx.types import DTYPES, FP8, HALVES, INTEGERS, packed, pairwise, size_of

_INTEGERS = ("u8", "s8", *INTEGERS)
_FLOATS = ("f32", "f64", *HALVES, *(f"{kind}x2" for kind in FP8))
_TO_WHOLE = tuple(f"{mode}i" for mode in MODES)


@computes("cvt", floats=[False, True])
def convert(opcode):
    target, source = opcode.type(*_INTEGERS, *_FLOATS, "tf32"), opcode.type(*_INTEGERS, *_FLOATS)
    if source in _INTEGERS:
        compute = _between_integers(opcode, target) if target in _INTEGERS else _from_integer(opcode, target)
    elif target in _INTEGERS:
        compute = _to_integer(opcode, target, source)
    else:
        return _between_floats(opcode, target, source)
    if "x2" in target + source or target == "tf32":
        raise Unsupported(f"there is no {opcode.text}")
    return Formula(compute, (target,), (source,), wider=True)


def _between_integers(opcode, target):
    if not opcode.has("sat"):
        return lambda a: a
    limits = np.iinfo(DTYPES[target])
    return lambda a: a.clip(max(limits.min, np.iinfo(a.dtype).min), min(limits.max, np.iinfo(a.dtype).max))


def _from_integer(opcode, target):
    mode, saturates = opcode.need(*MODES), opcode.has("sat")

    def compute(a):
        if a.itemsize < 8:
            nearest, error = a.astype(np.float64), None
        else:
            nearest, error = two_sum((a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))
        result = rounded(nearest, target, mode, error)
        return clamped(result, 1) if saturates else result

    return compute


def _to_integer(opcode, target, source):
    """It always saturates. NaN gives 0, but the top bit alone where either type has 64 bits."""
    to_whole, flushes = TO_INTEGER[opcode.need(*_TO_WHOLE)[:2]], source == "f32" and opcode.has("ftz")
    opcode.take("sat")
    dtype, limits = DTYPES[target], np.iinfo(DTYPES[target])
    of_nan = np.array([1 << limits.bits - 1 if source == "f64" or limits.bits == 64 else 0], np.uint64).astype(dtype)

    def compute(a):
        whole = to_whole((flushed(a) if flushes else a).astype(np.float64))
        result = np.where(
            whole >= float(limits.max), dtype.type(limits.max), whole.clip(limits.min, None).astype(dtype)
        )
        return np.where(whole != whole, of_nan, result)

    return compute


def _between_floats(opcode, target, source):
    element, origin = target.removesuffix("x2"), source.removesuffix("x2")
    to_whole = opcode.take(*_TO_WHOLE) if target == source else None
    narrows = size_of(element) < size_of(origin) or element == "tf32"
    mode = opcode.take(*MODES, *["rna"] * (element == "tf32"), required=narrows) or "rn"
    flushes, clamp = "f32" in (element, origin) and opcode.has("ftz"), opcode.take("sat", "relu")
    saturates = opcode.take("satfinite", required=element in FP8) is not None

    def single(a):
        wide = (flushed(a) if flushes and origin == "f32" else a).astype(np.float64)
        result = rounded(TO_INTEGER[to_whole[:2]](wide) if to_whole else wide, element, mode, None, saturates)
        result = flushed(result) if flushes and element == "f32" else result
        return canonical(clamped(result, 1 if clamp == "sat" else None) if clamp else result)

    def pair(high, low):
        return packed(np.stack(np.broadcast_arrays(single(low), single(high)), 1))

    if (target, source) == (element, origin):
        return Formula(single, (target,), (source,), wider=True)
    if target != element and source == "f32":
        return Formula(pair, (target,), (source, source))
    if target != element and source != origin and (element in FP8) != (origin in FP8):
        return Formula(pairwise(single, source), (target,), (source,))
    raise Unsupported(f"there is no {opcode.text}")

"""The scalar operations of the tile IR, on one-dimensional NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tl2triton.ir import ops
from tl2triton.ir.dtypes import BOOL, E5M2, E8M0, FLOAT32, FLOAT64, DType

Array = np.ndarray[Any, Any]

_NARROW_INTEGERS = {"int4": np.int8, "uint4": np.uint8}


def constant(value: Any, dtype: DType) -> Array:
    if dtype is E5M2:  # A conversion would saturate its infinity.
        return np.array([value], dtype.numpy)
    return convert(np.array([value], np.float64 if dtype.is_float else np.uint64 if value > 0 else np.int64), dtype)


def widened(x: Array) -> Array:
    """`x` in a type that NumPy computes in: fp32 for narrower floats, a byte for 4-bit integers."""
    if x.dtype.kind in "biu" or (x.dtype.kind == "f" and x.itemsize >= 4):
        return x
    return x.astype(_NARROW_INTEGERS.get(x.dtype.name, np.float32))


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def convert(x: Array, dtype: DType) -> Array:
    """The IR's `cast`. A float outside an integer's range, which is undefined, saturates as on a GPU."""
    if x.dtype == dtype.numpy:
        return x
    x = widened(x)
    if dtype is BOOL:
        return x != 0
    if dtype.is_integer and x.dtype.kind == "f":
        holder = np.dtype(f"{'i' if dtype.kind == 'int' else 'u'}{max(dtype.bits, 32) // 8}")
        low, high = np.iinfo(holder).min, np.iinfo(holder).max
        whole = np.nan_to_num(x.astype(np.float64)).clip(low, None)
        x = np.where(whole >= high, holder.type(high), whole.astype(holder))
    elif dtype is E8M0:
        fraction, exponent = np.frexp(np.abs(x.astype(np.float64)).clip(dtype.lowest, dtype.highest))
        x = np.where(np.isnan(fraction), np.nan, np.ldexp(1.0, exponent - (fraction == 0.5)))
    elif dtype.is_float and dtype.bits <= 8:
        x = x.astype(np.float64).clip(dtype.lowest, dtype.highest)
    return x.astype(dtype.numpy)


def _truncdiv(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _popcount(x: Array) -> Array:
    return np.unpackbits(np.ascontiguousarray(x).view(np.uint8)).reshape(len(x), -1).sum(1)


def _clz(x: Array) -> Array:
    smeared = bits_of(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return 8 * x.itemsize - _popcount(smeared)


def _philox(seed: Array, *words: Array) -> Array:
    """Philox-4x32-10. Words are held in 64 bits, so that a product keeps its high half."""
    low, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    k0, k1 = seed & low, seed >> half
    c0, c1, c2, c3 = (word.astype(np.uint64) for word in words[:4])
    for _ in range(10):
        a, b = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = b >> half ^ c1 ^ k0, b & low, a >> half ^ c3 ^ k1, a & low
        k0, k1 = k0 + np.uint64(0x9E3779B9) & low, k1 + np.uint64(0xBB67AE85) & low
    return (c0, c1, c2, c3)[int(words[4][0])]


OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "truncdiv": _truncdiv,
    "truncmod": np.fmod,
    "ceildiv": lambda a, b: a // b + (a % b != 0),
    "min": np.fmin,
    "max": np.fmax,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "isnan": np.isnan,
    "cast": lambda x: x,
    "popcount": _popcount,
    "clz": _clz,
    "philox": _philox,
}


def apply(name: str, dtype: DType, *operands: Array) -> Array:
    """Any operation but `select` and `address`, which decide what is read."""
    if name == "reinterpret":
        return operands[0].view(dtype.numpy)
    if function := ops.function_of(name):
        exact = np.asarray(function.reference(*(x.astype(np.float64) for x in operands)))
        return convert(convert(exact, FLOAT64 if dtype is FLOAT64 else FLOAT32), dtype)
    return convert(OPERATIONS[name](*map(widened, operands)), dtype)


def combiner(name: str, propagate_nan: bool = False) -> Any:
    """The NumPy ufunc for one of `ops.COMBINERS`."""
    return (
        {"max": np.maximum, "min": np.minimum}[name] if propagate_nan and name in ("max", "min") else OPERATIONS[name]
    )


def exact(x: Array) -> Array:
    """`x` in a type in which the order of a sum hardly matters."""
    x = widened(x)
    return x.astype(np.float64) if x.dtype.kind == "f" else x

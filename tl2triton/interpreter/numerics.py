"""The arithmetic that Triton's interpreter lacks or gets wrong, in NumPy.

The interpreter holds bf16 and fp8 values as unsigned integers. Types go by Triton's names here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tl2triton.ir import dtypes, ops

HELD_AS_BITS = {
    "bf16": dtypes.BFLOAT16,
    "fp8e4nv": dtypes.E4M3,
    "fp8e5": dtypes.E5M2,
    "fp8e4b8": dtypes.E4M3FNUZ,
    "fp8e5b16": dtypes.E5M2FNUZ,
}


def decode(data: np.ndarray, name: str) -> np.ndarray:
    """The numbers that the interpreter's array stands for."""
    dtype = HELD_AS_BITS.get(name)
    return data if dtype is None else data.view(dtype.numpy).astype(np.float32)


def encode(numbers: np.ndarray, name: str, held: np.dtype, toward_zero: bool = False) -> np.ndarray:
    """Numbers as an array of type `held`. Floats round to nearest even, and 8-bit floats saturate, as on a GPU."""
    dtype = HELD_AS_BITS.get(name)
    if dtype is None:
        data = numbers.astype(held, copy=False)
    else:
        wide = numbers if numbers.dtype == np.float32 else numbers.astype(np.float64)
        if dtype.bits == 8:
            limit = float(ml_dtypes.finfo(dtype.numpy).max)
            wide = np.clip(wide, -limit, limit)
        data = wide.astype(dtype.numpy).view(held)
    if toward_zero:
        too_far = np.abs(decode(data, name)) > np.abs(numbers)
        data = (data.view(f"u{held.itemsize}") - too_far).view(held)
    return data


def product(a: np.ndarray, b: np.ndarray, accumulator: np.ndarray) -> np.ndarray:
    """a @ b + accumulator, in a type that BLAS has and that holds any sum of 8-bit integer products exactly."""
    work = np.float32 if accumulator.dtype in (np.float16, np.float32) else np.float64
    result = np.matmul(a.astype(work, copy=False), b.astype(work, copy=False))
    return (result.astype(np.int64) if accumulator.dtype.kind in "iu" else result) + accumulator


def _bits(x: np.ndarray) -> np.ndarray:
    """The bits of each element along a new last axis, highest first."""
    shifts = np.arange(x.itemsize * 8 - 1, -1, -1).astype(x.dtype)
    return (x[..., None] >> shifts & 1).astype(bool)


def _leading_zeros(bits: np.ndarray) -> np.ndarray:
    return np.where(bits.any(-1), bits.argmax(-1), bits.shape[-1])


def _exactly(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*(arg.astype(np.float64) for arg in args))


def _libdevice() -> dict[str, tuple[Callable[..., Any], str | None]]:
    floats: dict[str, Callable[..., Any]] = {
        "fdim": lambda a, b: np.maximum(a - b, 0),
        "ldexp": lambda x, n: x * np.exp2(n),
        "nearbyint": np.rint,
        "rcp_rn": np.reciprocal,
        "rsqrt_rn": ops.FUNCTIONS["rsqrt"].reference,
        "add_rn": np.add,
        "sub_rn": np.subtract,
        "mul_rn": np.multiply,
        "fma_rn": ops.FUNCTIONS["fma"].reference,
        "fast_dividef": np.divide,
        "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
        "normcdf": lambda x: ops.FUNCTIONS["erfc"].reference(-x / math.sqrt(2)) / 2,
    }
    for name, row in ops.FUNCTIONS.items():
        for spelling in (name, f"fast_{name}f", row.precise, row.fast or name):
            floats[spelling.rpartition(".")[2]] = row.reference
    return {
        **{name: (_exactly(function), None) for name, function in floats.items()},
        "abs": (np.abs, None),
        "popc": (lambda x: _bits(x).sum(-1), "i32"),
        "clz": (lambda x: _leading_zeros(_bits(x)), "i32"),
        "ffs": (lambda x: np.where(x, _leading_zeros(_bits(x)[..., ::-1]) + 1, 0), "i32"),
        "isnan": (np.isnan, "i1"),
        "isinf": (np.isinf, "i1"),
        "finitef": (np.isfinite, "i1"),
        "isfinited": (np.isfinite, "i1"),
        "signbit": (np.signbit, "i32"),
        "llrint": (np.rint, "i64"),
        "float2int_rn": (np.rint, "i32"),
        "float_as_int": (lambda x: x.view(np.int32), "i32"),
        "float_as_uint": (lambda x: x.view(np.int32), "i32"),
        "int_as_float": (lambda x: x.view(np.float32), "fp32"),
    }


LIBDEVICE = _libdevice()
"""For each libdevice function: what it computes, and its result type where that is not its first operand's."""

"""PTX's types as NumPy's, and its literals."""

import functools
import re

import ml_dtypes
import numpy as np

from tests.ptx.faults import Unsupported

BITS = ("b16", "b32", "b64")
UNSIGNED = ("u16", "u32", "u64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = (*UNSIGNED, *SIGNED)
SHORT_PAIRS = ("u16x2", "s16x2")
BYTES = ("b8", "u8", "s8")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = ("f32", "f64", "f32x2", *HALVES)
FP8 = ("e4m3", "e5m2")
NIBBLES = ("s4", "u4")

_FLOATS = {
    **{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "tf32": np.float32, "f64": np.float64},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
DTYPES = {
    "pred": np.dtype(bool),
    **{name: np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}") for name in (*BITS, *INTEGERS, *BYTES)},
    **{name: np.dtype(dtype) for name, dtype in _FLOATS.items()},
    **{f"{name}x2": np.dtype(f"u{2 * np.dtype(_FLOATS[name]).itemsize}") for name in ("f16", "bf16", "f32", *FP8)},
    **dict.fromkeys(SHORT_PAIRS, np.dtype(np.uint32)),
}
"""A pair is held as one unsigned number."""

UNDEFINED = 0x7FFE
"""Fills registers and memory that nothing has written. Repeated, it is a NaN in every format of 16 bits or more."""


def size_of(kind):
    return DTYPES[kind].itemsize


def width_of(kind):
    """In bits."""
    return 4 if kind in NIBBLES else 8 * size_of(kind)


def bits_of(dtype):
    """The unsigned type of the same size."""
    return DTYPES[f"u{8 * dtype.itemsize}"]


@functools.cache
def undefined(kind):
    return np.zeros(1, bool) if kind == "pred" else np.full(4, UNDEFINED, np.uint16).view(DTYPES[kind])[:1]


def unpacked(values, kind):
    """Each number as a row of narrower ones, lowest first."""
    return values[:, None].view(DTYPES[kind])


def packed(rows):
    """Each row as one unsigned number."""
    return np.ascontiguousarray(rows).view(f"u{rows.shape[1] * rows.itemsize}")[:, 0]


def pairwise(function, kind):
    """`function`, applied to the lower elements of pairs and to the upper ones, if the type is a pair."""
    if not kind.endswith("x2"):
        return function

    def on_pairs(*operands):
        rows = np.broadcast_arrays(*(unpacked(operand, kind.removesuffix("x2")) for operand in operands))
        return packed(function(*(row.ravel() for row in rows)).reshape(-1, 2))

    return on_pairs


def integer(text):
    if not re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d*)U?", text):
        raise Unsupported(f"expected an integer, got {text}")
    digits = text.removesuffix("U")
    return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)


@functools.cache
def literal(text, kind):
    """An array of one element, which stands for the same value in every thread."""
    dtype = DTYPES[kind]
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        size = (len(text) - 2) // 2
        value = np.array([int(text[2:], 16)], f"u{size}").view(f"f{size}")
    elif re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        value = np.array([float(text)])
    elif dtype.kind in "uib":
        return np.array([integer(text) % 2**64], np.uint64).astype(dtype)
    else:
        raise Unsupported(f"{text} is no literal of type .{kind}")
    if kind not in ("f32", "f64", "b32", "b64"):
        raise Unsupported(f"{text} is no literal of type .{kind}")
    return value.astype(f"f{dtype.itemsize}", copy=False).view(dtype)

"""Scalar element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """A scalar type. There is one instance of each, so compare with `is` or `==`."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return named, (self.name,)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def numpy(self) -> np.dtype:
        """The NumPy type that holds one value; a 4-bit value takes a whole byte there."""
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @cached_property
    def lowest(self) -> int | float:
        """The smallest finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.numpy).min)
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @cached_property
    def highest(self) -> int | float:
        """The largest finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.numpy).max)
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "int")) - 1


BOOL = DType("bool", "bool", 8)
INT4, INT8, INT16, INT32, INT64 = (DType(f"int{n}", "int", n) for n in (4, 8, 16, 32, 64))
UINT4, UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{n}", "uint", n) for n in (4, 8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{n}", "float", n) for n in (16, 32, 64))
BFLOAT16 = DType("bfloat16", "float", 16)
E4M3 = DType("float8_e4m3fn", "float", 8)
E5M2 = DType("float8_e5m2", "float", 8)
E4M3FNUZ = DType("float8_e4m3fnuz", "float", 8)
E5M2FNUZ = DType("float8_e5m2fnuz", "float", 8)
E8M0 = DType("float8_e8m0fnu", "float", 8)
E2M1 = DType("float4_e2m1fn", "float", 4)

DTYPES = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}


def named(name: str) -> DType:
    return DTYPES[name]


def integer(bits: int, signed: bool = True) -> DType:
    return DTYPES[f"{'int' if signed else 'uint'}{bits}"]


def promote(a: DType, b: DType) -> DType:
    """The type of a mixed operation: float beats int, wider beats narrower, unsigned wins a tie."""
    if a is b or b is BOOL:
        return a
    if a is BOOL:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    if a.is_float:
        return FLOAT16 if FLOAT16 in (a, b) else a
    return a if a.kind == "uint" else b

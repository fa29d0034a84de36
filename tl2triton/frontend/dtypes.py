"""Element types as users spell them."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend.builder import locating
from tl2triton.interning import interned
from tl2triton.ir import dtypes
from tl2triton.ir.dtypes import DType

SYNONYMS = {
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "e4m3_float8": "float8_e4m3",
    "e5m2_float8": "float8_e5m2",
    "e4m3fnuz_float8": "float8_e4m3fnuz",
    "float4_e2m1fn_x2": "float4_e2m1fnx2",
}
"""Other spellings of a type's name."""

ELEMENTS = {**dtypes.DTYPES, "float8_e4m3": dtypes.E4M3, "tfloat32": dtypes.FLOAT32, "handle": dtypes.INT64}
"""The IR type of each scalar type."""

WITHOUT_TRITON_TYPE = {
    "float8_e3m4": 8,
    "float8_e4m3b11fnuz": 8,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1_unpacked": 8,
}
"""Types that can be named but not used, with their widths."""

LANES = (2, 4, 8, 16, 32, 64)
_TORCH_STORAGE = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float4_e2m1fn_x2"}
_NAME = re.compile(r"(.+?)(?:x(\d+))?")


class ElementType(str):
    """A scalar or vector type. It is its TileLang name, so it compares and hashes like that string."""

    scalar_name: str
    lanes: int

    def __new__(cls, spelling: Any) -> Any:
        if isinstance(spelling, ElementType):
            return spelling
        if isinstance(spelling, type) and issubclass(spelling, np.generic):
            spelling = np.dtype(spelling)
        name = spelling.__name__ if isinstance(spelling, type) else str(spelling).removeprefix("torch.")
        return _parse(cls, SYNONYMS.get(name, name))

    @property
    def element(self) -> DType:
        """The IR type of one lane."""
        if self.scalar_name in WITHOUT_TRITON_TYPE:
            raise UnsupportedError(f"Triton has no {self.scalar_name} type", hint="store the bits in uint8")
        return ELEMENTS[self.scalar_name]

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return WITHOUT_TRITON_TYPE.get(self.scalar_name) or self.element.bits

    @property
    def bytes(self) -> int:
        """The size of all lanes, rounded up."""
        return (self.bits * self.lanes + 7) // 8

    itemsize = bytes

    def with_lanes(self, lanes: int) -> Any:
        return type(self)(self.scalar_name if lanes == 1 else f"{self.scalar_name}x{lanes}")

    def is_float4(self) -> bool:
        return self.scalar_name.startswith("float4")

    def is_float4_e2m1fn(self) -> bool:
        return self.scalar_name == "float4_e2m1fn"

    def is_float4_e2m1_unpacked(self) -> bool:
        return self.scalar_name == "float4_e2m1_unpacked"

    def as_torch(self) -> Any:
        """The torch type that stores this one; 4-bit types are stored in pairs."""
        import torch

        return getattr(torch, _TORCH_STORAGE.get(self.element.name, self.element.name))

    torch = as_torch


@interned
@locating
def _parse(cls: type[ElementType], name: str) -> ElementType:
    match = _NAME.fullmatch(name)
    if match is None or (match[1] not in ELEMENTS and match[1] not in WITHOUT_TRITON_TYPE):
        raise CompileError(f"{name!r} is not a dtype", hint='use a name such as "float16", or T.float16')
    made = str.__new__(cls, name)
    made.scalar_name, made.lanes = match[1], int(match[2] or 1)
    return made

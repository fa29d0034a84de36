"""Layouts whose offsets are then permuted with an exclusive or."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from tl2triton.compat import tables
from tl2triton.compat.cute.layouts import Layout, modes
from tl2triton.compat.cute.tuples import shaped
from tl2triton.compat.utils import cdiv
from tl2triton.errors import CompileError
from tl2triton.language.swizzles import SwizzleMode
from tl2triton.language.tables import row_major

__all__ = ["ComposedLayout", "Swizzle"]


@dataclass(frozen=True)
class Swizzle:
    """The `b_bits` bits from `m_base` up are flipped by those `s_shift` higher."""

    b_bits: int = 0
    m_base: int = 0
    s_shift: int = 0

    def __repr__(self) -> str:
        return f"Sw<{self.b_bits},{self.m_base},{self.s_shift}>"

    def __call__(self, offset: Any) -> Any:
        return offset ^ (offset >> self.s_shift & ((1 << self.b_bits) - 1) << self.m_base)

    @staticmethod
    def parse(text: str) -> Swizzle:
        if not (found := re.fullmatch(r"Sw<(\d+),(\d+),(\d+)>", text.replace(" ", ""))):
            raise ValueError(f"expected a swizzle such as Sw<3,4,3>, got {text!r}")
        return Swizzle(*map(int, found.groups()))

    @property
    def is_swizzled(self) -> bool:
        return self.b_bits > 0

    def recast(self, old_bits: int, new_bits: int) -> Swizzle:
        """The same permutation of memory, for offsets that count elements of another width."""
        base = self.m_base + old_bits.bit_length() - new_bits.bit_length() if self.is_swizzled else self.m_base
        if base < 0:
            raise CompileError(f"{self} permutes the parts of an element of {new_bits} bits")
        return replace(self, m_base=base)

    def to_swizzle_mode(self) -> SwizzleMode:
        if self.is_swizzled and (self.b_bits > 3 or (self.m_base, self.s_shift) != (4, 3)):
            raise CompileError(f"{self} is none of the hardware's swizzles of byte offsets")
        return SwizzleMode(self.b_bits)


@dataclass(frozen=True)
class ComposedLayout:
    """`swizzle(offset + layout(x))`."""

    swizzle: Swizzle
    offset: int
    layout: Layout

    def recast(self, old_bits: int, new_bits: int) -> ComposedLayout:
        def scaled(count: int) -> int:
            return cdiv(count * old_bits, new_bits)

        flat = [
            (scaled(extent), 1) if stride == 1 else (extent, scaled(stride)) for extent, stride in modes(self.layout)
        ]
        layout = Layout(*(shaped(self.layout.shape, iter(part)) for part in zip(*flat, strict=True)))
        return ComposedLayout(self.swizzle.recast(old_bits, new_bits), scaled(self.offset), layout)

    @staticmethod
    def from_tilelang(layout: Any, buffer: Any = None, least_b_bits: int | None = None) -> ComposedLayout | None:
        """With the narrowest swizzle that explains a `T.Layout`, if any does. With a `buffer`, offsets count bytes."""
        table = row_major(tables.places(layout))
        width = int(table.max()).bit_length()
        swizzles = (Swizzle(*bits) for bits in itertools.product(range(1, width), range(width), range(1, width)))
        useful = (s for s in swizzles if s.b_bits <= s.s_shift and s.m_base + s.s_shift + s.b_bits <= width)
        for swizzle in (Swizzle(), *useful):
            plain = swizzle(table)
            if found := Layout.from_table(plain - plain.flat[0]):
                if swizzle.is_swizzled:
                    swizzle = replace(swizzle, b_bits=max(swizzle.b_bits, least_b_bits or 0))
                if swizzle.b_bits > swizzle.s_shift or (swizzle(plain) != table).any():
                    return None
                made = ComposedLayout(swizzle, int(plain.flat[0]), found)
                return made if buffer is None else made.recast(buffer.dtype.bits, 8)
        return None

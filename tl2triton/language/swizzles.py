"""The hardware's swizzles of shared memory."""

from __future__ import annotations

import enum


class SwizzleMode(enum.Enum):
    """Each value is the number of address bits that are permuted."""

    NONE, SWIZZLE_32B, SWIZZLE_64B, SWIZZLE_128B = range(4)

    @staticmethod
    def from_ordinal(ordinal: int) -> SwizzleMode:
        return SwizzleMode(int(ordinal))

    def same_as(self, other: object) -> bool:
        return self is other

    def is_none(self) -> bool:
        return self.value == 0

    def is_swizzle_32b(self) -> bool:
        return self.value == 1

    def is_swizzle_64b(self) -> bool:
        return self.value == 2

    def is_swizzle_128b(self) -> bool:
        return self.value == 3

    def wgmma_layout_type(self) -> int:
        """The field of a matrix descriptor."""
        return -self.value % 4

    def tcgen05_layout_type(self) -> int:
        return 2 * self.wgmma_layout_type()

    def swizzle_atom_size(self) -> int:
        """The 16-byte words in a row of the pattern."""
        return 1 << self.value

    def swizzle_byte_size(self) -> int:
        return 16 << self.value if self.value else 1

    def smem_alignment(self) -> int:
        return 128 << self.value

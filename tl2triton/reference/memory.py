"""The bytes behind buffers, and the addressing of their elements."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tl2triton.errors import SanitizerError
from tl2triton.ir import visit
from tl2triton.ir.dtypes import BOOL, DType
from tl2triton.ir.expr import Buffer
from tl2triton.ir.program import Program
from tl2triton.reference.scalars import Array, bits_of

UNDEFINED = 0xFF
"""Each byte of memory that nothing has written: NaN in most float types, so that a use of it shows."""


def at_address(address: int, size: int) -> Array:
    """The process's own memory as an array of bytes."""
    if not size:
        return np.zeros(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


def span(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> int:
    """The bytes from a buffer's first element to the end of its last."""
    elements = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return 0 if min(shape, default=1) <= 0 else -(-elements * dtype.bits // 8)


def unit_bits(program: Program) -> dict[Buffer, int]:
    """For each root buffer, the width of the narrowest type that it is viewed as."""
    tensors = (param for param in program.params if isinstance(param, Buffer))
    widths: dict[Buffer, int] = {}
    for buffer in (*tensors, *visit.buffers(stmt for kernel in program.kernels for stmt in kernel.body)):
        widths[buffer.root] = min(buffer.dtype.bits, widths.get(buffer.root, 64))
    return widths


@dataclass(frozen=True)
class Elements:
    """One element of `buffer` for each lane, or one for all: at `offsets` in `memory`, counted in elements."""

    buffer: Buffer
    indices: Sequence[Array]
    memory: Array
    offsets: Array
    block: tuple[int, ...] | None = None
    """The block whose memory it is, if it is on the chip."""

    def __getitem__(self, chosen: Array) -> Elements:
        """The elements of some lanes."""
        *indices, offsets = (x[chosen] if len(x) > 1 else x for x in (*self.indices, self.offsets))
        return Elements(self.buffer, indices, self.memory, offsets, self.block)

    def describe(self, lane: int) -> str:
        indices = ", ".join(str(index[lane if len(index) > 1 else 0]) for index in self.indices)
        return f"{self.buffer.name}[{indices}]" if indices else self.buffer.name

    def read(self) -> Array:
        dtype = self.buffer.dtype
        if dtype.bits == 4:
            return (self.memory[self.offsets >> 1] >> (4 * (self.offsets & 1)).astype(np.uint8) & 15).view(dtype.numpy)
        words = self._words()[self.offsets]
        return words != 0 if dtype is BOOL else words.view(dtype.numpy)

    def write(self, values: Array) -> None:
        offsets, words = np.broadcast_arrays(self.offsets, bits_of(values))
        if self.buffer.dtype.bits != 4:
            self._words()[offsets] = words
            return
        for half, kept in enumerate((0xF0, 0x0F)):
            chosen = offsets & 1 == half
            places = offsets[chosen] >> 1
            self.memory[places] = self.memory[places] & kept | (words[chosen] & 15) << 4 * half

    def _words(self) -> Array:
        size = self.buffer.dtype.bits // 8
        return self.memory[: len(self.memory) // size * size].view(f"u{size}")


def pointed_to(buffer: Buffer, addresses: Array, offsets: Array) -> Elements:
    """The elements `offsets` past byte `addresses`."""
    bits = buffer.dtype.bits
    if not addresses.all() or (addresses % max(bits // 8, 1)).any():
        raise SanitizerError(f"{buffer.name} is used at a null or misaligned address")
    units = addresses * 2 + offsets if bits == 4 else addresses // (bits // 8) + offsets
    first = int(units.min()) & ~1
    memory = at_address(first * bits // 8, -(-(int(units.max()) + 1 - first) * bits // 8))
    return Elements(buffer, (addresses, offsets), memory, units - first)

"""Tensor maps: what the driver accepts for one, and where the elements of its boxes lie."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from tests.ptx.faults import Misaligned, Unsupported
from tests.ptx.proxy import CHUNK

SIZE, ALIGNMENT = 128, 64
KINDS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32.ftz", "f64", "bf16", "tf32")
"""The types of elements, in the order of the device's numbers."""
SWIZZLES = (0, 32, 64, 128)

_RANKS, _TAG = 5, b"TMAP"
_FIELDS = struct.Struct(f"=4s4B?7xQ{_RANKS}Q{_RANKS}Q{_RANKS}H14x")


@dataclass(frozen=True)
class TensorMap:
    """The innermost axis is the last, and strides count elements. The bytes of one are not those of the driver's."""

    address: int
    shape: tuple
    strides: tuple
    box: tuple
    kind: str
    element_size: int
    swizzle: int = 0
    pads_with_nan: bool = False

    def __post_init__(self):
        pitches, inner = [stride * self.element_size for stride in self.strides[:-1]], self.inner_bytes
        rules = {
            "a rank from 1 to 5": 0 < len(self.box) == len(self.shape) == len(self.strides) <= _RANKS,
            "an address that is a multiple of 16": self.address % CHUNK == 0,
            "extents from 1 to 2 ** 32": all(0 < extent <= 2**32 for extent in self.shape),
            "a last stride of 1": self.strides[-1] == 1,
            "strides that are multiples of 16 bytes, below 2 ** 40": all(
                pitch % CHUNK == 0 and 0 <= pitch < 2**40 for pitch in pitches
            ),
            "a box with extents from 1 to 256": all(0 < extent <= 256 for extent in self.box),
            "a box whose rows are a multiple of 16 bytes": inner % CHUNK == 0,
            "a box whose rows are no wider than the swizzle": inner <= (self.swizzle or inner),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"a tensor map needs {rule}: {self}")

    @property
    def inner_bytes(self):
        return self.box[-1] * self.element_size

    @property
    def box_bytes(self):
        return math.prod(self.box) * self.element_size

    def __bytes__(self):
        axes = [n for each in (self.shape, self.strides, self.box) for n in (*each, *[0] * _RANKS)[:_RANKS]]
        small = len(self.box), KINDS.index(self.kind), self.element_size, self.swizzle, self.pads_with_nan
        return _FIELDS.pack(_TAG, *small, self.address, *axes)

    @classmethod
    def from_bytes(cls, content):
        tag, rank, kind, size, swizzle, pads_with_nan, address, *axes = _FIELDS.unpack(content)
        if tag != _TAG:
            raise Unsupported("the address is not that of a tensor map")
        shape, strides, box = (tuple(axes[start : start + rank]) for start in range(0, len(axes), _RANKS))
        return cls(address, shape, strides, box, KINDS[kind], size, swizzle, pads_with_nan)

    def in_shared(self, starts):
        """The address of each chunk of the boxes that lie at `starts`. The swizzle applies to the whole address."""
        if (wrong := starts % 128).any():
            raise Misaligned(f"a box in shared memory is at {starts[wrong.argmax()]:#x}, which is no multiple of 128")
        if self.inner_bytes < self.swizzle:
            raise Unsupported("the rows of the box are narrower than its swizzle")
        linear = (starts[:, None] + np.arange(0, self.box_bytes, CHUNK)).ravel()
        return linear ^ (linear >> 7 & self.swizzle // CHUNK - 1) << 4 if self.swizzle else linear

    def in_global(self, corners):
        """For the same chunks, with a row of coordinates for each box: addresses, and how many bytes are in bounds."""
        size = self.element_size
        if (wrong := corners[:, -1] * size % CHUNK).any():
            raise Misaligned(f"a box starts at element {corners[wrong.argmax(), -1]} of a row: no multiple of 16 bytes")
        rows, inside = np.full((len(corners), 1), self.address), np.ones((len(corners), 1), bool)
        for corner, extent, stride, count in zip(corners.T, self.shape, self.strides, self.box[:-1], strict=False):
            index = (corner[:, None] + np.arange(count))[:, None]
            rows = (rows[..., None] + index * (stride * size)).reshape(len(corners), -1)
            inside = (inside[..., None] & (index >= 0) & (index < extent)).reshape(rows.shape)
        along = corners[:, -1, None, None] * size + np.arange(0, self.inner_bytes, CHUNK)
        lengths = (self.shape[-1] * size - along).clip(0, CHUNK) * (along >= 0)
        return (rows[..., None] + along).ravel(), (inside[..., None] * lengths).ravel()

"""Where a `wgmma` descriptor says that a matrix lies in shared memory.

With W the width of the swizzle in bytes, or 16 for none, byte `b` of line `i` is at `start` plus:

    K-major, swizzled    i // 8 * stride  + i % 8 * W + b
    K-major, plain       i // 8 * stride  + i % 8 * W + b // W * leading + b % W
    MN-major, swizzled   i // 8 * stride  + i % 8 * W + b // W * leading + b % W
    MN-major, plain      i // 8 * leading + i % 8 * W + b // W * stride  + b % W

A line runs along K in a K-major matrix, and along M or N in the other. The swizzle then applies to the whole address:
`address ^= (address >> 7) % (W // 16) << 4`.

The two plain forms follow the ISA alone, as Triton hardly emits them.
"""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.proxy import CHUNK

_WIDTHS = np.array([16, 128, 64, 32])


def addresses(descriptors, lines, chunks, k_major):
    """The address of each chunk of 16 bytes. The axes, to which the arguments broadcast: descriptor, line, chunk."""
    bits = descriptors.view(np.int64)[:, None, None]
    start, leading, stride = ((bits >> place & 0x3FFF) << 4 for place in (0, 16, 32))
    width = _WIDTHS[bits >> 62 & 3]
    if ((bits >> 49 & 7 > 0) & (width > CHUNK)).any():
        raise Unsupported("a swizzled descriptor has a base offset")
    if k_major and ((width > CHUNK) & (width <= np.max(chunks) * CHUNK)).any():
        raise Unsupported("a line along K is longer than the descriptor's swizzle is wide")
    if not k_major:
        leading, stride = np.where(width == CHUNK, stride, leading), np.where(width == CHUNK, leading, stride)
    beyond, within = np.divmod(chunks * CHUNK, width)
    linear = start + lines // 8 * stride + lines % 8 * width + beyond * leading + within
    return linear ^ (linear >> 7 & width // CHUNK - 1) << 4

"""The metadata of a 2:4 sparse A, which `mma.sp` and each warp of `wgmma.sp` read alike.

Each four elements along K have a field of 4 bits, lowest first, with the indices of the two that are kept. Those form
a matrix of half the depth, laid out as a dense A. Lane `4 g + t` has the fields of:

    16-bit types    row g in its low half and row g + 8 in its high half, for k from 16 (t % 2); t // 2 is the selector
    8-bit types     row g + 8 (t % 2), for k from 32 (t // 2); the selector is 0
"""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.types import integer, size_of

_ROWS = 16


def expander(scope, kind, metadata, selector, ordered):
    """A function of the machine, the lanes and each warp's kept elements. It gives each warp's whole A.

    A field that the ISA leaves undefined is an error, unless both its elements are zero.
    """
    read, pair, is_narrow = scope.reader(metadata, "b32"), integer(selector), size_of(kind) == 1
    if pair not in ((0,) if is_narrow else (0, 1)):
        raise Unsupported(f"a sparse product of {kind} cannot have the selector {pair}")

    def expand(machine, lanes, kept):
        indices = lanes.pick(read(machine.registers))[:, None] >> np.arange(0, 32, 2) & 3
        if is_narrow:
            indices = indices.reshape(-1, 8, 2, 2, 16).transpose(0, 3, 1, 2, 4)
        else:
            indices = indices.reshape(-1, 8, 2, 2, 2, 8)[:, :, pair].transpose(0, 3, 1, 2, 4)
        indices, kept = indices.reshape(-1, 2), kept.reshape(-1, 2)
        first, second = indices.T
        if (wrong := (first >= second if ordered else first == second) & kept.any(1)).any():
            at = wrong.argmax()
            raise Unsupported(f"the metadata {second[at] << 2 | first[at]:#06b} is undefined for {kept[at]}")
        whole = np.zeros((len(kept), 4))
        np.put_along_axis(whole, indices, kept, 1)
        return whole.reshape(-1, _ROWS, 64 // size_of(kind))

    return expand

"""The metadata of a 2:4 sparse A, which `mma.sp` and each warp of `wgmma.sp` read alike.

Each four units along K have a field of 4 bits, lowest first, with the indices of the two that are kept. Those form a
matrix of half the depth, laid out as a dense A. A unit is an element, but half a tf32, and a pair of 4-bit elements.

Of the four lanes from `4 g`, a product reads as many as its depth needs; the selector says which run of them. The
`t`th of the run has the fields of:

    units of 16 bits    row g in its low half and row g + 8 in its high half, from unit 16 t
    units of 8 bits     row g + 8 (t % 2), from unit 32 (t // 2)
"""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.types import integer, width_of

_ROWS = 16


def expander(scope, kind, depth, metadata, selector, ordered):
    """A function of the machine, the lanes and each warp's kept elements. It gives each warp's whole A.

    A field that the ISA leaves undefined is an error, unless what it places is all zero.
    """
    read, chosen, width = scope.reader(metadata, "b32"), integer(selector), width_of(kind)
    run = depth * width // (128 if width <= 8 else 256)
    if chosen not in range(4 // run):
        raise Unsupported(f"a sparse product of {kind} that is {depth} deep cannot have the selector {chosen}")

    def expand(machine, lanes, kept):
        words = lanes.pick(read(machine.registers)).reshape(-1, 8, 4 // run, run)[:, :, chosen]
        indices = words[..., None] >> np.arange(0, 32, 2) & 3
        indices = indices.reshape(len(words), 8, -1, 2, 16 if width <= 8 else 8).transpose(0, 3, 1, 2, 4).reshape(-1, 2)
        first, second = indices.T
        wrong = first >= second if ordered else first == second
        if kind == "tf32":
            wrong, indices = (first % 2 == 1) | (second != first + 1), indices[:, :1] // 2
        kept = kept.reshape(*indices.shape, -1)
        if (wrong := wrong & kept.any((1, 2))).any():
            at = wrong.argmax()
            raise Unsupported(f"the metadata {second[at] << 2 | first[at]:#06b} is undefined for {kept[at].ravel()}")
        whole = np.zeros((len(kept), 2 * kept.shape[1], kept.shape[2]))
        np.put_along_axis(whole, indices[..., None], kept, 1)
        return whole.reshape(-1, _ROWS, depth)

    return expand

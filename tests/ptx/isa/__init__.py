"""What each instruction does, after NVIDIA's "Parallel Thread Execution ISA". A module holds one family."""

from tests.ptx.isa import (
    accesses,
    atomics,
    bits,
    clusters,
    control,
    conversions,
    floats,
    integers,
    matrices,
    mbarriers,
    moves,
    tensors,
    warpgroups,
    warps,
)
from tests.ptx.isa.table import decode

__all__ = [
    "accesses",
    "atomics",
    "bits",
    "clusters",
    "control",
    "conversions",
    "decode",
    "floats",
    "integers",
    "matrices",
    "mbarriers",
    "moves",
    "tensors",
    "warpgroups",
    "warps",
]

"""The architectures that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

RESERVED_SHARED_BYTES = 1 << 10
"""The shared memory that the driver takes for each block."""


@dataclass(frozen=True)
class Target:
    """What the planner may assume about a device."""

    name: str
    backend: Literal["cuda", "hip", "portable"]
    capability: int
    """80 for sm_80; 0 where the device is not NVIDIA's or not known."""
    shared_bytes: int
    """Shared memory that one program may use."""
    multiprocessors: int
    warp_size: int = 32
    registers: int = 65536
    """32-bit registers on one multiprocessor."""

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_async_copy(self) -> bool:
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_tf32(self) -> bool:
        """Whether Triton takes `input_precision="tf32"`. Before sm_80 it does, and multiplies in full precision."""
        return self.backend != "hip" or self.name == "gfx942"

    # TileLang programs ask a kernel's target these, in TVM's words.

    @property
    def kind(self) -> SimpleNamespace:
        return SimpleNamespace(name="llvm" if self.backend == "portable" else self.backend)

    @property
    def arch(self) -> str:
        return self.name

    @property
    def attrs(self) -> dict[str, str]:
        return {"mcpu" if self.backend == "hip" else "arch": self.name}


PORTABLE = Target("portable", "portable", 0, 64 << 10, 64)
"""Code for any device that Triton supports, and for its interpreter."""

_AMD_SHARED_BYTES = {"gfx950": 160 << 10, "gfx1250": 320 << 10}
_AMD_MULTIPROCESSORS = {
    **{"gfx908": 120, "gfx90a": 104, "gfx942": 304, "gfx950": 256},
    **{"gfx1030": 40, "gfx1100": 48, "gfx1101": 30, "gfx1151": 20, "gfx1200": 16, "gfx1201": 32},
}


def amd_target(name: str, multiprocessors: int) -> Target:
    """Triton gives CDNA (gfx9) warps of 64 lanes, and RDNA warps of 32."""
    lanes = 64 if name.startswith("gfx9") else 32
    return Target(name, "hip", 0, _AMD_SHARED_BYTES.get(name, 64 << 10), multiprocessors, lanes, registers=131072)


TARGETS = {
    target.name: target
    for target in (
        PORTABLE,
        Target("sm_70", "cuda", 70, 96 << 10, 80),
        Target("sm_75", "cuda", 75, 64 << 10, 40),
        Target("sm_80", "cuda", 80, 163 << 10, 108),
        Target("sm_86", "cuda", 86, 99 << 10, 84),
        Target("sm_87", "cuda", 87, 163 << 10, 16),
        Target("sm_89", "cuda", 89, 99 << 10, 128),
        Target("sm_90", "cuda", 90, 227 << 10, 132),
        Target("sm_100", "cuda", 100, 227 << 10, 148),
        Target("sm_103", "cuda", 103, 227 << 10, 148),
        Target("sm_110", "cuda", 110, 227 << 10, 20),
        Target("sm_120", "cuda", 120, 99 << 10, 170),
        Target("sm_121", "cuda", 121, 99 << 10, 48),
        *(amd_target(name, count) for name, count in _AMD_MULTIPROCESSORS.items()),
    )
}
"""Each has the multiprocessors of one common device. A call on a GPU asks the device itself."""

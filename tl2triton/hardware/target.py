"""The architectures that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal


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

TARGETS = {
    target.name: target
    for target in (
        PORTABLE,
        Target("sm_80", "cuda", 80, 163 << 10, 108),
        Target("sm_86", "cuda", 86, 99 << 10, 84),
        Target("sm_89", "cuda", 89, 99 << 10, 128),
        Target("sm_90", "cuda", 90, 227 << 10, 132),
        Target("sm_100", "cuda", 100, 227 << 10, 148),
        Target("sm_120", "cuda", 120, 99 << 10, 170),
        Target("gfx942", "hip", 0, 64 << 10, 304, warp_size=64, registers=131072),
    )
}

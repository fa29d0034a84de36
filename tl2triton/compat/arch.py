"""`tilelang.carver.arch`: a device as the tile recommender and the analyzer see it."""

from __future__ import annotations

import re
from typing import Any

from tl2triton.compat import cpu, cuda_driver
from tl2triton.compat.targets import Target, target_is_rdna
from tl2triton.hardware.target import PORTABLE, TARGETS

# Data-sheet figures of each architecture's best-known part: dense fp16 TFLOP/s, and GB/s of device memory.
PEAKS: dict[str, Any] = {"sm_80": (312, 2039), "sm_89": (330, 1008), "sm_90": (989, 3350), "gfx942": (1307, 5300)}

_TENSOR_CORES = {
    ("float16", "float16"): range(70, 1000),
    ("float16", "float32"): range(70, 1000),
    ("bfloat16", "float32"): range(80, 1000),
    ("int8", "int32"): range(80, 1000),
    **{(f"int{bits}", "int32"): range(80, 89) for bits in (1, 2, 4)},
    **{(f"float8_{form}", "float32"): range(89, 1000) for form in ("e4m3", "e4m3fn", "e5m2")},
}
"""The compute capabilities that multiply each type of operand into each type of accumulator."""


class TileDevice:
    """The GPU that is present if `target` describes it, else the architecture that `target` names."""

    platform = "CPU"
    fallback = PORTABLE
    sm_partition = 4
    transaction_size = (32, 128)

    def __init__(self, target: Any = "auto") -> None:
        self.target = Target(target)
        present, name = cpu.target(), self.target.arch.removesuffix("a")
        self.hardware = present if name == present.name else TARGETS.get(name, self.fallback)
        self.name = cuda_driver.get_device_name() if name == present.name else self.hardware.name
        self.sm_version = self.hardware.capability
        self.compute_capability = str(self.hardware.capability)
        self.compute_max_core = self.hardware.multiprocessors
        self.warp_size = self.hardware.warp_size
        self.reg_cap = self.hardware.registers
        self.smem_cap = self.max_smem_usage = self.hardware.shared_bytes
        self.peak_tflops, self.peak_bandwidth = PEAKS.get(self.hardware.name, (None, None))
        properties = cuda_driver.get_cuda_device_properties() if name == present.name else None
        self.l2_cache_size_bytes = int(
            self.target.attrs.get("l2_cache_size_bytes", getattr(properties, "L2_cache_size", 0))
        )
        self.bandwidth = [1000 * (self.peak_bandwidth or 0)] * 2
        """For writes and for reads, in MB/s; 0 where it is not known."""

    def get_avaliable_tensorintrin_shapes(self) -> list[list[int]]:
        """The spelling is TileLang's."""
        return [] if isinstance(self, CPU) else [[16, 16]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target})"


class CUDA(TileDevice):
    platform = "CUDA"
    fallback = TARGETS["sm_80"]


class CDNA(TileDevice):
    platform = "CDNA"
    fallback = TARGETS["gfx942"]


class RDNA(TileDevice):
    platform = "RDNA"
    fallback = TARGETS["gfx1100"]


class CPU(TileDevice):
    """Triton's interpreter."""


def get_arch(target: Any = "cuda") -> TileDevice:
    return {"cuda": CUDA, "hip": RDNA if target_is_rdna(target) else CDNA}.get(Target(target).kind.name, CPU)(target)


def check_sm_version(arch: str) -> int:
    """90 for "sm_90", "sm_90a" or "90"; -1 for a name that is not NVIDIA's."""
    found = re.fullmatch(r"(?:sm_)?(\d+)[af]?", arch)
    return int(found[1]) if found else -1


def auto_infer_current_arch() -> TileDevice:
    return get_arch("auto")


def is_cpu_arch(arch: TileDevice) -> bool:
    return isinstance(arch, CPU)


def is_cuda_arch(arch: TileDevice) -> bool:
    return isinstance(arch, CUDA)


def is_cdna_arch(arch: TileDevice) -> bool:
    return isinstance(arch, CDNA)


def is_rdna_arch(arch: TileDevice) -> bool:
    return isinstance(arch, RDNA)


def is_metal_arch(arch: TileDevice) -> bool:
    return arch.target.kind.name == "metal"


def is_volta_arch(arch: TileDevice) -> bool:
    return 70 <= arch.sm_version < 80


def is_ampere_arch(arch: TileDevice) -> bool:
    return 80 <= arch.sm_version < 89


def is_ada_arch(arch: TileDevice) -> bool:
    return arch.sm_version == 89


def is_hopper_arch(arch: TileDevice) -> bool:
    return arch.sm_version == 90


def has_mma_support(arch: TileDevice) -> bool:
    return arch.sm_version >= 80


def is_tensorcore_supported_precision(in_dtype: Any, accum_dtype: Any, arch: TileDevice) -> bool:
    return arch.sm_version in _TENSOR_CORES.get((str(in_dtype), str(accum_dtype)), ())

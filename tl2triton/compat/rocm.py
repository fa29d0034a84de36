"""The questions of `tilelang.rocm.target` and `tilelang.contrib.rocm`."""

from __future__ import annotations

from typing import Any

from tl2triton.compat.nvcc import parse_compute_version as parse_compute_version
from tl2triton.compat.targets import Target, target_is_cdna

ROCM_MTRIPLE = "amdgcn-amd-amdhsa-hcc"


def normalize_rocm_arch(arch: Any) -> str | None:
    """ "gfx942" for "gfx942:xnack-"; None for a name that is not AMD's."""
    name = str(arch).strip().partition(":")[0]
    return name if name.startswith("gfx") else None


def target_get_mcpu(target: Any) -> str | None:
    return None if target is None else normalize_rocm_arch(Target(target).mcpu)


def rocm_warp_size_for_arch(arch: str | None) -> int | None:
    return 64 if str(arch).startswith("gfx9") else 32 if str(arch).startswith(("gfx10", "gfx11", "gfx12")) else None


def target_get_rdna_generation(target: Any) -> int:
    """11 for gfx1100; 0 for a device of another family."""
    name = target_get_mcpu(target) or ""
    return int(name[3:5]) if name.startswith(("gfx11", "gfx12")) else 0


def with_rocm_target_attrs(target: Any) -> Target:
    if not (name := target_get_mcpu(target)):
        return target
    attrs = {"mtriple": ROCM_MTRIPLE, **Target(target).export(), "thread_warp_size": rocm_warp_size_for_arch(name)}
    return Target({key: value for key, value in attrs.items() if value is not None})


def get_rocm_arch(rocm_path: str | None = None) -> str:
    if not (name := target_get_mcpu("auto")):
        raise RuntimeError("there is no AMD GPU to ask")
    return name


def have_matrixcore(compute_version: str | None = None) -> bool:
    return parse_compute_version(compute_version)[0] >= 8 if compute_version else target_is_cdna()

"""The questions of `tilelang.contrib.nvcc` that need no compiler."""

from __future__ import annotations

from typing import Any

import torch

from tl2triton.compat.targets import Target, target_has_bulk_copy, target_is_hopper

have_tma, is_hopper = target_has_bulk_copy, target_is_hopper


def get_target_compute_version(target: Any = None) -> str:
    """The compute capability, such as "9.0"."""
    capability = Target(target).capability
    if not capability:
        raise ValueError("there is no NVIDIA GPU, and the target names no architecture")
    return f"{capability // 10}.{capability % 10}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}{'a' if major >= 9 else ''}"


def get_cuda_version(cuda_path: str | None = None) -> tuple[int, ...]:
    """The CUDA release that PyTorch was built for, or (0, 0)."""
    return tuple(map(int, (torch.version.cuda or "0.0").split(".")))


def have_fp16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (5, 3)


def have_int8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (6, 1)


def have_tensorcore(compute_version: str | None = None, target: Any = None) -> bool:
    return parse_compute_version(compute_version) >= (7, 0) if compute_version else Target(target).capability >= 70


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)

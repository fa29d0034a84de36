"""The questions of `tilelang.contrib.nvcc` that need no compiler."""

from __future__ import annotations

import re
from typing import Any

import torch

from tl2triton.compat.targets import Target, target_has_bulk_copy, target_is_hopper

have_tma = have_pdl = have_mbarrier = target_has_bulk_copy
is_hopper = target_is_hopper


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


def get_target_code_list(target_code: Any) -> list[str]:
    """The architectures that a target's `code` attribute lists."""
    if target_code is None:
        return []
    codes = list(target_code) if isinstance(target_code, list | tuple) else []
    if not codes or not all(isinstance(code, str) and re.fullmatch(r"sm_\d+[af]?", code) for code in codes):
        raise ValueError(f'code: expected a list of names such as "sm_90a", got {target_code!r}')
    return codes


def format_target_code_for_gencode(target_code: Any) -> str | None:
    codes = get_target_code_list(target_code)
    return f"[{','.join(codes)}]" if codes[1:] else next(iter(codes), None)


def get_target_arch_and_code(target: Any = None) -> tuple[str, list[str] | None]:
    """An architecture that the target names is kept as it is written."""
    named = target or Target.current()
    attrs = Target(named).attrs
    arch = attrs["arch"] if named and "arch" in attrs else get_target_arch(get_target_compute_version(named))
    return arch.removeprefix("sm_"), get_target_code_list(attrs.get("code")) or None


def get_cuda_version(cuda_path: str | None = None) -> tuple[int, ...]:
    """The CUDA release that PyTorch was built for, or (0, 0)."""
    return tuple(map(int, (torch.version.cuda or "0.0").split(".")))


def have_cudagraph() -> bool:
    return get_cuda_version() >= (10, 0)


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

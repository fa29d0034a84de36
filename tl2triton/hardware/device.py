"""Queries about the real device. The planner and `cuda_driver` both read them here."""

from __future__ import annotations

import ctypes
import enum
import functools
import re
from typing import Any

from tl2triton.hardware.target import PORTABLE, TARGETS, Target, amd_target


class Attribute(enum.IntEnum):
    """The CUDA driver's numbers for device attributes; the runtime API uses the same ones."""

    MAX_THREADS_PER_BLOCK = 1
    SHARED_BYTES_PER_BLOCK = 8
    REGISTERS_PER_BLOCK = 12
    SHARED_BYTES_PER_MULTIPROCESSOR = 81
    SHARED_BYTES_PER_BLOCK_OPT_IN = 97
    PERSISTING_L2_BYTES = 108


def properties(device: int = 0) -> Any:
    """torch's properties of a GPU, or None where there is no GPU."""
    import torch

    return torch.cuda.get_device_properties(device) if torch.cuda.is_available() else None


def attribute(number: int, device: int = 0) -> int | None:
    """An attribute of an NVIDIA GPU, or None where there is no such GPU or attribute."""
    driver = cuda_driver()
    handle, value = ctypes.c_int(), ctypes.c_int()
    if driver is None or driver.cuDeviceGet(ctypes.byref(handle), device):
        return None
    return None if driver.cuDeviceGetAttribute(ctypes.byref(value), int(number), handle) else value.value


@functools.cache
def _driver_library() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def cuda_driver() -> Any:
    """The CUDA driver's library, initialised; None where there is none."""
    driver = _driver_library()
    return None if driver is None or driver.cuInit(0) else driver


def driver_version() -> int | None:
    """13000 for CUDA 13.0. It leaves CUDA uninitialised: `cuInit` can crash a forked process that only compiles."""
    driver, version = _driver_library(), ctypes.c_int()
    return None if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def current_target(device: Any = None) -> Target:
    """The target for a torch device or a GPU's number; by default for the current GPU, else portable."""
    import torch

    if not torch.cuda.is_available() or getattr(device, "type", "cuda") != "cuda":
        return PORTABLE
    index = device if isinstance(device, int) else getattr(device, "index", None)
    return _gpu_target(torch.cuda.current_device() if index is None else index)


@functools.cache
def _gpu_target(index: int) -> Target:
    import torch

    found = properties(index)
    if torch.version.hip:
        return amd_target(found.gcnArchName.split(":")[0], found.multi_processor_count)
    capability = found.major * 10 + found.minor
    shared = attribute(Attribute.SHARED_BYTES_PER_BLOCK_OPT_IN, index) or found.shared_memory_per_block_optin
    return Target(f"sm_{capability}", "cuda", capability, shared, found.multi_processor_count)


def target_named(name: str | Target) -> Target:
    """The target for a name such as `sm_90`, `sm_90a`, `gfx942:xnack-` or `portable`."""
    if isinstance(name, Target):
        return name
    target = TARGETS.get(re.sub(r"^(sm_\d+)[af]$|^(gfx\w+)(?::(?:sramecc|xnack)[+-])+$", r"\1\2", name))
    if target is None:
        raise ValueError(f"unknown architecture {name!r}; expected one of {', '.join(TARGETS)}")
    return target

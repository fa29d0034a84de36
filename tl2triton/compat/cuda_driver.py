"""TileLang's device queries. They read the device through `hardware.device`, as the planner does."""

from __future__ import annotations

from typing import Any

import torch

from tl2triton.compat import cpu
from tl2triton.hardware import device
from tl2triton.hardware.device import Attribute

__all__ = [
    "cudaDeviceAttrNames",
    "get_cuda_device_properties",
    "get_device_attribute",
    "get_device_name",
    "get_max_dynamic_shared_size_bytes",
    "get_num_sms",
    "get_persisting_l2_cache_max_size",
    "get_registers_per_block",
    "get_shared_memory_per_block",
]

_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}


class cudaDeviceAttrNames:
    cudaDevAttrMaxThreadsPerBlock = int(Attribute.MAX_THREADS_PER_BLOCK)
    cudaDevAttrMaxRegistersPerBlock = int(Attribute.REGISTERS_PER_BLOCK)
    cudaDevAttrMaxSharedMemoryPerMultiprocessor = int(Attribute.SHARED_BYTES_PER_MULTIPROCESSOR)
    cudaDevAttrMaxPersistingL2CacheSize = int(Attribute.PERSISTING_L2_BYTES)


def _unit(format: str) -> int:
    if format not in _UNITS:
        raise ValueError(f"format must be one of {', '.join(_UNITS)}, not {format!r}")
    return _UNITS[format]


def _required(device_id: int) -> Any:
    properties = get_cuda_device_properties(device_id)
    if properties is None:
        raise RuntimeError("there is no GPU to ask; `tl2triton run --cpu` answers as an H100 would")
    return properties


def get_cuda_device_properties(device_id: int = 0) -> Any:
    """torch's properties of the GPU, or None where there is none."""
    return cpu.PROPERTIES if cpu.is_active() else device.properties(device_id)


def get_device_attribute(attr: int, device_id: int = 0) -> int | None:
    return cpu.ATTRIBUTES.get(attr) if cpu.is_active() else device.attribute(attr, device_id)


def get_device_name(device_id: int = 0) -> str | None:
    return getattr(get_cuda_device_properties(device_id), "name", None)


def get_num_sms(device_id: int = 0) -> int:
    return _required(device_id).multi_processor_count


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    """What a block may use without opting in to more."""
    unit = _unit(format)
    return _required(device_id).shared_memory_per_block // unit


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int | None:
    """The shared memory of one multiprocessor."""
    unit, size = _unit(format), get_device_attribute(Attribute.SHARED_BYTES_PER_MULTIPROCESSOR, device_id)
    return None if size is None else size // unit


def get_persisting_l2_cache_max_size(device_id: int = 0) -> int | None:
    return get_device_attribute(Attribute.PERSISTING_L2_BYTES, device_id)


def get_registers_per_block(device_id: int = 0) -> int | None:
    return get_device_attribute(Attribute.REGISTERS_PER_BLOCK, device_id)


def get_max_dynamic_shared_memory(device: Any = None) -> int:
    """The most shared memory that one block can opt in to."""
    return cpu.target(device).shared_bytes


def get_current_device() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def device_synchronize(device: Any = None) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize(device)


IS_NPU = IS_MPS = False
"""Kernels run on neither."""


def __getattr__(name: str) -> Any:
    if name not in ("IS_CUDA", "Event"):
        raise AttributeError(name)
    has_gpu = cpu.is_active() or torch.cuda.is_available()
    return has_gpu if name == "IS_CUDA" else torch.cuda.Event if has_gpu else None

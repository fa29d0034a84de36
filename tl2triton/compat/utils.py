"""Small helpers of `tilelang.utils`, `tilelang.math` and `tilelang.language.fp8`."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tl2triton.compat import targets, tree
from tl2triton.compat.buffers import array_reduce as array_reduce
from tl2triton.compat.buffers import get_buffer_elems as get_buffer_elems
from tl2triton.compat.buffers import is_fragment as is_fragment
from tl2triton.compat.buffers import is_global as is_global
from tl2triton.compat.buffers import is_local as is_local
from tl2triton.compat.buffers import is_local_var as is_local_var
from tl2triton.compat.buffers import is_shared as is_shared
from tl2triton.compat.buffers import is_shared_dynamic as is_shared_dynamic
from tl2triton.frontend import values


def cdiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    return 1 << (int(x) - 1).bit_length()


def map_torch_type(intype: Any) -> torch.dtype:
    return values.dtype(intype).as_torch()


def is_float8_dtype(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8")


def fp8_remove_negative_zeros_(tensor: torch.Tensor) -> None:
    if not is_float8_dtype(tensor.dtype):
        raise TypeError(f"expected a tensor of 8-bit floats, got {tensor.dtype}")
    tensor.view(torch.uint8).masked_fill_(tensor.float() == 0, 0)


def determine_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> Any:
    """The device's own 8-bit float of a format. AMD's before gfx950 have no negative zero."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f"fp8_format must be e4m3 or e5m2, not {fp8_format!r}")
    if targets.target_is_hip() and not targets.target_is_gfx950():
        return values.dtype(f"float8_{fp8_format}fnuz")
    return values.dtype("float8_e4m3fn" if fp8_format == "e4m3" else "float8_e5m2")


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> torch.dtype:
    return determine_fp8_type(fp8_format, device).as_torch()


def build_date(version_str: str | None = None) -> int | None:
    """The date in the version of a nightly build, as YYYYMMDD."""
    found = re.search(r"[+.]d(\d{8})\b", version_str or tree.VERSION)
    return int(found[1]) if found else None


def deprecated_warning(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> None:
    """Blames the line that called the caller."""
    end = f", as it goes in {phaseout_version}" if phaseout_version else ""
    warnings.warn(f"{method_name} is deprecated; use {new_method_name}{end}", DeprecationWarning, stacklevel=3)


def deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def warn_and_call(*args: Any, **kwargs: Any) -> Any:
            deprecated_warning(method_name, new_method_name, phaseout_version)
            return function(*args, **kwargs)

        return warn_and_call

    return decorate

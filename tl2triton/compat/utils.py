"""Small helpers of `tilelang.utils`, `tilelang.math` and `tilelang.language.fp8`."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tl2triton.compat import targets
from tl2triton.frontend import arrays, values


def cdiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    return 1 << (int(x) - 1).bit_length()


def array_reduce(array: Iterable[Any]) -> Any:
    return math.prod(array)


def get_buffer_elems(buffer: Any) -> Any:
    return math.prod(buffer.shape)


def map_torch_type(intype: Any) -> torch.dtype:
    return values.dtype(intype).as_torch()


def is_float8_dtype(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8")


def determine_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> Any:
    """The device's own 8-bit float of a format. AMD's before gfx950 have no negative zero."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f"fp8_format must be e4m3 or e5m2, not {fp8_format!r}")
    if targets.target_is_hip() and not targets.target_is_gfx950():
        return values.dtype(f"float8_{fp8_format}fnuz")
    return values.dtype("float8_e4m3fn" if fp8_format == "e4m3" else "float8_e5m2")


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> torch.dtype:
    return determine_fp8_type(fp8_format, device).as_torch()


def _in_scope(*scopes: str) -> Callable[..., bool]:
    def test(buffer: Any, allow_dynamic: bool = True) -> bool:
        return arrays.region(buffer, "the argument").array.scope() in scopes

    return test


is_global = _in_scope("global")
is_shared = _in_scope("shared", "shared.dyn")
is_shared_dynamic = _in_scope("shared.dyn")
is_fragment = _in_scope("local.fragment")
is_local = _in_scope("local")


def is_local_var(buffer: Any) -> bool:
    return isinstance(buffer, values.Ref)


def deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def warn_and_call(*args: Any, **kwargs: Any) -> Any:
            warnings.warn(f"{method_name} is deprecated; use {new_method_name}", DeprecationWarning, stacklevel=2)
            return function(*args, **kwargs)

        return warn_and_call

    return decorate

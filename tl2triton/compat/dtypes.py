"""The tables of `tilelang.language.dtypes`. Programs import the tables, underscores and all."""

from __future__ import annotations

from typing import Any

import torch

import tl2triton.language as T

_all_dtypes = [name for name in T.__all__ if isinstance(getattr(T, name), T.dtype) and getattr(T, name) == name]
_STR_TO_TORCH_DTYPE = {name: getattr(torch, name) for name in _all_dtypes if hasattr(torch, name)}
_TORCH_DTYPE_TO_STR = {stored: name for name, stored in _STR_TO_TORCH_DTYPE.items()}


def resolve_torch_storage_dtype(value: Any) -> Any:
    return T.dtype(T.dtype(value).as_torch())

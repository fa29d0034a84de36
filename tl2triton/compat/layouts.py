"""Layout arithmetic that programs import from TileLang's CUDA intrinsics."""

from __future__ import annotations

from typing import Any

import tl2triton.language as T

GROUP_CONFIG = {
    T.dtype(name): (1, 2) if name == "float32" else (2, 4)
    for name in ("float32", "float16", "bfloat16", "int8", "uint8", "float8_e4m3", "float8_e4m3fn", "float8_e5m2")
}
"""Structured sparsity for each element type: how many elements are kept of how many."""


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many dense elements one word of sparsity metadata covers. A group takes four bits."""
    return T.dtype(meta_dtype).bits // 4 * GROUP_CONFIG[T.dtype(a_dtype)][1]


def get_e_replicate_factor(a_dtype: Any) -> int:
    return 2 if T.dtype(a_dtype).bits > 8 else 1


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Any:
    shape, dtype = shared_buf.shape, shared_buf.dtype
    if is_smooth or int(shape[-1]) * T.dtype(dtype).bits % 512:
        return T.Layout(shape, lambda *index: index)
    return T.Layout(shape, lambda *index: (*index[:-2], *T.get_swizzle_layout(index[-2], index[-1], shape[-1], dtype)))

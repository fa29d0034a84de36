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


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    return 16, 16, 32 if T.dtype(dtype).bits == 8 else 16


def get_swizzle_layout(row_idx: Any, col_idx: Any, row_size: Any, dtype: Any, swizzle_bytes: Any = None) -> Any:
    """(panel, row, column) of an element, where rows are cut into panels whose 16-byte words are permuted by row."""
    bits = T.dtype(dtype).bits
    width = 128 // bits
    words = int(swizzle_bytes or min(128, int(row_size) * bits // 8)) // 16
    word = col_idx // width
    return word // words, row_idx, (word % words ^ row_idx % 8 * words // 8) * width + col_idx % width


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Any:
    shape, dtype = shared_buf.shape, shared_buf.dtype
    if is_smooth or int(shape[-1]) * T.dtype(dtype).bits % 512:
        return T.Layout(shape, lambda *index: index)
    return T.Layout(shape, lambda *index: (*index[:-2], *get_swizzle_layout(index[-2], index[-1], shape[-1], dtype)))

"""`tilelang.layout.gemm_sp`: where CUTLASS's compressors put each word of sparsity metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tl2triton.language as T
from tl2triton.compat import nvcc
from tl2triton.compat.utils import cdiv

__all__ = ["decompose_col_major", "make_cutlass_metadata_layout"]
__all__ += ["make_cutlass_metadata_layout_sm8x", "make_cutlass_metadata_layout_sm90"]


def decompose_col_major(index_1d: Any, basis: Sequence[int]) -> list[Any]:
    """The digits of an index, lowest first."""
    return [index_1d % basis[0], *decompose_col_major(index_1d // basis[0], basis[1:])] if basis else []


def _check_words(buffer: Any, mma_dtype: Any, bits: int) -> None:
    if T.dtype(mma_dtype).bits not in (8, 16, 32):
        raise NotImplementedError(f"there is no sparse product of {mma_dtype}")
    if buffer.dtype.bits != bits:
        raise ValueError(f"the metadata of {mma_dtype} has {bits}-bit words here, not {buffer.dtype}")


def make_cutlass_metadata_layout_sm90(buffer: Any, mma_dtype: Any, block_k: int) -> Any:
    """Tiles of 64 rows and `block_k` elements, at most 128, column by column."""
    _check_words(buffer, mma_dtype, 8)
    bits, block_k = T.dtype(mma_dtype).bits, min(block_k, 128)
    steps, rest = divmod(block_k * bits, 512)
    if rest:
        raise ValueError(f"block_k must be a multiple of {512 // bits} for {mma_dtype}, not {block_k}")
    word = 32 // bits
    width = 2 * word * steps

    def place(i: Any, k: Any) -> Any:
        tile = (k // width * cdiv(buffer.shape[0], 64) + i // 64) * 64 * width
        if bits == 8:
            return tile + i % 64 * width + k % width
        row, half, band = decompose_col_major(i, (8, 2, 4))
        byte, pair, step = decompose_col_major(k, (word, 2, steps))
        return tile + byte + word * (half + 2 * (step + steps * (row + 8 * (pair + 2 * band))))

    return T.Layout(buffer.shape, place)


def make_cutlass_metadata_layout_sm8x(buffer: Any, mma_dtype: Any) -> Any:
    """Rows interleaved in groups, each 2 by 2 square transposed, and pairs of columns stored one after another."""
    _check_words(buffer, mma_dtype, 32 if T.dtype(mma_dtype).bits == 8 else 16)
    (rows, columns), group = buffer.shape, 512 // buffer.dtype.bits
    if rows % group or columns % 2:
        raise ValueError(f"the metadata needs a multiple of {group} rows and of 2 columns, not {rows} by {columns}")

    def place(i: Any, j: Any) -> Any:
        row = i - i % group + i % 8 * (group // 8) + i % group // 8
        return divmod((j // 2 * rows + row - row % 2 + j % 2) * 2 + row % 2, columns)

    return T.Layout(buffer.shape, place)


def make_cutlass_metadata_layout(buffer: Any, mma_dtype: Any = "float16", arch: str | None = None, **more: Any) -> Any:
    """`arch` is a compute capability, such as "9.0"; by default the GPU's."""
    major, _ = nvcc.parse_compute_version(arch or nvcc.get_target_compute_version())
    if major < 8:
        raise NotImplementedError("sparse products need compute capability 8.0")
    if major == 8:
        return make_cutlass_metadata_layout_sm8x(buffer, mma_dtype)
    return make_cutlass_metadata_layout_sm90(buffer, mma_dtype, **more)

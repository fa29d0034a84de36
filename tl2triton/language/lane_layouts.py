"""TileLang's maps between the elements of a tile and the lanes that hold them, which programs import by name.

Each is derived from `Mma`. A tile's first axis runs along M or N ("s") and its second along K ("r"), unless transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tl2triton.errors import UnsupportedError
from tl2triton.frontend import values
from tl2triton.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT4, INT8, DType
from tl2triton.ir.intrinsics import COLUMNS, WARP, Mma
from tl2triton.language import tables

Map = Callable[..., tuple[Any, ...]]


class IndexMap:
    """A function of indices that gives indices."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def map_indices(self, indices: Sequence[Any]) -> list[Any]:
        return list(self._function(*indices))

    def inverse(self, shape: Sequence[int]) -> IndexMap:
        indices = np.indices(shape, sparse=True)
        if not (found := tables.inverted([np.asarray(x) for x in self._function(*indices)], indices)):
            raise UnsupportedError(f"this map has no inverse over {tuple(shape)}")
        return IndexMap(lambda *at: [index(*at) for index in found])


def of_right(op: Mma, lane: Any, position: Any) -> tuple[Any, Any]:
    """The column and the depth of a lane's element of B, for products side by side."""
    k, column = op.of_right(lane, position % op.counts[1])
    return position // op.counts[1] * COLUMNS + column, k


def of_total(op: Mma, lane: Any, position: Any) -> tuple[Any, Any]:
    """The row and the column of a lane's element of C, for products side by side."""
    row, column = op.of_total(lane, position % op.counts[2])
    return row, position // op.counts[2] * COLUMNS + column


def get_ldmatrix_offset(
    matrix: str, row_idx: Any, col_idx: Any, stride: Any, dtype: Any = "float16", transposed: bool = False
) -> tuple[Any, Any]:
    """The row and the column, in a tile of 16 rows of 32 bytes, of the 16 bytes that lane `row_idx` names."""
    bits = values.dtype(dtype).bits
    if matrix not in ("A", "B") or bits > 32 or (bits != 16 and bool(transposed) != (matrix == "B")):
        raise ValueError(f"ldmatrix cannot load a {'transposed ' * bool(transposed)}{matrix} of {dtype}")
    run, lane = 128 // bits, row_idx
    within = col_idx % run if bits >= 16 else col_idx * 8 // bits
    if transposed:
        return lane // 16 * 8 + lane % 8, lane // 8 % 2 * run + within
    return lane % 16, lane // 16 * run + within


def _op(dtype: DType) -> Mma:
    return Mma(8 if dtype is FLOAT64 else 16, 256 // dtype.bits, dtype, dtype, dtype)


def _of_lanes(place: Map) -> Map:
    return lambda thread_id, local_id: place(thread_id, local_id)


def _of_elements(place: Map, count: int, transposed: bool = False) -> Map:
    inverse = cache(lambda: IndexMap(place).inverse((WARP, count)))
    return lambda i, j: tuple(inverse().map_indices((j, i) if transposed else (i, j)))


def _rows(matrix: str, dtype: DType, transposed: bool, thread_id: Any, local_id: Any = 0) -> tuple[Any, Any]:
    return get_ldmatrix_offset(matrix, thread_id, local_id, None, dtype.name, transposed)


def _smooth(run: int) -> Map:
    return lambda i, j: (i * 2 + j // run, j % run)


def _operand_maps(dtype: DType, matrix: str, rows: int = 16) -> dict[str, Map]:
    """From the elements of a 4-bit A, TileLang maps to the registers as it does for B."""
    op = _op(dtype)
    place = op.of_left if matrix == "a" else partial(of_right, op)
    count = rows * op.depth // WARP
    tile, lanes = f"{rows}x{op.depth}", f"32x{count}"
    flipped = tile if dtype.bits > 8 else f"{op.depth}x{rows}"
    straight, transposed = (
        _of_elements(partial(of_right, op) if dtype is INT4 else place, count, flag) for flag in (False, True)
    )
    return {
        f"mma_load_{matrix}_{lanes}_to_shared_{tile}_layout": _of_lanes(place),
        f"shared_{tile}_to_mma_{matrix}_{lanes}_layout": straight,
        f"shared_{tile}_to_mma_{lanes}_layout_sr_{matrix}": straight,
        f"shared_{flipped}_to_mma_{matrix}_{lanes}_layout_trans": transposed,
        f"shared_{tile}_to_mma_{lanes}_layout_rs_{matrix}": transposed,
    }


_TOTAL, _TOTAL_64 = (_of_lanes(partial(of_total, _op(dtype))) for dtype in (FLOAT16, FLOAT64))
MAPS: dict[str, Map] = {
    **{k: v for x in (FLOAT32, FLOAT16, INT8) for matrix in "ab" for k, v in _operand_maps(x, matrix).items()},
    **_operand_maps(INT4, "a"),
    **_operand_maps(INT4, "b", 8),
    **dict.fromkeys(("mma_store_32x8_to_shared_16x16_layout", "mma_32x8_to_shared_16x16_layout"), _TOTAL),
    **dict.fromkeys(("mma_store_32x2_to_shared_8x8_layout_fp64", "mma_store_index_map_fp64"), _TOTAL_64),
    "shared_16x16_to_mma_32x8_layout": _of_elements(_op(FLOAT16).of_left, 8),
    "shared_16x32_to_mma_32x16_layout": _of_elements(_op(INT8).of_left, 16),
    "shared_32x16_to_mma_32x16_layout": _of_elements(partial(of_right, _op(INT8)), 16, transposed=True),
    "shared_16x16_to_mma_32x8_smoothlayout": _smooth(8),
    "shared_16x32_to_mma_32x16_smoothlayout": _smooth(16),
    "shared_32x16_to_mma_32x16_smoothlayout": _smooth(16),
    "ldmatrix_32x8_to_shared_16x16_layout": partial(_rows, "A", FLOAT16, False),
    "ldmatrix_trans_32x8_to_shared_16x16_layout": partial(_rows, "B", FLOAT16, True),
    "ldmatrix_32x16_to_shared_8x64_layout_b": lambda thread_id: _rows("B", INT4, True, thread_id % 16),
    **{
        f"ldmatrix_32x{128 // x.bits}_to_shared_16x{256 // x.bits}_layout_{m.lower()}": partial(_rows, m, x, m == "B")
        for x in (FLOAT32, INT8, INT4)
        for m in "AB"
    },
}
globals().update(MAPS)

"""Finding the shape and strides that give a table of offsets."""

from __future__ import annotations

from typing import Any

import numpy as np

from tl2triton.language.tables import runs


def fit(table: np.ndarray) -> list[list[tuple[int, int]]] | None:
    """The extents and strides of each axis; None unless they give the whole table."""
    if table.flat[0]:
        return None
    axes = [list(runs(table, axis)) for axis in range(table.ndim)]
    expected: Any = 0
    index: Any
    for index, modes in zip(np.indices(table.shape, sparse=True), axes, strict=True):
        count = index.size
        for extent, stride in modes:
            if count % extent:
                return None
            count, expected, index = count // extent, expected + index % extent * stride, index // extent
    return axes if np.all(expected == table) else None

"""Finding the shape and strides that give a table of offsets."""

from __future__ import annotations

from typing import Any

import numpy as np


def _along(offsets: np.ndarray) -> list[tuple[int, int]]:
    """The extents and strides, fastest first, that one axis has if it has any."""
    if len(offsets) < 2:
        return []
    stride = int(offsets[1])
    extent = int(np.argmax(offsets != np.arange(len(offsets)) * stride)) or len(offsets)
    return [(extent, stride), *_along(offsets[::extent])]


def fit(table: np.ndarray) -> list[list[tuple[int, int]]] | None:
    """Those of each axis; None unless they give the whole table."""
    if table.flat[0]:
        return None
    axes = [_along(np.moveaxis(table, axis, -1)[(0,) * (table.ndim - 1)]) for axis in range(table.ndim)]
    expected: Any = 0
    index: Any
    for index, modes in zip(np.indices(table.shape, sparse=True), axes, strict=True):
        count = index.size
        for extent, stride in modes:
            if count % extent:
                return None
            count, expected, index = count // extent, expected + index % extent * stride, index // extent
    return axes if np.all(expected == table) else None

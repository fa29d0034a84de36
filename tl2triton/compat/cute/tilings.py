"""Inverses, and cutting a layout into tiles or repeating one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tl2triton.compat.cute import layouts
from tl2triton.compat.cute.layouts import (
    Layout,
    coalesce,
    composition,
    cosize,
    make_layout,
    modes,
    of_modes,
    rank,
    size,
)
from tl2triton.compat.cute.tuples import same
from tl2triton.compat.utils import cdiv
from tl2triton.errors import CompileError

__all__ = ["blocked_product", "complement", "left_inverse", "logical_divide", "logical_product", "restrict"]
__all__ += ["right_inverse", "tiled_product"]


def _by_stride(layout: Layout) -> list[tuple[int, int, int]]:
    """The stride, the extent, and the step in the coordinate of each extent whose stride is known and not 0."""
    flat = coalesce(layout)
    pairs = zip(modes(flat), modes(make_layout(flat.shape)), strict=True)
    return sorted((stride, extent, step) for (extent, stride), (_, step) in pairs if isinstance(stride, int) and stride)


def right_inverse(layout: Layout) -> Layout:
    """From each offset of the run that starts at 0 to its coordinate."""
    found, reached = [], 1
    for stride, extent, step in _by_stride(layout):
        if stride == reached:
            found.append((extent, step))
            reached *= extent
    return coalesce(of_modes(found))


def left_inverse(layout: Layout) -> Layout:
    """From every offset that it gives to the coordinate."""
    found, reached, last = [], 1, (1, 0)
    for stride, extent, step in _by_stride(layout):
        if stride % reached:
            raise CompileError(f"{layout} has no left inverse: its strides do not divide each other")
        found.append((stride // reached, last[1]))
        reached, last = stride, (extent, step)
    return coalesce(of_modes([*found, last]))


def complement(layout: Layout, cotarget: Any) -> Layout:
    """Where to put copies of it, so that they cover the offsets below `cotarget`."""
    flat = [mode for mode in modes(layouts.filter(layout)) if not same(mode[1], 0)]
    if flat[1:] and not all(isinstance(stride, int) for _, stride in flat):
        raise CompileError(f"only a rank-1 layout may have a dynamic stride in a complement, not {layout}")
    gaps, reached = [], 1
    for extent, stride in sorted(flat, key=lambda mode: mode[1]):
        if same(stride // reached, 0):
            raise CompileError(f"{layout} has no complement: it gives an offset twice")
        gaps.append((stride // reached, reached))
        reached = extent * stride
    return coalesce(of_modes([*gaps, (cdiv(cotarget, reached), reached)]))


def logical_divide(layout: Layout, tiler: Layout) -> Layout:
    """(within a tile, which tile)."""
    return composition(layout, make_layout([tiler, complement(tiler, size(layout))]))


def logical_product(block: Layout, tiler: Layout) -> Layout:
    """(within a block, which block), the blocks laid out as `tiler` says."""
    return make_layout([block, composition(complement(block, size(block) * cosize(tiler)), tiler)])


def _axes(layout: Layout, count: int = 0) -> list[Layout]:
    return [layout[n] if n < rank(layout) else Layout(1, 0) for n in range(max(count, rank(layout)))]


def tiled_product(block: Layout, tiler: Layout) -> Layout:
    """The same, with each axis of the second part as one of the whole."""
    which = logical_product(block, tiler)[1]
    return make_layout([block, *(_axes(which) if rank(which) > 1 else [which])])


def blocked_product(block: Layout, tiler: Layout) -> Layout:
    """Each axis is (within a block, which block)."""
    count = max(rank(block), rank(tiler))
    both = logical_product(*(make_layout(_axes(layout, count)) for layout in (block, tiler)))
    return make_layout([make_layout([both[0][n], both[1][n]]) for n in range(count)])


def restrict(layout: Layout, region: Sequence[Any]) -> tuple[Any, Layout]:
    """The offset of a box, which has a `Range` for each axis, and the layout of its axes that are longer than 1."""
    offset = layout(tuple(span.min for span in region))
    kept = [layout[n].with_shape(int(span.extent)) for n, span in enumerate(region) if not same(span.extent, 1)]
    return offset, make_layout(kept) if kept else Layout(1, 0)

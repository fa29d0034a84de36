"""The layout, its makers and measures, and composition."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tl2triton.language as T
from tl2triton.compat import tables
from tl2triton.compat.cute.fitting import fit
from tl2triton.compat.cute.tuples import (
    E,
    IntTuple,
    ScaledBasis,
    add,
    congruent,
    flatten_to_tuple,
    product,
    same,
    scale,
    shaped,
    to_python,
)
from tl2triton.compat.utils import cdiv
from tl2triton.errors import CompileError
from tl2triton.language.tables import row_major

__all__ = ["Layout", "coalesce", "composition", "coshape", "cosize", "filter", "flatten", "make_column_major_layout"]
__all__ += ["make_identity_layout", "make_layout", "make_row_major_layout", "rank", "size"]

Mode = tuple[Any, Any]
"""An extent and its stride."""


@dataclass(frozen=True)
class Layout:
    """Called with a coordinate it gives an offset. An integer counts through a nested shape, first extent fastest."""

    shape: Any
    stride: Any

    def __repr__(self) -> str:
        return f"{IntTuple(self.shape)}:{IntTuple(self.stride)}"

    def __getitem__(self, idx: int) -> Layout:
        return Layout(self.shape[idx], self.stride[idx]) if isinstance(self.shape, tuple) else (self,)[idx]

    def __call__(self, coord: Any) -> Any:
        if isinstance(coord := to_python(coord), tuple):
            if len(coord) != rank(self):
                raise CompileError(f"{self} takes {rank(self)} coordinates, got {len(coord)}")
            return functools.reduce(add, (self[n](part) for n, part in enumerate(coord)), 0)
        offset, (*inner, (_, last)) = 0, modes(self)
        for extent, stride in inner:
            offset, coord = add(offset, scale(stride, coord % extent)), coord // extent
        return add(offset, scale(last, coord))

    def with_shape(self, shape: Any) -> Layout:
        return composition(self, make_layout(shape))

    @staticmethod
    def parse(text: str) -> Layout:
        shape, _, stride = text.partition(":")
        return make_layout(IntTuple.parse(shape), IntTuple.parse(stride))

    @staticmethod
    def from_table(table: np.ndarray) -> Layout | None:
        axes = fit(table)
        return None if axes is None else make_layout(list(map(of_modes, axes)))

    @staticmethod
    def from_tilelang(layout: Any) -> Layout | None:
        """The offsets of a `T.Layout` in row-major storage; None if no strides give them."""
        return Layout.from_table(row_major(tables.places(layout)))

    @staticmethod
    def from_tilelang_hierarchical(layout: Any) -> Layout | None:
        """Its indices in storage; None unless each stride moves along one axis."""
        indices = tables.places(layout)
        # With room between the axes, no run of one is taken for a run of the next.
        room = 2 * max(int(index.max()) for index in indices) + 2
        axes = fit(np.sum([index.astype(object) * room**axis for axis, index in enumerate(indices)], axis=0))
        steps = {0: 0} | {
            count * room**axis: count * E(axis) for axis in range(len(indices)) for count in range(1, room // 2)
        }
        if axes is None or any(stride not in steps for axis in axes for _, stride in axis):
            return None
        return make_layout([of_modes([(extent, steps[stride]) for extent, stride in axis]) for axis in axes])

    def to_tilelang(self) -> Any:
        return T.Layout([size(self[n]) for n in range(rank(self))], lambda *at: flatten_to_tuple(self(at)))


def modes(layout: Layout) -> list[Mode]:
    return list(zip(flatten_to_tuple(layout.shape), flatten_to_tuple(layout.stride), strict=True))


def of_modes(flat: Sequence[Mode]) -> Layout:
    return Layout(*zip(*flat, strict=True)) if flat[1:] else Layout(*flat[0]) if flat else Layout(1, 0)


def make_layout(shape: Any, stride: Any = None) -> Layout:
    """Column-major with no `stride`. A list of layouts gives the one that has them as its axes."""
    shape, stride = to_python(shape), to_python(stride)
    if stride is None and isinstance(shape, tuple) and shape and all(isinstance(part, Layout) for part in shape):
        return Layout(tuple(part.shape for part in shape), tuple(part.stride for part in shape))
    if stride is not None and not congruent(shape, stride):
        raise CompileError(f"the strides {stride} are not nested as the shape {shape} is")
    return make_column_major_layout(shape) if stride is None else Layout(shape, stride)


def _packed(extents: Sequence[Any]) -> list[Any]:
    strides = itertools.accumulate(extents, operator.mul, initial=1)
    return [0 if same(extent, 1) else stride for extent, stride in zip(extents, strides, strict=False)]


def make_column_major_layout(shape: Any) -> Layout:
    shape = to_python(shape)
    return Layout(shape, shaped(shape, iter(_packed(flatten_to_tuple(shape)))))


def make_row_major_layout(shape: Any) -> Layout:
    shape = to_python(shape)
    return Layout(shape, shaped(shape, reversed(_packed(flatten_to_tuple(shape)[::-1]))))


def make_identity_layout(shape: Any) -> Layout:
    """It gives the coordinate itself."""

    def steps(part: Any, *path: int) -> Any:
        if isinstance(part, tuple):
            return tuple(steps(item, *path, n) for n, item in enumerate(part))
        return E(path) if path else 1

    return Layout(to_python(shape), steps(to_python(shape)))


def rank(layout: Layout) -> int:
    return len(layout.shape) if isinstance(layout.shape, tuple) else 1


def size(layout: Any) -> Any:
    return product(getattr(layout, "layout", layout).shape)


def coshape(layout: Layout) -> Any:
    """The extent of the offsets, or of each axis of the coordinates, that it gives."""

    def length(stride: Any) -> Any:
        return ScaledBasis(abs(stride.value), stride.mode) if isinstance(stride, ScaledBasis) else abs(stride)

    last = functools.reduce(add, (scale(length(stride), extent - 1) for extent, stride in modes(layout)), 0)
    return shaped(last, (leaf + 1 for leaf in flatten_to_tuple(last)))


def cosize(layout: Layout) -> Any:
    return product(coshape(layout))


def flatten(layout: Layout) -> Layout:
    is_nested = isinstance(layout.shape, tuple)
    return Layout(flatten_to_tuple(layout.shape), flatten_to_tuple(layout.stride)) if is_nested else layout


def coalesce(layout: Layout, max_extent: int | None = None) -> Layout:
    """The same function of an integer, with the fewest extents."""
    merged: list[Mode] = []
    for extent, stride in reversed(modes(layout)):
        joins = merged and same(scale(stride, extent), merged[0][1])
        if joins and (max_extent is None or extent * merged[0][0] <= max_extent):
            merged[0] = extent * merged[0][0], stride
        elif not same(extent, 1):
            merged.insert(0, (extent, stride))
    return of_modes(merged)


def filter(layout: Layout) -> Layout:
    """Coalesced, without what only repeats."""
    return coalesce(of_modes([mode for mode in modes(layout) if not same(mode[1], 0)]))


def composition(lhs: Layout, rhs: Layout) -> Layout:
    """The layout of `rhs`'s shape that gives `lhs(rhs(x))`."""
    if isinstance(rhs.shape, tuple):
        return make_layout([composition(lhs, rhs[n]) for n in range(rank(rhs))])
    count, skip = rhs.shape, rhs.stride
    if isinstance(skip, ScaledBasis):
        lhs, skip = functools.reduce(operator.getitem, skip.mode, lhs), skip.value
    if same(skip, 0):
        return rhs
    # The last extent stands for everything beyond, even where it is 1.
    *first, (_, last) = modes(lhs)
    *inner, (_, last) = modes(coalesce(of_modes([*first, (2, last)])))
    taken = []
    for extent, stride in inner:
        here = min(cdiv(extent, abs(skip)), count)
        if count % here or (count > here and extent % skip and skip % extent):
            raise CompileError(f"{rhs} does not divide the extents of {lhs}")
        if here > 1:
            taken.append((here, scale(stride, skip)))
        count, skip = count // here, cdiv(abs(skip), extent) * (1 if skip > 0 else -1)
    return of_modes(taken if taken and same(count, 1) else [*taken, (count, scale(last, skip))])

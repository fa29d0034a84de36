"""Reads and writes of buffers that are held as one Triton tile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tl2triton.backends.emit import scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Axis, Tensor
from tl2triton.backends.tile.plan import PLAN_STEPS
from tl2triton.ir import build
from tl2triton.ir.algebra import padded
from tl2triton.ir.dtypes import BOOL, INT32
from tl2triton.ir.expr import Buffer, Load
from tl2triton.passes.analysis.access_maps import Field, Gap, place, tile_shape


def zeros(buffer: Buffer) -> Tensor:
    return tn.broadcast(tn.constant(build.const(0, buffer.dtype).value, buffer.dtype), _own_axes(buffer))


def _own_axes(buffer: Buffer) -> tuple[Axis, ...]:
    return tuple(map(Axis.plain, tile_shape(buffer)))


class _Access:
    """An access, with the buffer's dimensions and the loop's axes cut into digits that they have in common."""

    def __init__(self, builder: Builder, load: Load) -> None:
        self.builder, self.load = builder, load
        extents = {var: axis.extent for var, axis in builder.axes.items()}
        self.placement = place(load, extents, builder.scope, builder.varies)
        self.digits: dict[Axis, list[Axis]] = {}
        self.label: dict[int, Axis] = {}
        for var, axis in builder.axes.items():
            fields = [field for field in self.placement.fields if field.axis is var]
            cuts = sorted({1, axis.size, *(f.low for f in fields), *(f.low * f.size for f in fields)}, reverse=True)
            self.digits[axis] = axis.digits([high // low for high, low in zip(cuts, cuts[1:], strict=False)])
            self.label.update({id(f): self.digits[axis][cuts.index(f.low) - 1] for f in fields})
        self.label.update({id(gap): Axis.plain(gap.size) for gap in self.placement.gaps})
        self.tile = Tensor(builder.tiles[load.buffer], load.dtype, _own_axes(load.buffer))
        dims = [dim for dim in self.placement.dims if dim]
        self.dims = {own: [self.label[id(d)] for d in dim] for own, dim in zip(self.tile.axes, dims, strict=True)}
        self.order = [digit for digits in self.dims.values() for digit in digits]

    def one_hot(self, gap: Gap) -> Tensor:
        position = tn.split(tn.converted(self.builder.evaluate(gap.value), INT32), self.digits)
        return tn.infix("==", tn.indices(self.label[id(gap)]), position, BOOL)

    def spills_past(self, axis: Axis) -> bool:
        """Whether the axis's padding elements all land in the buffer's own padding."""
        for dim, extent in zip(self.placement.dims, self.load.buffer.dims, strict=True):
            if dim and isinstance(dim[0], Field) and self.label[id(dim[0])] is axis:
                return axis.extent * math.prod(digit.size for digit in dim[1:]) >= extent
        return False

    def is_whole(self) -> bool:
        """Whether each dimension is one axis with the same extent."""
        extents = [extent for extent in self.load.buffer.dims if extent > 1]
        return [[axis.extent for axis in dim] for dim in self.dims.values()] == [
            [n] for n in extents
        ] and not self.placement.gaps


def read(builder: Builder, load: Load) -> Tensor:
    access = _Access(builder, load)
    if access.placement.kind == "gather":
        return _gather(builder, load, access.tile)
    tile = tn.split(access.tile, access.dims)
    # Triton 3.9 can crash as it carries layouts through chains of splits, so the last plan has none.
    may_split = builder.context.options.step_down < PLAN_STEPS
    for gap in sorted(access.placement.gaps, key=lambda gap: build.as_int(gap.value) is None):
        axis, index = access.label[id(gap)], build.as_int(gap.value) if may_split else None
        tile = _picked(tile, access.one_hot(gap), axis) if index is None else _taken(tile, index % gap.size, axis)
    zero_padded = load.buffer in builder.zero_padded and access.is_whole()
    return replace(tn.merged(tile, access.digits), zero_padded=zero_padded)


def _taken(tile: Tensor, index: int, axis: Axis) -> Tensor:
    kept = tuple(other for other in tile.axes if other is not axis)
    return tn.make("take", tile.dtype, kept, tn.aligned(tile, (*kept, axis)), index)


def _picked(tile: Tensor, one_hot: Tensor, axis: Axis) -> Tensor:
    source = tn.as_bits(tile) if tile.dtype.bits == 8 else tile
    kept = tuple(other for other in source.axes if other is not axis)
    value = tn.make("pick", source.dtype, kept, source.value, tn.aligned(one_hot, source.axes), source.axes.index(axis))
    return tn.reinterpreted(value, tile.dtype)


def _gather(builder: Builder, load: Load, tile: Tensor) -> Tensor:
    count = math.prod(tile.shape)
    flat = build.flatten(load.indices, build.row_major([padded(extent) for extent in load.buffer.dims]))
    # Elements that are masked off may hold any index.
    index = scalars.combine("and", tn.converted(builder.evaluate(flat), INT32), tn.constant(count - 1, INT32))
    line = Axis.plain(math.prod(index.shape))
    source = tn.as_bits(tile) if tile.dtype.bits == 8 else tile
    source = tn.reshaped(source, [Axis.plain(count)])
    picked = tn.make("gather", source.dtype, [line], source.value, tn.reshaped(index, [line]).value, 0)
    return tn.reinterpreted(tn.reshaped(picked, index.axes), load.dtype)


def write(builder: Builder, load: Load, value: Tensor, combiner: str | None = None) -> None:
    """Stores `value`, or with a combiner, combines in the value of every running element."""
    access = _Access(builder, load)
    indexed = {builder.axes[var] for index in load.indices for var in builder.varies(index)}
    counted = list(builder.axes.values()) if combiner in ("add", "xor") else []
    masks = builder.running(indexed.union(value.axes, counted))
    axes = tn.axes_of(value, *masks, also=indexed.union(counted))
    masks += tn.padding_masks(axis for axis in axes if not access.spills_past(axis))
    masks = [tn.split(mask, access.digits) for mask in masks] + [access.one_hot(g) for g in access.placement.gaps]
    padding_is_zero = value.zero_padded and all(axis in value.axes or axis.extent == axis.size for axis in axes)
    zero_padded = padding_is_zero and not masks and not combiner and access.is_whole()
    value = tn.split(value, access.digits)
    dropped = [digit for axis in axes for digit in access.digits[axis] if digit not in access.order]
    if dropped:
        value, masks = _collapsed(value, masks, dropped, combiner)
    value, masks = tn.merged(value, access.dims), [tn.merged(mask, access.dims) for mask in masks]
    if combiner:
        value = scalars.combine(combiner, access.tile, value)
    builder.assign(builder.tiles[load.buffer], tn.broadcast(tn.where(masks, value, access.tile), access.tile.axes))
    builder.zero_padded = (builder.zero_padded - {load.buffer}) | ({load.buffer} if zero_padded else set())


def _collapsed(
    value: Tensor, masks: Iterable[Tensor], dropped: Sequence[Axis], combiner: str | None
) -> tuple[Tensor, list[Tensor]]:
    """Reduces over the digits that the index leaves out: their elements all write the same element."""
    across = [mask for mask in masks if any(axis in dropped for axis in mask.axes)]
    others = [mask for mask in masks if mask not in across]
    if combiner:
        value = tn.where(across, value, scalars.identity(combiner, value.dtype))
        value = tn.broadcast(value, tn.axes_of(value, also=dropped)) if combiner in ("add", "xor") else value
        return scalars.reduction(combiner, value, dropped), others
    if any(axis in dropped for axis in value.axes):
        bits = tn.as_bits(value)
        largest = scalars.reduction("max", tn.where(across, bits, scalars.identity("max", bits.dtype)), dropped)
        value = tn.reinterpreted(largest, value.dtype)
    return value, [*others, *([scalars.reduction("max", tn.conjunction(across), dropped)] if across else [])]

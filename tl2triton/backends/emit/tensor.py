"""Lowered values with named axes, and the reshapes, permutations and broadcasts between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tl2triton.ir import dtypes
from tl2triton.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT8, INT32, DType
from tl2triton.lir.nodes import Call, Expand, Literal, Value
from tl2triton.lir.ops import call
from tl2triton.lir.types import Type

_ranks = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis of `size` elements, of which the first `extent` are real. A tensor's axes are in order of creation."""

    size: int
    extent: int
    indices: Value
    rank: tuple[int, ...] = field(default_factory=lambda: (next(_ranks),))

    @staticmethod
    def plain(size: int) -> Axis:
        return Axis(size, size, arange(size))

    def digits(self, sizes: Sequence[int]) -> list[Axis]:
        """The axes that this one reshapes into."""
        if len(sizes) <= 1:
            return [self]
        return [replace(Axis.plain(size), rank=(*self.rank, n)) for n, size in enumerate(sizes)]


@dataclass(frozen=True)
class Tensor:
    """A value and its axes. `dtype` is the value's own, except that a literal may stand for a number of any type."""

    value: Value
    dtype: DType
    axes: tuple[Axis, ...] = ()
    zero_padded: bool = False
    """Whether every element past an axis's extent is known to hold zero."""

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.axes)

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)


def make(op: str, dtype: DType, axes: Sequence[Axis], /, *args: Any, **keywords: Any) -> Tensor:
    """The result of an operation of `lir/ops.py`, whose arguments are taken as they are."""
    return Tensor(call(op, Type(dtype, shape_of(axes)), *args, **keywords), dtype, tuple(axes))


def scalar(value: Value) -> Tensor:
    return Tensor(value, value.type.dtype)


def arange(size: int) -> Value:
    return call("arange", Type(INT32, (size,)), 0, size)


def shape_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def axes_of(*tensors: Tensor, also: Iterable[Axis] = ()) -> tuple[Axis, ...]:
    return tuple(sorted({axis for tensor in tensors for axis in tensor.axes}.union(also), key=lambda axis: axis.rank))


def indices(axis: Axis) -> Tensor:
    return Tensor(axis.indices, INT32, (axis,))


def padding_masks(axes: Iterable[Axis]) -> list[Tensor]:
    """A mask for each axis that has padding."""
    return [make("<", BOOL, (a,), a.indices, a.extent) for a in axes if a.extent < a.size]


def constant(value: bool | int | float, dtype: DType) -> Tensor:
    """A Python literal where Triton would give it this type, else a typed scalar."""
    if dtype is FLOAT32 and value == 0 and math.copysign(1, value) < 0:
        return reinterpreted(constant(int(INT32.lowest), INT32), FLOAT32)
    if dtype is FLOAT32 and not 0 < abs(value) < 2.0**-126:
        shortest = float(str(np.float32(value)))
        return Tensor(Literal(shortest if 2.0**-126 <= abs(shortest) <= FLOAT32.highest else float(value)), dtype)
    if dtype in (INT32, BOOL):
        return Tensor(Literal(value), dtype)
    if dtype is dtypes.E5M2 and math.isinf(value):  # A conversion would saturate it.
        return reinterpreted(constant(0x7C if value > 0 else 0xFC, dtypes.UINT8), dtype)
    negative_zero = dtype.is_float and value == 0 and math.copysign(1, value) < 0
    if negative_zero or dtype is BFLOAT16 or (dtype.is_float and dtype.bits == 8):
        return converted(constant(value, FLOAT32), dtype)
    return make("full", dtype, (), (), value, dtype)


def typed(tensor: Tensor) -> Tensor:
    """The same, never a bare Python literal."""
    if isinstance(tensor.value, Literal):
        return make("full", tensor.dtype, (), (), tensor.value, tensor.dtype)
    return tensor


def _cast(tensor: Tensor, dtype: DType, bitcast: bool | None = None) -> Tensor:
    # The interpreter holds a loop index as a Python int, which has no `.to`.
    if tensor.axes:
        return replace(
            make("to", dtype, tensor.axes, tensor.value, dtype, bitcast=bitcast), zero_padded=tensor.zero_padded
        )
    return make("cast", dtype, (), tensor.value, dtype, bitcast=bitcast)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    eight_bit = [t for t in (tensor.dtype, dtype) if t.is_float and t.bits == 8]
    direct = FLOAT32 in (tensor.dtype, dtype) or dtype is dtypes.FLOAT16
    if (eight_bit or (BFLOAT16 in (tensor.dtype, dtype) and FLOAT64 not in (tensor.dtype, dtype))) and not direct:
        tensor = _cast(tensor, FLOAT32)
    if dtype is BOOL:
        tensor = _cast(tensor, FLOAT32) if tensor.dtype.is_float and tensor.dtype.bits == 8 else tensor
        return replace(make("!=", BOOL, tensor.axes, tensor.value, 0), zero_padded=tensor.zero_padded)
    return _cast(tensor, dtype)


def reinterpreted(tensor: Tensor, dtype: DType) -> Tensor:
    if BOOL in (tensor.dtype, dtype) or tensor.dtype is dtype:
        return converted(tensor, dtype)
    return _cast(tensor, dtype, bitcast=True)


def as_bits(tensor: Tensor) -> Tensor:
    """The same bits as a signed integer, which selections and sums keep exactly."""
    return reinterpreted(tensor, INT8 if tensor.dtype is BOOL else dtypes.integer(tensor.dtype.bits))


def aligned(tensor: Tensor, axes: Sequence[Axis]) -> Value:
    """The value, permuted and given unit axes so that it broadcasts against a tensor over `axes`."""
    if not tensor.axes:
        return tensor.value
    order = tuple(tensor.axes.index(axis) for axis in axes if axis in tensor.axes)
    assert len(order) == len(tensor.axes)
    value = tensor.value
    if order != tuple(range(len(order))):
        result = Type(tensor.dtype, tuple(tensor.shape[position] for position in order))
        value = call("trans", result, value) if len(order) == 2 else call("permute", result, value, order)
    return value if len(order) == len(axes) else Expand(value, tuple(axis in tensor.axes for axis in axes))


def broadcast(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The tensor over exactly `axes`."""
    axes = tuple(axes)
    if len(tensor.axes) == len(axes):
        return replace(tensor, value=aligned(tensor, axes), axes=axes)
    if tensor.axes:
        return make("broadcast_to", tensor.dtype, axes, aligned(tensor, axes), shape_of(axes))
    value = bare(tensor)
    if isinstance(value, Literal) and not value.value:
        return replace(make("zeros", tensor.dtype, axes, shape_of(axes), tensor.dtype), zero_padded=True)
    return make("full", tensor.dtype, axes, shape_of(axes), value, tensor.dtype)


def bare(tensor: Tensor) -> Value:
    """A typed constant as its literal, for places that give it the type anyway."""
    value = tensor.value
    return value.args[1] if isinstance(value, Call) and value.op == "full" and not tensor.axes else value


def apply(op: str, dtype: DType, *tensors: Tensor) -> Tensor:
    """An elementwise operation, over every axis that an operand has."""
    axes = axes_of(*tensors)
    return make(op, dtype, axes, *(aligned(tensor, axes) for tensor in tensors))


def infix(op: str, a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    return apply(op, dtype or a.dtype, a, b)


def negated(mask: Tensor) -> Tensor:
    # In the interpreter a scalar may be a Python bool, where ~ is not a negation.
    return make("~", BOOL, mask.axes, mask.value) if mask.axes else make("==", BOOL, (), mask.value, 0)


def conjunction(masks: Sequence[Tensor]) -> Tensor:
    """Masks over the same axes are joined before they get more."""
    axes, alike = axes_of(*masks), dict[tuple[Axis, ...], Tensor]()
    for mask in masks:
        alike[mask.axes] = infix("&", alike[mask.axes], mask) if mask.axes in alike else mask
    values = (aligned(mask, axes) for mask in alike.values())
    return Tensor(reduce(partial(joined, "&", BOOL), values), BOOL, axes)


def joined(op: str, dtype: DType, a: Value, b: Value) -> Value:
    """An operation on two values that are aligned already, and may both have unit axes."""
    shape = itertools.zip_longest(a.type.shape, b.type.shape, fillvalue=1)
    return call(op, Type(dtype, tuple(map(max, shape))), a, b)


def where(masks: Sequence[Tensor], a: Tensor, b: Tensor) -> Tensor:
    """`a` where all the masks hold, else `b`."""
    return apply("where", a.dtype, conjunction(masks), a, b) if masks else a


def reshaped(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    if tensor.shape == shape_of(axes):
        return replace(tensor, axes=tuple(axes))
    return make("reshape", tensor.dtype, axes, tensor.value, shape_of(axes))


def split(tensor: Tensor, digits: Mapping[Axis, Sequence[Axis]]) -> Tensor:
    """The tensor with each axis reshaped into its digits."""
    return reshaped(tensor, [digit for axis in tensor.axes for digit in digits.get(axis, (axis,))])


def merged(tensor: Tensor, digits: Mapping[Axis, Sequence[Axis]]) -> Tensor:
    """The inverse of `split`: over those of `digits`' axes, in that order, of which the tensor has any digit."""
    axes = [axis for axis, parts in digits.items() if any(part in tensor.axes for part in parts)]
    return reshaped(broadcast(tensor, [digit for axis in axes for digit in digits[axis]]), axes) if axes else tensor

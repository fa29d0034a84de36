"""Block accesses: rectangles of a global tensor, as tensor descriptors (TMA) or block pointers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tl2triton.backends.emit import pointers
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Axis, Tensor
from tl2triton.backends.tile.plan import Plan
from tl2triton.errors import UnsupportedError
from tl2triton.hardware import triton_version
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, INT32, INT64
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.lir import types
from tl2triton.lir.nodes import DescriptorArg, Symbol, Value
from tl2triton.lir.ops import call
from tl2triton.lir.types import Type

_TMA_ALIGNMENT = 16
_TMA_MAX_RANK = 5
_FAR = 1 << 30
"""A block's origin has 32 bits. One that is further out of range than this is held here."""
_MIN_TMA_BYTES = 1024
"""A smaller tile is not worth a descriptor, unless its elements are too small for cp.async."""
_SMALLEST_TMA_BYTES = 128


@dataclass(frozen=True)
class _Side:
    """One dimension of a block access: where it starts, and the axis that runs along it, if any."""

    origin: Expr
    axis: Axis | None
    extent: Expr
    stride: Expr
    checked: bool


def _block_sides(builder: Builder, element: Load) -> list[_Side] | None:
    """The dimensions of an access, the unit ones first; None if it is no block access."""
    buffer, scope = element.buffer, builder.scope
    if buffer.space is not Space.GLOBAL or buffer.dtype is BOOL or builder.masks or builder.kernel.safe_value(buffer):
        return None
    sides: list[_Side] = []
    checks = pointers.unproven_bounds(element, scope)
    for index, extent, stride, tests in zip(
        element.indices, buffer.shape, pointers.wide_strides(builder, buffer), checks, strict=True
    ):
        varying, origin = scope.linear(index).partition(lambda atom: bool(builder.varies(atom)))
        var = next(iter(varying.terms), None)
        axis = builder.axes.get(var) if isinstance(var, Var) else None
        if var is not None and (axis is None or varying.terms != {var: 1} or any(s.axis is axis for s in sides)):
            return None
        start = origin.expr()
        if start.dtype is INT64 and (build.as_int(extent) or INT64.highest) > _FAR:
            return None
        if start.dtype is INT64 and max(map(abs, scope.bounds(start))) > _FAR:
            start = build.cast(build.binary("min", build.binary("max", start, -_FAR), _FAR), INT32)
        has_padding = axis is not None and axis.extent < axis.size
        if axis and has_padding and not scope.is_nonnegative(origin + axis.extent - scope.linear(extent)):
            return None
        sides.append(
            _Side(
                start if start.dtype is INT32 else origin.expr(INT32), axis, extent, stride, bool(tests) or has_padding
            )
        )
    sides.sort(key=lambda side: side.axis is not None)
    return sides if sides and sides[-1].axis else None


def _axes(sides: list[_Side]) -> tuple[Axis, ...]:
    return tuple(side.axis for side in sides if side.axis)


def _why_no_descriptor(builder: Builder, plan: Plan, element: Load, sides: list[_Side], storing: bool) -> str | None:
    buffer, scope, last = element.buffer, builder.scope, sides[-1]
    step = _TMA_ALIGNMENT * 8 // buffer.dtype.bits
    if element in plan.never_tma:
        return "the loop would be miscompiled"
    if buffer.root in plan.ordered:
        return "the kernel needs its accesses to this tensor in order"
    if buffer.root.name in builder.context.facts.unaligned or builder.context.facts.wide:
        return "the tensor is empty, unaligned or too large"
    if len(sides) > _TMA_MAX_RANK or build.as_int(last.stride) != 1 or _axes(sides)[-1].size < step:
        return "its rows are not contiguous runs of 16 bytes or more"
    aligned = [last.origin, *(side.stride for side in sides[:-1]), *([last.extent] if storing else [])]
    if any(scope.divisor(value) % step for value in aligned) or any(build.as_int(s.stride) == 0 for s in sides):
        return "its rows are not known to be aligned to 16 bytes"
    if storing and any(scope.bounds(side.origin)[0] < 0 for side in sides):
        return "it may start before the tensor"
    return None


def _descriptor(builder: Builder, plan: Plan, element: Load, sides: list[_Side], storing: bool) -> Value | None:
    buffer, forced = element.buffer, builder.context.options.access
    least = _MIN_TMA_BYTES if storing or buffer.dtype.bits >= 32 else _SMALLEST_TMA_BYTES
    large = math.prod(tn.shape_of(_axes(sides))) * buffer.dtype.bits // 8 >= least
    if forced != "descriptor" and not (forced is None and element in plan.through_tma and large):
        return None
    if reason := _why_no_descriptor(builder, plan, element, sides, storing):
        builder.context.note("access", buffer.name, "no tensor descriptor", reason, builder.loc)
        return None
    sides = [side for side in sides if side.axis or side.checked or build.as_int(side.extent) != 1]
    shape, strides = tuple(side.extent for side in sides), tuple(side.stride for side in sides)
    block = tuple(side.axis.size if side.axis else 1 for side in sides)
    symbol = Symbol(f"{buffer.name}_desc", Type(types.descriptor(buffer.dtype, block)))
    new = DescriptorArg(symbol, buffer.root, buffer.dtype, shape, strides, block)
    builder.context.note("access", buffer.name, "tensor descriptor (TMA)", "rectangular and aligned", builder.loc)
    return builder.arguments.setdefault((buffer, shape, strides, block), new).symbol


def _block_pointer(
    builder: Builder, plan: Plan, element: Load, sides: list[_Side]
) -> tuple[Value, tuple[int, ...] | None] | None:
    """A block pointer and the dimensions that it must check."""
    forced, facts = builder.context.options.access, builder.context.facts
    portable = facts.standalone or facts.target.backend == "portable"
    if forced == "block_ptr" and not triton_version.has_block_pointers():
        message = f"access='block_ptr' needs Triton 3.8 or older, not {triton_version.full_version()}"
        raise UnsupportedError(message, hint="use access='pointers' or 'descriptor'")
    by_default = not portable and not triton_version.block_pointers_deprecated() and len(_axes(sides)) == 2
    if forced != "block_ptr" and not (forced is None and by_default and element in plan.matmul_traffic):
        return None
    if any(side.checked for side in sides if not side.axis):
        return None
    tiled = [side for side in sides if side.axis]
    offset = (
        build.flatten(*zip(*((s.origin, s.stride) for s in sides if not s.axis), strict=True))
        if len(tiled) < len(sides)
        else build.const(0)
    )
    base = pointers.base_pointer(builder, element.buffer)
    base = base if build.as_int(offset) == 0 else tn.infix("+", base, builder.evaluate(offset))
    shape, strides, origin = (
        tuple(tn.bare(builder.evaluate(getattr(s, n))) for s in tiled) for n in ("extent", "stride", "origin")
    )
    order = plan.orders.get(element, ())
    if len(order) != len(tiled):
        order = tuple(sorted(range(len(tiled)), key=lambda n: (build.as_int(tiled[n].stride) != 1, -n)))
    builder.context.note("access", element.buffer.name, "block pointer", "rectangular", builder.loc)
    block = tn.shape_of(_axes(sides))
    result = Type(types.block_pointer(pointers.stored_type(element.buffer), block))
    pointer = call("block_pointer", result, base.value, shape, strides, origin, block, order)
    return pointer, tuple(n for n, side in enumerate(tiled) if side.checked) or None


def _origin(builder: Builder, sides: list[_Side]) -> tuple[list[Value], list[Axis]]:
    """A descriptor's offsets, and the axes of its block."""
    sides = [side for side in sides if side.axis or side.checked or build.as_int(side.extent) != 1]
    return [builder.evaluate(side.origin).value for side in sides], [side.axis or Axis.plain(1) for side in sides]


def load(builder: Builder, plan: Plan, element: Load) -> Tensor | None:
    """Loads a block, or gives None where the access is left to plain pointers."""
    sides = _block_sides(builder, element)
    if sides is None:
        return None
    if descriptor := _descriptor(builder, plan, element, sides, storing=False):
        origin, block = _origin(builder, sides)
        tile = tn.reshaped(tn.make("descriptor_load", element.dtype, block, descriptor, origin), _axes(sides))
    elif found := _block_pointer(builder, plan, element, sides):
        pointer, checked = found
        policy = pointers.eviction_policy(builder, element.buffer)
        options = {"boundary_check": checked, "padding_option": checked and "zero", "eviction_policy": policy}
        tile = tn.make("load", element.dtype, _axes(sides), pointer, **options)
    else:
        return None
    return tn.broadcast(replace(tile, zero_padded=True), tn.axes_of(tile))


def store(builder: Builder, plan: Plan, element: Load, value: Tensor, add: bool = False) -> bool:
    """Stores a block, or adds to it atomically; gives False where the access is left to plain pointers."""
    sides = _block_sides(builder, element)
    if sides is None or not set(builder.axes.values() if add else value.axes) <= set(_axes(sides)):
        return False
    tile = tn.broadcast(value, _axes(sides))
    if descriptor := _descriptor(builder, plan, element, sides, storing=True):
        origin, block = _origin(builder, sides)
        op = "descriptor_add" if add else "descriptor_store"
        builder.perform(op, descriptor, origin, tn.reshaped(tile, block).value)
    elif not add and (found := _block_pointer(builder, plan, element, sides)):
        builder.perform("store", found[0], tile.value, boundary_check=found[1])
    else:
        return False
    return True

"""Rectangular global accesses, as tensor descriptors (TMA) or block pointers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tl2triton.backends.emit import pointers
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Site
from tl2triton.backends.emit.tensor import Axis, Tensor
from tl2triton.errors import UnsupportedError
from tl2triton.hardware import triton_version
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, INT32, INT64
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.lir.nodes import DescriptorArg, Symbol, Value, call, method

_TMA_ALIGNMENT = 16
_TMA_MAX_RANK = 5
_FAR = 1 << 30
"""A box's origin has 32 bits. One that is further out of range than this is held here."""
_MIN_TMA_BYTES = 1024
"""A smaller tile is not worth a descriptor, unless its elements are too small for cp.async."""
_SMALLEST_TMA_BYTES = 128


@dataclass(frozen=True)
class _Side:
    """One dimension of a box: where it starts, and the axis that runs along it, if any."""

    origin: Expr
    axis: Axis | None
    extent: Expr
    stride: Expr
    checked: bool


def _box(site: Site, element: Load) -> list[_Side] | None:
    """The access as a box, its unit dimensions first."""
    buffer, scope = element.buffer, site.scope
    if buffer.space is not Space.GLOBAL or buffer.dtype is BOOL or site.masks or site.kernel.safe_value(buffer):
        return None
    sides: list[_Side] = []
    checks = pointers.unproven_bounds(element, scope)
    for index, extent, stride, tests in zip(
        element.indices, buffer.shape, pointers.wide_strides(site, buffer), checks, strict=True
    ):
        varying, origin = scope.linear(index).partition(lambda atom: bool(site.varies(atom)))
        var = next(iter(varying.terms), None)
        axis = site.axes.get(var) if isinstance(var, Var) else None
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


def _axes(box: list[_Side]) -> tuple[Axis, ...]:
    return tuple(side.axis for side in box if side.axis)


def _why_no_descriptor(site: Site, element: Load, box: list[_Side], storing: bool) -> str | None:
    buffer, scope, last = element.buffer, site.scope, box[-1]
    step = _TMA_ALIGNMENT * 8 // buffer.dtype.bits
    if element in site.plan.never_tma:
        return "the loop would be miscompiled"
    if buffer.root in site.plan.ordered:
        return "the kernel needs its accesses to this tensor in order"
    if buffer.root.name in site.context.facts.unaligned or site.context.facts.wide:
        return "the tensor is empty, unaligned or too large"
    if len(box) > _TMA_MAX_RANK or build.as_int(last.stride) != 1 or _axes(box)[-1].size < step:
        return "its rows are not contiguous runs of 16 bytes or more"
    aligned = [last.origin, *(side.stride for side in box[:-1]), *([last.extent] if storing else [])]
    if any(scope.divisor(value) % step for value in aligned) or any(build.as_int(s.stride) == 0 for s in box):
        return "its rows are not known to be aligned to 16 bytes"
    if storing and any(scope.bounds(side.origin)[0] < 0 for side in box):
        return "it may start before the tensor"
    return None


def _descriptor(site: Site, element: Load, box: list[_Side], storing: bool) -> Value | None:
    buffer, forced = element.buffer, site.context.options.access
    least = _MIN_TMA_BYTES if storing or buffer.dtype.bits >= 32 else _SMALLEST_TMA_BYTES
    large = math.prod(tn.shape_of(_axes(box))) * buffer.dtype.bits // 8 >= least
    if forced != "descriptor" and not (forced is None and element in site.plan.through_tma and large):
        return None
    if reason := _why_no_descriptor(site, element, box, storing):
        site.context.note("access", buffer.name, "no tensor descriptor", reason, site.loc)
        return None
    box = [side for side in box if side.axis or side.checked or build.as_int(side.extent) != 1]
    shape, strides = tuple(side.extent for side in box), tuple(side.stride for side in box)
    block = tuple(side.axis.size if side.axis else 1 for side in box)
    new = DescriptorArg(Symbol(f"{buffer.name}_desc"), buffer.root, buffer.dtype, shape, strides, block)
    site.context.note("access", buffer.name, "tensor descriptor (TMA)", "rectangular and aligned", site.loc)
    return site.arguments.setdefault((buffer, shape, strides, block), new).symbol


def _block_pointer(site: Site, element: Load, box: list[_Side]) -> tuple[Value, tuple[int, ...] | None] | None:
    """A block pointer and the dimensions that it must check."""
    forced, portable = site.context.options.access, site.context.facts.target.backend == "portable"
    if forced == "block_ptr" and not triton_version.has_block_pointers():
        message = f"access='block_ptr' needs Triton 3.8 or older, not {triton_version.full_version()}"
        raise UnsupportedError(message, hint="use access='pointers' or 'descriptor'")
    by_default = not portable and not triton_version.block_pointers_deprecated() and len(_axes(box)) == 2
    if forced != "block_ptr" and not (forced is None and by_default and element in site.plan.product_traffic):
        return None
    if any(side.checked for side in box if not side.axis):
        return None
    sides = [side for side in box if side.axis]
    offset = (
        build.flatten(*zip(*((s.origin, s.stride) for s in box if not s.axis), strict=True))
        if len(sides) < len(box)
        else build.const(0)
    )
    base = Tensor(pointers.base_pointer(site, element.buffer), INT64)
    base = base if build.as_int(offset) == 0 else tn.infix("+", base, site.evaluate(offset))
    shape, strides, origin = (
        tuple(tn.bare(site.evaluate(getattr(s, n))) for s in sides) for n in ("extent", "stride", "origin")
    )
    order = site.plan.orders.get(element, ())
    if len(order) != len(sides):
        order = tuple(sorted(range(len(sides)), key=lambda n: (build.as_int(sides[n].stride) != 1, -n)))
    site.context.note("access", element.buffer.name, "block pointer", "rectangular", site.loc)
    pointer = call("tl.make_block_ptr", base.value, shape, strides, origin, tn.shape_of(_axes(box)), order)
    return pointer, tuple(n for n, side in enumerate(sides) if side.checked) or None


def _origin(site: Site, box: list[_Side]) -> tuple[list[Value], list[Axis]]:
    """A descriptor's offsets, and the axes of its block."""
    box = [side for side in box if side.axis or side.checked or build.as_int(side.extent) != 1]
    return [site.evaluate(side.origin).value for side in box], [side.axis or Axis.plain(1) for side in box]


def load(site: Site, element: Load) -> Tensor | None:
    """Loads a box, or gives None where the access is left to plain pointers."""
    box = _box(site, element)
    if box is None:
        return None
    if descriptor := _descriptor(site, element, box, storing=False):
        origin, block = _origin(site, box)
        value = tn.reshaped(Tensor(method(descriptor, "load", origin), element.dtype, tuple(block)), _axes(box)).value
    elif found := _block_pointer(site, element, box):
        pointer, checked = found
        policy = pointers.eviction_policy(site, element.buffer)
        value = call(
            "tl.load", pointer, boundary_check=checked, padding_option=checked and "zero", eviction_policy=policy
        )
    else:
        return None
    tile = Tensor(value, element.dtype, _axes(box), zero_padded=True)
    return tn.broadcast(tile, tn.axes_of(tile))


def store(site: Site, element: Load, value: Tensor, add: bool = False) -> bool:
    """Stores a box, or adds to it atomically; gives False where the access is left to plain pointers."""
    box = _box(site, element)
    if box is None or not set(site.axes.values() if add else value.axes) <= set(_axes(box)):
        return False
    tile = tn.broadcast(value, _axes(box))
    if descriptor := _descriptor(site, element, box, storing=True):
        origin, block = _origin(site, box)
        site.do(method(descriptor, "atomic_add" if add else "store", origin, tn.reshaped(tile, block).value))
    elif not add and (found := _block_pointer(site, element, box)):
        site.do(call("tl.store", found[0], tile.value, boundary_check=found[1]))
    else:
        return False
    return True

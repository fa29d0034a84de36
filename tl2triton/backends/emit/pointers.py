"""Accesses to global memory and scratch as masked tiles of pointers, the form that fits any index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Axis, Tensor
from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, dtypes
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType
from tl2triton.ir.expr import Buffer, Expr, Load, Space
from tl2triton.ir.stmt import Atomic
from tl2triton.lir import types
from tl2triton.lir.nodes import Literal, PointerArg, Symbol, Value
from tl2triton.lir.ops import call
from tl2triton.lir.types import STATIC, Type

_NO_TRITON_TYPE = (BOOL, dtypes.E8M0, dtypes.E2M1, dtypes.INT4, dtypes.UINT4)


def stored_type(buffer: Buffer) -> DType:
    """The type of a buffer's elements in memory. Scratch widens small integers, which have no atomics."""
    if buffer.on_chip and not buffer.dtype.is_float and buffer.dtype.bits < 32:
        return INT32
    return UINT8 if buffer.dtype in _NO_TRITON_TYPE else buffer.dtype


def base_pointer(builder: Builder, buffer: Buffer) -> Tensor:
    if buffer.on_chip:
        return tn.scalar(builder.scratch_bases[buffer])
    dtype = stored_type(buffer)
    symbol = Symbol(buffer.root.name, Type(types.pointer(dtype)))
    base = tn.scalar(builder.arguments.setdefault(buffer.root, PointerArg(symbol, buffer.root, dtype)).symbol)
    return base if base.type == symbol.type else _pointing_to(base, dtype)


def _pointing_to(address: Tensor, dtype: DType) -> Tensor:
    return tn.make("to", types.pointer(dtype), address.axes, address.value, call("pointer_type", STATIC, dtype))


def as_integer(pointer: Tensor) -> Tensor:
    return tn.make("cast", INT64, pointer.axes, pointer.value, INT64)


def may_overflow(builder: Builder, buffer: Buffer) -> bool:
    """Whether an offset into the buffer may need more than 32 bits."""
    extents, strides = ([build.as_int(n) for n in part] for part in (buffer.shape, build.strides_of(buffer)))
    if None in extents or None in strides:
        return builder.context.facts.wide
    return sum((n or 0) * abs(stride or 0) for n, stride in zip(extents, strides, strict=True)) > INT32.highest


def wide_strides(builder: Builder, buffer: Buffer) -> tuple[Expr, ...]:
    """The buffer's strides, in int64 where offsets need it."""
    if not may_overflow(builder, buffer):
        return build.strides_of(buffer)
    strides = buffer.strides or build.row_major([build.cast(extent, INT64) for extent in buffer.shape])
    return tuple(stride if build.as_int(stride) == 1 else build.cast(stride, INT64) for stride in strides)


def address(builder: Builder, load: Load) -> Tensor:
    """The pointers to an access's elements."""
    buffer = load.buffer
    if buffer.space is Space.POINTER:
        start = _pointing_to(tn.converted(tn.typed(builder.evaluate(load.indices[0])), INT64), stored_type(buffer))
        return tn.infix("+", start, builder.evaluate(_signed(load.indices[1])))
    terms, steps = [], []
    for dimension, index in enumerate(map(_signed, load.indices)):
        place, step = _split_off_step(builder, buffer, dimension, index)
        terms.append(_offset(builder, buffer, dimension, place))
        steps += [builder.evaluate(_offset(builder, buffer, dimension, step))] if step else []
    offsets = sorted((builder.evaluate(t) for t in terms if build.as_int(t) != 0), key=lambda offset: bool(offset.axes))
    offsets += steps
    base, axes = base_pointer(builder, buffer), tn.axes_of(*offsets)
    value = base.value
    for offset in offsets:
        value = tn.joined("+", base.dtype, value, tn.aligned(offset, axes))
    return Tensor(value, base.dtype, axes)


def _split_off_step(builder: Builder, buffer: Buffer, dimension: int, index: Expr) -> tuple[Expr, Expr | None]:
    """An index as its place in the tile, and the part that the loop moves, if a 64-bit stride multiplies both.

    The pointers for the first are then made once, and each step adds one scalar to them.
    """
    is_fixed = build.as_int(build.strides_of(buffer)[dimension]) is not None
    if is_fixed or not (builder.loop and builder.varies(index) and may_overflow(builder, buffer)):
        return index, None
    scope = builder.unmasked_scope
    place, step = scope.linear(index).partition(lambda atom: bool(builder.varies(atom)))
    moves = any(builder.loop in atom.variables for atom in scope.expanded(step).terms)
    is_split = moves and place.terms and all(atom in builder.axes for atom in place.terms)
    return (place.expr(index.dtype), step.expr(index.dtype)) if is_split else (index, None)


def _offset(builder: Builder, buffer: Buffer, dimension: int, index: Expr) -> Expr:
    """What one index adds to the pointer. Only an offset that may pass 2**31 is worked out in 64 bits."""
    stride = build.strides_of(buffer)[dimension]
    step, extent = build.as_int(stride), build.as_int(buffer.shape[dimension])
    if step == 1 or not may_overflow(builder, buffer):
        return build.mul(index, stride)
    reach = min(max(map(abs, builder.unmasked_scope.bounds(index))), math.inf if extent is None else extent)
    if step is not None and reach * abs(step) <= INT32.highest >= abs(step):
        return build.mul(index, stride)
    factors = (stride,) if buffer.strides else buffer.shape[dimension + 1 :]
    fixed = math.prod(n for n in map(build.as_int, factors) if n is not None)
    varying = (factor for factor in factors if build.as_int(factor) is None)
    return build.mul(reduce(build.mul, (build.cast(x, INT64) for x in (index, *varying))), build.const(fixed, INT64))


def _signed(index: Expr) -> Expr:
    return index if index.dtype in (INT32, INT64) else build.cast(index, INT64 if index.dtype.bits >= 32 else INT32)


def unproven_bounds(load: Load, scope: Scope) -> list[list[Expr]]:
    """For each dimension, the tests of its index that range analysis cannot decide."""
    if load.buffer.space is Space.POINTER:
        return []
    pairs = zip(map(_signed, load.indices), load.buffer.shape, strict=True)
    tests = ((build.binary("ge", index, 0), build.binary("lt", index, extent)) for index, extent in pairs)
    return [[test for test in pair if not scope.proves(test)] for pair in tests]


def _in_bounds(builder: Builder, load: Load, scope: Scope) -> list[Tensor]:
    return [tn.conjunction([*map(builder.evaluate, tests)]) for tests in unproven_bounds(load, scope) if tests]


def _mask(masks: Sequence[Tensor], axes: Sequence[Axis]) -> Value | None:
    return tn.aligned(tn.conjunction(masks), axes) if masks else None


def _spread(pointer: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The pointers, repeated over axes that the index does not use."""
    if len(pointer.axes) == len(axes):
        return replace(pointer, axes=tuple(axes))
    return tn.make("broadcast_to", pointer.dtype, axes, tn.aligned(pointer, axes), tn.shape_of(axes))


def eviction_policy(builder: Builder, buffer: Buffer) -> str | None:
    ratio = builder.kernel.l2_hit_ratios.get(buffer, builder.kernel.l2_hit_ratios.get(buffer.root))
    return None if ratio is None else "evict_last" if ratio >= 0.5 else "evict_first"


def load(builder: Builder, element: Load) -> Tensor:
    buffer, pointer = element.buffer, address(builder, element)
    guards, scope = builder.masks_within(pointer.axes)
    masks = [guard.tensor for guard in guards]
    if buffer.space is Space.POINTER and len(guards) < len(builder.masks):
        masks = [builder.any_of([mask.tensor for mask in builder.masks], keep=pointer.axes)]
    masks += _in_bounds(builder, element, scope)
    # An index whose stride is zero moves no pointer, but is checked all the same.
    axes = tn.axes_of(pointer, *masks)
    pointer, masks = _spread(pointer, axes), masks + tn.padding_masks(axes)
    dtype, safe = stored_type(buffer), builder.kernel.safe_value(buffer)
    other: Value = Literal(0.0 if dtype.is_float else 0)
    if safe is not None:
        other = tn.bare(builder.evaluate(build.cast(safe, dtype)))
    value = call(
        "load",
        Type(dtype, pointer.shape),
        pointer.value,
        mask=_mask(masks, pointer.axes),
        other=other if masks else None,
        eviction_policy=eviction_policy(builder, buffer),
    )
    return tn.converted(Tensor(value, dtype, pointer.axes, zero_padded=safe is None), buffer.dtype)


def _operands(
    builder: Builder, element: Load, value: Tensor, counted: Sequence[Axis] = ()
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The pointers, values and masks of a write."""
    pointer, value = address(builder, element), tn.converted(value, stored_type(element.buffer))
    masks = builder.running(tn.axes_of(pointer, value, also=counted)) + _in_bounds(builder, element, builder.scope)
    axes = tn.axes_of(pointer, value, *masks, also=counted)
    return _spread(pointer, axes), value, masks + tn.padding_masks(axes)


def store(builder: Builder, element: Load, value: Tensor) -> None:
    pointer, value, masks = _operands(builder, element, value)
    builder.perform("store", pointer.value, tn.aligned(value, pointer.axes), mask=_mask(masks, pointer.axes))


def atomic(builder: Builder, stmt: Atomic) -> Tensor:
    """Performs an atomic and gives the old values."""
    repeats = stmt.result is not None or stmt.op in ("add", "xor")
    value = builder.evaluate(stmt.value)
    pointer, value, masks = _operands(builder, stmt.target, value, list(builder.axes.values()) if repeats else ())
    axes, dtype = pointer.axes, value.dtype
    if stmt.op in ("load", "store") and dtype.bits < 32:
        return _narrow_atomic(builder, stmt, pointer, value, masks)
    if stmt.op in ("load", "store", "exchange") and dtype.bits >= 32:
        word = dtypes.integer(dtype.bits)
        pointer = pointer if dtype is word else _pointing_to(pointer, word)
        value = tn.constant(0, word) if stmt.op == "load" else tn.reinterpreted(value, word)
    operands, mask = (pointer.value, tn.broadcast(tn.typed(value), axes).value), _mask(masks, axes)
    if stmt.op in ("max", "min") and dtype.is_float and dtype.bits >= 16:
        everywhere = tn.broadcast(tn.typed(tn.conjunction(masks or [tn.constant(True, BOOL)])), axes)
        name, order = ("atomic_extreme_16", ()) if dtype.bits == 16 else ("atomic_extreme", (stmt.order,))
        operation = tn.make(name, dtype, axes, *operands, everywhere.value, stmt.op == "max", *order)
    elif dtype.bits >= 32 or (stmt.op == "add" and dtype.is_float and dtype.bits == 16):
        name = {"load": "or", "store": "xchg", "exchange": "xchg"}.get(stmt.op, stmt.op)
        operation = tn.make(f"atomic_{name}", value.dtype, axes, *operands, mask=mask, sem=stmt.order)
    else:
        raise UnsupportedError(f"Triton has no atomic {stmt.op} on {dtype}", hint="use a 32-bit buffer")
    if not stmt.result:
        builder.do(operation.value)
        return value
    old = tn.reinterpreted(builder.named("old", operation), dtype)
    zero = tn.constant(0.0 if dtype is FLOAT32 else 0, dtype)
    return tn.converted(tn.where(_in_bounds(builder, stmt.target, builder.scope), old, zero), stmt.target.dtype)


def _narrow_atomic(builder: Builder, stmt: Atomic, pointer: Tensor, value: Tensor, masks: list[Tensor]) -> Tensor:
    """A load or store of under 32 bits. An atomic that changes nothing in the word around it gives the ordering."""
    axes, mask = pointer.axes, _mask(masks, pointer.axes)
    address = as_integer(pointer)
    around = _pointing_to(tn.infix("&", address, tn.constant(-4, INT32)), INT32)
    word = builder.named("word", tn.make("atomic_or", INT32, axes, around.value, 0, mask=mask, sem=stmt.order))
    if stmt.op == "store":
        if stmt.order != "relaxed":
            builder.perform("barrier")
        builder.perform("store", pointer.value, tn.aligned(value, axes), mask=mask)
        return value
    shift = tn.converted(tn.infix("*", tn.infix("&", address, tn.constant(3, INT32)), tn.constant(8, INT32)), INT32)
    word = tn.where(_in_bounds(builder, stmt.target, builder.scope), tn.infix(">>", word, shift), tn.constant(0, INT32))
    bits = tn.converted(word, dtypes.integer(value.dtype.bits))
    return tn.converted(tn.reinterpreted(bits, value.dtype), stmt.target.dtype)


def scratch_count(buffer: Buffer) -> int:
    """Elements of scratch for one program, keeping each program's part aligned."""
    return math.ceil(buffer.count / 16) * 16

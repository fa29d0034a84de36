"""Raw TMA loads. Each is a copy that lays its box in shared memory as the hardware does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, parameters, values
from tl2triton.frontend.arrays import Array, Pointer
from tl2triton.frontend.builder import current
from tl2triton.frontend.values import Value
from tl2triton.ir import build
from tl2triton.ir.expr import Expr, Space
from tl2triton.language import copies, memory, storage, tables, tensor_cores
from tl2triton.language.barriers import barrier_slot

__all__ = ["create_tma_descriptor", "ptx_cp_async_bulk", "tma_load"]

_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16)
"""Of the types that TMA moves unchanged, by the driver's numbers for them."""


@dataclass(frozen=True)
class TensorMap:
    """A tensor and a box of it. As in CUDA, the fastest axis is first."""

    start: Pointer
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int

    def tensor(self) -> Array:
        array, shape, strides = self.start.array, self.shape[::-1], self.strides[::-1]
        pairs = zip((*shape, *strides), (*array.extents, *map(values.expr, array.strides)), strict=True)
        is_whole = len(shape) == array.rank and all(x is arrays.ZERO for x in (*self.start.indices, self.start.offset))
        if is_whole and all(values.constant_of(build.sub(a, b)) == 0 for a, b in pairs):
            return array
        return parameters.tensor_at(self.start, parameters.TensorType(shape, array.dtype, strides=strides))


def create_tma_descriptor(data_type: Any, rank: Any, global_addr: Any, *fields: Any) -> TensorMap:
    """The fields are the shape, the strides in bytes, the box, its steps; then interleave, swizzle, L2 size, fill."""
    kind, count = values.static(data_type, "data_type"), values.static(rank, "rank")
    start = arrays.pointer(global_addr, "the tensor of a TMA descriptor")
    if not 1 <= count <= 5 or len(fields) != 4 * count + 4 or start.array.buffer.on_chip:
        raise CompileError(f"a TMA descriptor takes a tensor, a rank up to 5 and 7 + 4 * rank arguments, got {count}")
    shape, strides = (parameters.sizes(fields[n * count : (n + 1) * count]) for n in (0, 1))
    *sizes, interleave, swizzle, _, fill = (values.static(x, "a TMA descriptor's field") for x in fields[2 * count :])
    box, steps, bits = tuple(sizes[:count]), tuple(sizes[count:]), start.array.dtype.bits
    if kind not in range(len(_BITS)) or _BITS[kind] != bits or start.array.dtype.lanes > 1:
        message = f"a TMA descriptor of type {kind} does not move the elements of {start.array.name} as they are"
        raise UnsupportedError(message, hint="name the tensor's own type, or take a T.view of it")
    if interleave or fill or swizzle not in range(4) or steps[0] != 1:
        raise UnsupportedError("a TMA descriptor cannot interleave, fill with NaN, or step along its first axis here")
    width, row = storage.SWIZZLES[swizzle], box[0] * bits // 8
    if not all(1 <= n <= 256 for n in box) or not all(1 <= n <= 8 for n in steps) or row % 16 or row > (width or row):
        raise CompileError(f"TMA has no box {box} with steps {steps} and a swizzle of {width} bytes")
    if row < width:
        raise UnsupportedError(
            f"the box's rows have {row} bytes, fewer than its swizzle", hint="use a narrower swizzle"
        )
    if any((values.constant_of(stride) or 0) % 16 for stride in strides[1:]):
        raise CompileError("the strides of a TMA descriptor must be multiples of 16 bytes")
    strides = (arrays.ONE, *(tables.simplified(Value(stride) // (bits // 8)) for stride in strides[1:]))
    return TensorMap(start, shape, strides, box, steps, width)


@contextmanager
def _each_element(barrier: Any, extents: Sequence[Any], named: Sequence[Any]) -> Iterator[list[Value]]:
    """Threads that name different places each make a whole copy."""
    builder, (buffer, index) = current(), barrier_slot(barrier)
    own = builder.in_parallel or any(builder.differs_by_thread(values.expr(node)) for node in named)
    with (
        copies.carried_by("tma", barrier=buffer, index=index),
        copies.each_element([values.expr(extent) for extent in extents], own=own) as axes,
    ):
        storage.mark_raw(axes)
        yield [Value(axis) for axis in axes]


def _write(shared: storage.Shared, offset: Any, swizzle: int, value: Expr) -> None:
    target = shared.array.element(shared.at(offset, swizzle))
    values.store([target], build.reinterpret(value, target.dtype))


def _destination(address: Any, source: Array, swizzle: int, count: Any) -> tuple[storage.Shared, Any]:
    start = arrays.pointer(address, "the destination of a TMA load").settled()
    shared = storage.shared_of(start.array, swizzle, "the destination of a TMA load")
    if start.array.dtype.bits != source.dtype.bits or source.dtype.lanes > 1 or source.buffer.on_chip:
        message = f"a TMA load cannot copy {source.name}, {source.dtype}, to {start.array.name}, {start.array.dtype}"
        raise UnsupportedError(message, hint="it takes a tensor, and elements of one width; use T.view")
    offset = shared.offset(start)
    if current().scope.proves(values.expr(offset + count > start.array.buffer.count)):
        raise CompileError(f"this TMA load reaches past the end of {start.array.name}")
    return shared, offset


def _load_bytes(dst: Any, src: Any, barrier: Any, size: Any) -> None:
    source = arrays.pointer(src, "the source of a TMA load").settled()
    length = current().settled(values.integer(size, "a number of bytes"))
    if (values.constant_of(length) or 0) % 16:
        raise CompileError(f"TMA copies a multiple of 16 bytes, got {size}")
    count = Value(tables.simplified(Value(length) // max(source.array.dtype.bits // 8, 1)))
    shared, offset = _destination(dst, source.array, 0, count)
    tensor = source.array.buffer
    if tensor.strides or tensor.space is not Space.GLOBAL:
        raise UnsupportedError(f"a TMA load of bytes needs a contiguous tensor, which {tensor.name} may not be")
    flat = memory.reshape(source.array, math.prod(source.array.shape)) if source.array.rank > 1 else source.array
    first = Value(build.add(build.flatten(source.indices, build.row_major(source.array.extents)), source.offset))
    with _each_element(barrier, [count], (offset, first, count)) as (n,):
        _write(shared, offset + n, 0, values.expr(flat[first + n]))


def tma_load(*args: Any) -> None:
    """(descriptor, barrier, destination, *coordinates) or (destination, source, barrier, bytes), and a cache hint."""
    described = args[0] if args and isinstance(args[0], TensorMap) else None
    if len(args) != (expected := 4 + (len(described.box) if described else 1)):
        raise CompileError(f"this T.tma_load takes {expected} arguments, got {len(args)}")
    if described is None:
        return _load_bytes(*args[:4])
    builder, tensor = current(), described.tensor()
    corner = [Value(builder.settled(values.integer(index, "a coordinate"))) for index in args[3:-1]][::-1]
    extents = [-(-size // step) for size, step in zip(described.box, described.steps, strict=True)][::-1]
    shared, offset = _destination(args[2], tensor, described.swizzle, math.prod(extents))
    long = [axis for axis, extent in enumerate(extents) if extent > 1]
    with _each_element(args[1], [extents[axis] for axis in long], (offset, *corner)) as axes:
        at = [dict(zip(long, axes, strict=True)).get(axis, 0) for axis in range(len(extents))]
        indices = [values.expr(x + n * step) for x, n, step in zip(corner, at, described.steps[::-1], strict=True)]
        value = tensor.read(indices)
        if builder.launched().kernel.safe_value(tensor.buffer) is not None:
            inside = build.all_of(build.bounds_tests(tensor.element(indices)))
            value = build.select(inside, value, build.const(0, value.dtype))
        within = build.flatten([values.expr(n) for n in at], build.row_major(extents))
        return _write(shared, offset + Value(within), described.swizzle, value)


def ptx_cp_async_bulk(
    dtype: Any, shared_ptr: Any, shared_offset: Any, global_ptr: Any, global_offset: Any, bytes: Any, barrier_id: Any
) -> None:
    """A TMA load of adjacent bytes. The offsets count elements."""
    dst, src = (
        tensor_cores.start_of(*x, "an operand") for x in ((shared_ptr, shared_offset), (global_ptr, global_offset))
    )
    _load_bytes(dst, src, barrier_id, bytes)

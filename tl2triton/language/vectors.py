"""Vector values, addresses, and wide loads and stores. A vector is held as one scalar for each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, parameters, values
from tl2triton.frontend.arrays import Array, Pointer
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.dtypes import UINT32
from tl2triton.ir.expr import Load, Space

__all__ = [
    "Broadcast",
    "Ramp",
    "Shuffle",
    "__ldg",
    "access_ptr",
    "address_of",
    "broadcast",
    "extract_lane",
    "handle_add_byte_offset",
    "ldg32",
    "ldg64",
    "ldg128",
    "ldg256",
    "lds32",
    "lds64",
    "lds128",
    "ramp",
    "stg32",
    "stg64",
    "stg128",
    "stg256",
    "sts32",
    "sts64",
    "sts128",
    "tvm_access_ptr",
    "type_annotation",
    "vectorcombine",
    "vectorhigh",
    "vectorlow",
]


def _lanes(count: Any) -> int:
    lanes = values.static(count, "the number of lanes")
    if not 1 <= lanes <= 256:
        raise CompileError(f"a vector has 1 to 256 lanes, got {lanes}")
    return lanes


def Ramp(base: Any, stride: Any, lanes: Any, span: Any = None) -> Any:
    """The vector base, base + stride, base + 2 * stride, ..."""
    start, step = values.integer(base, "the base of a ramp"), values.integer(stride, "the stride of a ramp")
    return values.wrap([build.add(start, build.mul(step, lane)) for lane in range(_lanes(lanes))])


def Broadcast(value: Any, lanes: Any, span: Any = None) -> Any:
    """A vector with one value in every lane."""
    return values.wrap([values.expr(value)] * _lanes(lanes))


ramp, broadcast = Ramp, Broadcast


def Shuffle(vectors: Sequence[Any], indices: Sequence[Any], span: Any = None) -> Any:
    """The chosen lanes of the vectors laid end to end."""
    parts = [part for vector in vectors for part in values.parts_of(vector)]
    chosen = [values.static(index, "a lane") for index in indices]
    if not all(0 <= lane < len(parts) for lane in chosen):
        raise CompileError(f"there are {len(parts)} lanes, so {chosen} cannot be taken")
    return values.wrap([parts[lane] for lane in chosen])


def extract_lane(vector: Any, lane: Any, span: Any = None) -> Any:
    """One lane of a vector."""
    return Shuffle([vector], [lane])


def vectorlow(dtype: Any, vec: Any) -> Any:
    """The first half of a vector."""
    return Shuffle([vec], range(len(values.parts_of(vec)) // 2))


def vectorhigh(dtype: Any, vec: Any) -> Any:
    """The second half of a vector."""
    return Shuffle([vec], range(len(values.parts_of(vec)) // 2, len(values.parts_of(vec))))


def vectorcombine(dtype: Any, vec1: Any, vec2: Any) -> Any:
    """Two vectors end to end."""
    return values.wrap([*values.parts_of(vec1), *values.parts_of(vec2)])


def access_ptr(
    base: Any, access_type: Any = "r", *extents: Any, offset: Any = 0, extent: Any = None, ignore_last_ndim: int = 0
) -> Pointer:
    """The address of a buffer, a slice or an element, `offset` elements further on."""
    start = arrays.pointer(base, "the operand of T.access_ptr")
    kept = len(start.indices) - ignore_last_ndim
    indices = tuple(index if axis < kept else arrays.ZERO for axis, index in enumerate(start.indices))
    return Pointer(start.array, indices, build.add(start.offset, values.integer(offset, "an offset")))


def address_of(obj: Any, span: Any = None) -> Pointer:
    """The address of a buffer or an element."""
    return access_ptr(obj)


def type_annotation(dtype: Any) -> Any:
    """A value that stands for its type, as in `T.tvm_access_ptr`."""
    return values.cast(0, dtype)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any) -> Pointer:
    """The address of element `offset` of the memory at `data`, taken to have the type `ptype`."""
    start = access_ptr(data)
    is_typed = isinstance(ptype, values.Symbolic) or (isinstance(ptype, str) and ptype != "handle")
    unit = values.dtype(getattr(ptype, "dtype", ptype)) if is_typed else start.array.dtype
    if (unit.element, unit.lanes) != (start.array.dtype.element, start.array.dtype.lanes):
        start = _retyped(start, unit)
    return access_ptr(start, offset=build.mul(values.integer(offset, "an offset"), unit.lanes))


def _retyped(start: Pointer, unit: values.dtype) -> Pointer:
    """The same address, in a flat view of another type."""
    array, old, new = start.array, start.array.dtype.bits, unit.bits * unit.lanes
    skipped = build.add(build.flatten(start.indices, build.row_major(array.extents)), start.offset)
    if array.buffer.strides or array.space is Space.POINTER or (skipped is not arrays.ZERO and old % unit.bits):
        message = f"T.tvm_access_ptr cannot take this address in {array.name} as one of {unit}"
        raise UnsupportedError(message, hint="give it the `data` of a contiguous buffer")
    count = reduce(build.mul, array.extents, build.as_expr(old // math.gcd(old, new)))
    count = build.binary("floordiv", count, new // math.gcd(old, new))
    flat = parameters.view_of(array, parameters.TensorType([count], unit))
    return access_ptr(flat, offset=build.mul(skipped, old // unit.bits))


def handle_add_byte_offset(handle: Any, offset: Any) -> Any:
    """An address that many bytes further on, as an integer."""
    return values.cast(handle, "int64") + offset


def __ldg(load_or_buf: Any, index: Any = None) -> Any:
    """An element of a tensor that the kernel does not write."""
    if isinstance(load_or_buf, Pointer):
        return values.Value(load_or_buf.element(0))
    return load_or_buf[index] if isinstance(load_or_buf, Array) else load_or_buf


def _covered(place: Any, bits: int, what: str) -> list[Load]:
    """The elements in the `bits` that start at a place."""
    start = arrays.pointer(place, f"the operand of {what}")
    if bits % start.array.buffer.dtype.bits:
        raise CompileError(f"{what} moves {bits} bits, which is not a whole number of {start.array.dtype}")
    return [start.element(n) for n in range(bits // start.array.buffer.dtype.bits)]


def _wide_load(name: str, bits: int) -> Any:
    def function(src: Any, pred: Any = None) -> Any:
        words = values.repacked(_covered(src, bits, f"T.{name}"), UINT32)
        wanted = build.TRUE if pred is None else values.truth(pred)
        return values.wrap([build.select(wanted, word, build.const(0, UINT32)) for word in words])

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {bits} bits at an element as lanes of uint32, or zeros where `pred` is false."
    return function


def _wide_store(name: str, bits: int) -> Any:
    def function(dst: Any, value: Any, pred: Any = None) -> None:
        targets = _covered(dst, bits, f"T.{name}")
        parts = values.repacked(values.parts_of(value), targets[0].dtype)
        if len(parts) != len(targets):
            raise CompileError(f"T.{name} stores {bits} bits, got {len(parts) * parts[0].dtype.bits}")
        with current().nested():
            current().guard(build.TRUE if pred is None else values.truth(pred))
            values.store(targets, values.wrap(parts))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Stores a value of {bits} bits at an element, where `pred` holds."
    return function


ldg32, ldg64, ldg128, ldg256 = (_wide_load(f"ldg{bits}", bits) for bits in (32, 64, 128, 256))
lds32, lds64, lds128 = (_wide_load(f"lds{bits}", bits) for bits in (32, 64, 128))
stg32, stg64, stg128, stg256 = (_wide_store(f"stg{bits}", bits) for bits in (32, 64, 128, 256))
sts32, sts64, sts128 = (_wide_store(f"sts{bits}", bits) for bits in (32, 64, 128))

"""The descriptors by which `wgmma` finds a matrix in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.arrays import Array
from tl2triton.frontend.builder import Frame, current
from tl2triton.frontend.values import Value
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, INT32, DType
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.stmt import Block, Stmt, Store
from tl2triton.language import copies, storage, tables
from tl2triton.language.layout import Layout
from tl2triton.language.storage import Shared
from tl2triton.language.swizzles import SwizzleMode

__all__ = [
    "WGMMADescriptorParams",
    "alloc_descriptor",
    "alloc_wgmma_desc",
    "compute_gmma_descriptor",
    "increase_descriptor_offset",
    "initialize_wgmma_descriptor",
]

WORD = 16
"""The bytes in which a descriptor counts."""
_BY_LAYOUT_TYPE = (0, 128, 64, 32)


def _offset(along: Any, k: Any, is_k_major: bool, swizzle: int, leading: int, stride: int, size: int) -> Any:
    """Where PTX looks for an element, before the swizzle. It counts elements of `size` bytes."""
    word, run = WORD // size, (swizzle or WORD) // size
    if is_k_major:
        return along // 8 * stride * word + along % 8 * run + (k if swizzle else k // run * leading * word + k % run)
    across, down = (leading, stride) if swizzle else (stride, leading)
    return along // run * across * word + along % run + k // 8 * down * word + k % 8 * run


class Matrix(Array):
    """Any elements of a buffer, as the operand of a product."""

    def __init__(self, array: Array, shape: tuple[int, int], place: Callable[[Any, Any], Sequence[Any]]) -> None:
        def locate(at: Sequence[Expr]) -> list[Expr]:
            for axis, extent in zip(at, shape, strict=True):
                assert isinstance(axis, Var)
                current().scope.bind_range(axis, 0, extent)
            return [tables.simplified(index) for index in place(*map(Value, at))]

        super().__init__(array.buffer, array.dtype, tuple(map(build.const, shape)), locate)


class Descriptor:
    """A buffer, a swizzle and two strides, which are known at build time, and an offset in words.

    The offset is an expression while all changes stand in one block. Otherwise it is read from a variable.
    """

    def __init__(self) -> None:
        builder = current()
        self.shared: Shared | None = None
        self.format, self.offset = (0, 0, 0), Value(arrays.ZERO)
        self.frame: Frame | None = None
        self.is_variable = self.changes_format = False
        self.variable = build.load(builder.local("descriptor", INT32), ())
        self.choice = build.load(builder.local("is_variable", BOOL), ())
        """Stands for `is_variable`, which a change later in a loop may yet set."""
        self.loc = builder.here()
        builder.launched().rewrites.insert(0, self._resolved)

    data = property(lambda self: self)

    def __getitem__(self, index: Any) -> Descriptor:
        return self

    @staticmethod
    def of(value: Any) -> Descriptor:
        if not isinstance(value, Descriptor):
            raise CompileError(f"expected a descriptor from T.alloc_wgmma_desc, got {values.describe(value)}")
        return value

    def initialized(self) -> Shared:
        if self.shared is None:
            raise CompileError("this descriptor is used before T.initialize_wgmma_descriptor")
        return self.shared

    def move(self, words: Any, relative: bool) -> None:
        builder = current()
        if self.frame is None or (self.frame.closed and not relative):
            self.frame = builder.frames[-1]
        self.is_variable |= self.frame is not builder.frames[-1]
        node = builder.settled(build.cast(tables.simplified(words), INT32))
        self.offset = self.offset + Value(node) if relative else Value(node)
        builder.emit(Store(self.variable, build.add(self.variable, node) if relative else node))

    def matrix(self, common: Callable[[Any], Value], words: Any, is_k_major: Any, shape: Any, dtype: DType) -> Matrix:
        """An operand, as M or N by K. `common` gives a value that a warp group shares."""
        builder, shared, k_major = current(), self.initialized(), bool(values.static(is_k_major, "is_k_major"))
        if shared.array.buffer.dtype is not dtype:
            message = f"this wgmma takes {dtype}, but its descriptor is of {shared.array.name}, {shared.array.dtype}"
            raise UnsupportedError(message, hint="take a T.view of that type")
        if not k_major and dtype.bits != 16:
            raise CompileError(f"wgmma transposes only operands of 16 bits, got {dtype}")
        if k_major and 0 < 8 * self.format[0] < shape[1] * dtype.bits:
            raise UnsupportedError(f"the rows of this wgmma are longer than their swizzle of {self.format[0]} bytes")
        size, extra = dtype.bits // 8, common(builder.settled(values.integer(words, "an offset")))

        assert self.frame
        self.is_variable |= self.frame.closed
        held = Value(builder.snapshot(self.variable))
        offsets = held, common(held if self.is_variable else self.offset)
        starts = [Value(tables.simplified((offset + extra) * (WORD // size))) for offset in offsets]

        def place(along: Any, k: Any) -> list[Expr]:
            within = _offset(along, k, k_major, *self.format, size)
            moving, fixed = (shared.at(start + within, self.format[0]) for start in starts)
            return [build.select(self.choice, *pair) for pair in zip(moving, fixed, strict=True)]

        return Matrix(shared.array, shape, place)

    def _resolved(self, body: Block) -> Block:
        if self.is_variable and self.changes_format:
            message = "this descriptor's buffer or format is chosen at run time"
            raise UnsupportedError(message, self.loc, "allocate a descriptor for each")

        def needed(stmt: Stmt) -> Block:
            return () if not self.is_variable and self.variable in visit.expressions(stmt) else (stmt,)

        chosen = build.const(self.is_variable, BOOL)
        return visit.rewrite_block(visit.transform(body, needed), lambda node: chosen if node is self.choice else node)


def alloc_descriptor(kind: str = "wgmma", dtype: Any = "uint64") -> Descriptor:
    """A variable for the descriptor of a matrix in shared memory."""
    if kind != "wgmma":
        raise UnsupportedError(f"Hopper has no descriptor of the kind {kind!r}", hint="write the product with T.gemm")
    return Descriptor()


def alloc_wgmma_desc(dtype: Any = "uint64") -> Descriptor:
    """`T.alloc_descriptor("wgmma")`."""
    return Descriptor()


def initialize_wgmma_descriptor(
    descriptor: Any,
    start_address: Any,
    layout_type_: Any = 0,
    leading_byte_offset: Any = 0,
    stride_byte_offset: Any = 0,
) -> None:
    """Layout types 1, 2 and 3 are the swizzles of 128, 64 and 32 bytes. The two offsets count 16 bytes."""
    made, start = Descriptor.of(descriptor), arrays.pointer(start_address, "the start of a descriptor").settled()
    kind, *steps = (
        values.static(x, "a descriptor's field") for x in (layout_type_, leading_byte_offset, stride_byte_offset)
    )
    if kind not in range(4) or not all(0 <= step < 1 << 14 for step in steps):
        raise CompileError(f"a descriptor has a layout type up to 3 and offsets of 14 bits, got {kind} and {steps}")
    fields = _BY_LAYOUT_TYPE[kind], steps[0], steps[1]
    shared = storage.shared_of(start.array, fields[0], "the matrix of a descriptor")
    differs = made.shared and (made.shared.array.buffer, made.format) != (start.array.buffer, fields)
    made.changes_format |= bool(differs)
    made.shared, made.format = shared, fields
    made.move(shared.offset(start) // (8 * WORD // start.array.dtype.bits), relative=False)


def increase_descriptor_offset(descriptor: Any, offset: Any) -> None:
    """Moves a descriptor on by `offset` bytes."""
    Descriptor.of(descriptor).initialized()
    descriptor.move(Value(values.integer(offset, "an offset")) // WORD, relative=True)


@dataclass(frozen=True)
class WGMMADescriptorParams:
    """The fields of a descriptor, and how to step through its matrix."""

    swizzle_mode: SwizzleMode
    leading_byte_offset: int
    stride_byte_offset: int
    swizzle_atom_elems: int
    k_atom_size: int
    elems_in_bytes: int
    is_k_major: bool
    slice_byte_offset: Any = 0
    k_panel_elems: int | None = None

    def k_panel_stride(self, mn_extent: int) -> int:
        return mn_extent * self.swizzle_atom_elems if self.k_panel_elems is None else self.k_panel_elems

    def offset(self, along: Any, k: Any) -> Any:
        """The elements from the matrix's start to one of them, before the swizzle."""
        width, size, panel = storage.SWIZZLES[self.swizzle_mode.value], self.elems_in_bytes, 0
        if self.is_k_major and width and self.k_panel_elems is not None:
            panel, k = k // (width // size) * self.k_panel_elems, k % (width // size)
        return panel + _offset(
            along, k, self.is_k_major, width, self.leading_byte_offset, self.stride_byte_offset, size
        )


def compute_gmma_descriptor(
    tl_layout: Any, buffer: Any, transposed: bool, micro_size_k: int = 16, region: Any = None
) -> WGMMADescriptorParams:
    """For a matrix of M or N by K or, if `transposed`, of K by M or N. `region` is a slice of `buffer`."""
    box = arrays.region(buffer if region is None else region, "the operand of a wgmma")
    array, axes = box.array, copies.matrix_axes(box, "the operand of a wgmma")
    if not isinstance(tl_layout, Layout):
        raise CompileError(f"a descriptor needs the T.Layout of {array.name}, got {values.describe(tl_layout)}")
    width, offset_of = storage.unswizzled(tl_layout, array)
    size, (along, deep) = array.dtype.bits // 8, axes[::-1] if transposed else axes
    word, run, rows, depth = WORD // size, (width or WORD) // size, box.dims[along], box.dims[deep]
    start = [values.constant_of(index) or 0 for index in box.origin]

    def step(i: Any, k: Any) -> Any:
        return offset_of(*(at + {along: i, deep: k}.get(axis, 0) for axis, at in enumerate(start))) - offset_of(*start)

    if transposed:
        across, down = step(run, 0) // word * (rows > run), step(0, 8) // word * (depth > 8)
        leading, stride = (across, down) if width else (down, across)
    else:
        leading, stride = step(0, word) // word, step(8, 0) // word * (rows > 8)
    atom, panel = run if width else rows, step(0, run) if width and not transposed and depth > run else None
    origin = values.plain(tables.simplified(offset_of(*map(Value, box.origin)) * size))
    mode = SwizzleMode(storage.SWIZZLES.index(width))
    made = WGMMADescriptorParams(
        mode, leading, stride, atom, max(atom // micro_size_k, 1), size, not transposed, origin, panel
    )
    at = np.indices((rows, depth), sparse=True)
    if np.any(made.offset(*at) != step(*at)):
        raise CompileError(f"no descriptor gives {box!r} this layout", hint="use T.make_swizzled_layout")
    return made

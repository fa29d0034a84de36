"""Finds the copies between a tensor and shared memory that TMA can make, and cuts them into its boxes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tl2triton.backends.gluon.sites import extents_of, values_at
from tl2triton.ir import build, dtypes
from tl2triton.ir.algebra import Scope, is_power_of_two
from tl2triton.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, DType
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Parallel, Stmt, Store
from tl2triton.passes.analysis.rewriting import inlined
from tl2triton.passes.context import Context

_SHARED_ALIGNMENT = 128
_ALIGNMENT, _MAX_RANK, _MAX_SIDE, _MAX_PIECES = 16, 5, 256, 32
_FAR = 1 << 30
"""A coordinate has 32 bits. One that is further out of range than this is held here."""


@dataclass(frozen=True)
class TensorMap:
    """A tensor without the dimensions of one element, and the box that one instruction moves."""

    tensor: Buffer
    dtype: DType
    dimensions: tuple[int, ...]
    block: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True, eq=False)
class Box:
    map: TensorMap
    buffer: Buffer
    """The end that is in shared memory."""
    kind: str
    """"load", "store" or "add"."""
    pieces: tuple[tuple[int, ...], ...]
    """The iteration at the corner of each instruction's box."""

    @property
    def nbytes(self) -> int:
        return len(self.pieces) * math.prod(self.map.block) * self.map.dtype.bits // 8


def panel_bytes(buffer: Buffer) -> int:
    """The widest of the hardware's swizzles that a buffer can have, or 0."""
    dims = buffer.dims
    if len(dims) < 2 or dims[-2] % 8:
        return 0
    return next((width for width in (128, 64, 32) if dims[-1] * buffer.dtype.bits % (8 * width) == 0), 0)


def ends_of(loop: Stmt) -> tuple[str, Load, Load] | None:
    """For a loop that only moves elements: the kind of copy, and its element of shared and of global memory."""
    if not isinstance(loop, Parallel) or len(loop.body) != 1 or not isinstance(stmt := loop.body[0], Store | Atomic):
        return None
    value = stmt.value
    if isinstance(stmt, Atomic):
        if stmt.op != "add" or stmt.is_ordered or value.dtype not in (FLOAT16, BFLOAT16, FLOAT32):
            return None
    elif isinstance(value, Op) and value.name == "reinterpret":
        value = value.args[0]
    if not isinstance(value, Load) or value.dtype is BOOL:
        return None
    spaces = stmt.target.buffer.space, value.buffer.space
    if spaces == (Space.GLOBAL, Space.SHARED):
        return "add" if isinstance(stmt, Atomic) else "store", value, stmt.target
    return ("load", stmt.target, value) if spaces == (Space.SHARED, Space.GLOBAL) and isinstance(stmt, Store) else None


def coordinate(index: Expr) -> Expr:
    if index.dtype is INT32 or index.dtype.bits < 32:
        return build.cast(index, INT32)
    index = build.binary("min", index, build.const(_FAR, index.dtype))
    return build.cast(build.binary("max", index, -_FAR) if index.dtype.lowest else index, INT32)


def find_box(loop: Stmt, kernel: Kernel, scope: Scope, context: Context) -> Box | None:
    """A store's box must not start before its tensor, which is left to the caller."""
    if not context.facts.target.has_tma or not (ends := ends_of(loop)):
        return None
    assert isinstance(loop, Parallel)
    kind, near, far = ends
    tensor, extents = far.buffer, extents_of(loop)
    if not (near.indices and far.indices and all(extents)) or (kind == "load" and kernel.safe_value(tensor)):
        return None
    values = dict(zip(loop.axes, np.indices(extents).reshape(len(extents), -1), strict=True))
    here, there = _split(near, values, scope), _split(far, values, scope)
    if not (here and there):
        return None
    kept = [
        n for n, extent in enumerate(tensor.shape[:-1]) if build.as_int(extent) != 1 or _moves(far.indices[n], scope)
    ]
    dimensions = (*kept, len(tensor.shape) - 1)
    if not _can_describe(far, dimensions, there[0][-1], kind, scope, context):
        return None
    if not (found := _cut(near.buffer, *here, there[1][list(dimensions)], scope)):
        return None
    block, corners = found
    dtype = tensor.dtype if kind == "add" else dtypes.integer(tensor.dtype.bits)
    pieces = tuple(tuple(int(values[axis][corner]) for axis in loop.axes) for corner in corners)
    return Box(TensorMap(tensor, dtype, dimensions, block, panel_bytes(near.buffer)), near.buffer, kind, pieces)


def _moves(index: Expr, scope: Scope) -> bool:
    return scope.bounds(index) != (0, 0)


def _split(element: Load, values: dict[Var, np.ndarray], scope: Scope) -> tuple[list[Linear], np.ndarray] | None:
    """Each index as what all iterations share, and a number for each iteration."""
    fixed, moving = [], []
    for index in element.indices:
        form = scope.expanded(scope.linear(inlined(index, scope)))
        own, rest = form.partition(lambda atom: not atom.variables.isdisjoint(values))
        if (column := values_at(own.expr(), dict(values))) is None:
            return None
        fixed.append(rest)
        moving.append(np.broadcast_to(column, next(iter(values.values())).shape))
    return fixed, np.array(moving, np.int64)


def _can_describe(
    element: Load, dimensions: tuple[int, ...], origin: Linear, kind: str, scope: Scope, context: Context
) -> bool:
    tensor, strides = element.buffer, build.strides_of(element.buffer)
    if tensor.root.name in context.facts.unaligned or context.facts.wide or len(dimensions) > _MAX_RANK:
        return False
    if any(not 0 < (build.as_int(extent) or 1) <= _FAR or build.as_int(extent) == 0 for extent in tensor.shape):
        return False
    for n in dimensions:
        is_short = build.as_int(tensor.shape[n]) or (tensor.strides is None and n < len(tensor.shape) - 1)
        if element.indices[n].dtype is not INT32 and element.indices[n].dtype.bits >= 32 and not is_short:
            return False
    step, outer = _ALIGNMENT * 8 // tensor.dtype.bits, [strides[n] for n in dimensions[:-1]]
    sizes = [*outer, *tensor.shape[-1:] * (kind != "load")]
    is_aligned = not any(scope.divisor(size) % step for size in sizes) and scope.divisor_of(origin) % step == 0
    is_positive = all(build.as_int(stride) is None or (build.as_int(stride) or 0) > 0 for stride in outer)
    return build.as_int(strides[-1]) == 1 and is_aligned and is_positive


def _cut(
    buffer: Buffer, origin: list[Linear], near: np.ndarray, far: np.ndarray, scope: Scope
) -> tuple[tuple[int, ...], np.ndarray] | None:
    """The largest box whose copies fill runs of a buffer's memory, and the iteration that starts each."""
    size, dims, swizzle = buffer.dtype.bits // 8, list(buffer.dims), panel_bytes(buffer)
    strides = [math.prod(dims[n + 1 :]) for n in range(len(dims))]
    width, alignment = swizzle // size, max(8 * swizzle, _SHARED_ALIGNMENT) // size
    if swizzle:
        if scope.divisor_of(origin[-1]) % width:
            return None
        strides[-2:] = width, dims[-2]
        place = np.tensordot(strides[:-1], near[:-1], 1) + near[-1] // width * width * dims[-2] + near[-1] % width
    else:
        place = np.tensordot(strides, near, 1)
    if any(scope.divisor_of(form) * stride % alignment for form, stride in zip(origin, strides, strict=True)):
        return None
    order = np.argsort(place, kind="stable")
    place, far, count = place[order], far[:, order], len(order) & -len(order)
    while count * size >= _ALIGNMENT and len(order) <= count * _MAX_PIECES:
        runs, boxes = place.reshape(-1, count), far.reshape(len(far), -1, count)
        block = tuple(int(side) + 1 for side in boxes[:, 0, -1] - boxes[:, 0, 0])
        is_legal = all(0 < side <= _MAX_SIDE and is_power_of_two(side) for side in block) and math.prod(block) == count
        if (
            is_legal
            and (block[-1] == width and count >= alignment if swizzle else block[-1] * size >= _ALIGNMENT)
            and not (runs[:, 0] % alignment).any()
            and len(np.unique(runs[:, 0])) == len(runs)
            and (runs - runs[:, :1] == np.arange(count)).all()
            and (boxes - boxes[..., :1] == np.indices(block).reshape(len(block), 1, -1)).all()
            and not (boxes[-1, :, 0] * size % _ALIGNMENT).any()
        ):
            return block, order[::count]
        count //= 2
    return None

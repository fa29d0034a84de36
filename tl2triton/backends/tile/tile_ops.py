"""Matmuls, reductions, scans and calls on whole tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tl2triton.backends.emit import scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Axis, Tensor
from tl2triton.backends.tile.triton_workarounds.accumulators import can_sum_halves
from tl2triton.errors import UnsupportedError
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import build, dtypes
from tl2triton.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from tl2triton.ir.stmt import Gemm, Reduce, Scan, Tile, TileCall
from tl2triton.lir.nodes import Combiner, Value


def _enter(builder: Builder, tile: Tile) -> dict[int, Axis]:
    """Runs over a tile; gives its axes by position, leaving out those of extent 1."""
    builder.enter_axes(builder.new_axes(dict(zip(tile.axes, tile.extents, strict=True))))
    return {position: builder.axes[var] for position, var in enumerate(tile.axes) if var in builder.axes}


def _read(builder: Builder, tile: Tile, like: Sequence[Axis] = ()) -> Tensor:
    """A tile's value, with an axis for each of its own; `like` gives the axes to use."""
    axes = _enter(builder, tile)
    value = tn.broadcast(builder.evaluate(tile.element), list(axes.values()))
    # Operations put axes in order of creation, so all are made anew beside the unit ones.
    own = (axes.get(position) or Axis.plain(1) for position in range(len(tile.axes)))
    return _with_axes(value, like or [Axis(axis.size, axis.extent, axis.indices) for axis in own])


def _with_axes(tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The same elements under other axes, which may add or drop unit ones."""
    if tensor.axes and axes:
        return tn.reshaped(tensor, axes)
    return tn.broadcast(tensor, axes) if axes else scalars.reduction("max", tensor, tensor.axes)


def _write(builder: Builder, tile: Tile, value: Tensor) -> None:
    builder.store(tile.target, _with_axes(value, list(_enter(builder, tile).values())))


def _neutral(tensor: Tensor, axis: Axis, combiner: str) -> Tensor:
    """The tensor with the combiner's identity in the padding of one axis."""
    if tensor.zero_padded and combiner in ("add", "or", "xor"):
        return tensor
    return tn.where(tn.padding_masks([axis]), tensor, scalars.identity(combiner, tensor.dtype))


def reduce(builder: Builder, stmt: Reduce) -> None:
    source = _read(builder, stmt.source)
    axis, dtype = source.axes[stmt.axis], source.dtype
    propagate = stmt.propagate_nan and dtype.is_float
    source = tn.converted(source, scalars.working_type(dtype)) if dtype.is_float else source
    result = scalars.reduction(stmt.op, _neutral(source, axis, stmt.op), [axis], propagate)
    result = _with_axes(tn.converted(result, dtype), list(_enter(builder, stmt.target).values()))
    skips_nan = stmt.op in ("max", "min") and dtype.is_float and not propagate
    is_in_padding = axis.extent < axis.size and stmt.start is build.identity(stmt.op, dtype)
    if skips_nan and not is_in_padding and (stmt.clear or stmt.start is build.const(0, dtype)):
        # A row of nothing but NaN gives the starting value.
        result = scalars.combine(stmt.op, result, builder.evaluate(stmt.start))
    if not stmt.clear:
        old = builder.evaluate(stmt.target.target)
        result = (
            tn.apply(f"combine_{stmt.op}_nan", dtype, old, result)
            if propagate
            else scalars.combine(stmt.op, old, result)
        )
    builder.store(stmt.target.target, result)


def scan(builder: Builder, stmt: Scan) -> None:
    source = _read(builder, stmt.source)
    wide = tn.converted(source, scalars.working_type(source.dtype))
    wide = _neutral(wide, wide.axes[stmt.axis], stmt.op) if stmt.reverse else wide
    if stmt.op == "add":
        value = tn.make("scan_add", wide.dtype, wide.axes, wide.value, stmt.axis, reverse=stmt.reverse or None)
    else:
        combiner = Combiner(f"combine_{stmt.op}")
        value = tn.make("scan", wide.dtype, wide.axes, wide.value, stmt.axis, combiner, reverse=stmt.reverse or None)
    _write(builder, stmt.target, tn.converted(value, source.dtype))


def tile_call(builder: Builder, stmt: TileCall) -> None:
    args: list[Value] = []
    for arg in stmt.args:
        if isinstance(arg, Tile):
            tile = _read(builder, arg)
            args.append(tn.where(tn.padding_masks(tile.axes), tile, scalars.identity("add", tile.dtype)).value)
        else:
            args.append(builder.evaluate(arg).value)
    axes = _enter(builder, stmt.target)
    full = tuple(axes.get(position) or Axis.plain(1) for position in range(len(stmt.target.axes)))
    result = scalars.user_call(stmt.function, stmt.target.element.dtype, full, args)
    builder.store(stmt.target.target, _with_axes(result, list(axes.values())))


def _operand_type(a: DType, b: DType) -> DType:
    if a is not b and a.is_float and b.is_float and max(a.bits, b.bits) <= 16:
        return (
            FLOAT32
            if dtypes.BFLOAT16 in (a, b) and FLOAT16 in (a, b)
            else max((FLOAT16, a, b), key=lambda t: (t.bits, t is not FLOAT16))
        )
    dtype = dtypes.promote(a, b)
    if not dtype.is_float and dtype not in (INT8, UINT8):
        raise UnsupportedError(f"T.gemm has no product of {a} and {b}", hint="use int8, uint8 or a float type")
    return dtype


def _deepened(operand: Tensor, inner: Axis, deep: Axis) -> Tensor:
    """An operand with zeros in the padding of its inner axis, lengthened with more to `deep`."""
    operand = _neutral(operand, inner, "add")
    if deep is inner:
        return operand
    copies = Axis.plain(deep.size // inner.size)
    first = tn.infix("==", tn.indices(copies), tn.constant(0, INT32), BOOL)
    longer = tn.where([first], operand, scalars.identity("add", operand.dtype))
    return tn.merged(
        longer,
        {(deep if axis is inner else axis): [copies, inner] if axis is inner else [axis] for axis in operand.axes},
    )


def gemm(builder: Builder, stmt: Gemm) -> None:
    a = _read(builder, stmt.a)
    rows, inner = a.axes
    b = _read(builder, stmt.b)
    columns = b.axes[1]
    b = replace(b, axes=(inner, columns))
    dtype = _operand_type(a.dtype, b.dtype)
    shortest = 32 if dtype.bits == 8 else 16
    deep = inner if inner.size >= shortest else Axis.plain(shortest)
    a, b = (_deepened(tn.converted(x, dtype) if dtype.is_float else x, inner, deep) for x in (a, b))
    result = stmt.c.element.dtype
    half = result is FLOAT16 and (dtype is FLOAT16 or dtype.bits == 8) and can_sum_halves(builder.context.facts.target)
    total = INT32 if dtype.is_integer else FLOAT64 if dtype is FLOAT64 else FLOAT16 if half else FLOAT32
    old = None if stmt.clear is build.TRUE else _read(builder, stmt.c, like=(rows, columns))
    if old and stmt.clear is not build.FALSE:
        old = tn.where([builder.evaluate(stmt.clear)], scalars.identity("add", result), old)
    inside = old is not None and (result is total or (result.is_float and total.is_float and result.bits < total.bits))
    # Portable code leaves the precision to Triton, whose default is tf32 on NVIDIA's GPUs. Most of AMD's refuse it.
    target = builder.context.facts.target
    precision = "tf32" if dtype is FLOAT32 and target.has_tf32 and target is not PORTABLE else None
    product = _dot(a, b, tn.converted(old, total) if old and inside else None, total, precision)
    product = tn.converted(product, result)
    _write(builder, stmt.c, scalars.combine("add", old, product) if old and not inside else product)


def _dot(a: Tensor, b: Tensor, old: Tensor | None, total: DType, precision: str | None = None) -> Tensor:
    if UINT8 in (a.dtype, b.dtype):
        return _unsigned_dot(a, b, old)
    operands = (a.value, b.value, *([old.value] if old else []))
    out_dtype = None if total is FLOAT32 else total
    return tn.make("dot", total, (a.axes[0], b.axes[1]), *operands, input_precision=precision, out_dtype=out_dtype)


def _unsigned_dot(a: Tensor, b: Tensor, old: Tensor | None) -> Tensor:
    """`tl.dot` takes no uint8, so each such operand is split into a signed part and a constant 128."""
    first = a.dtype is UINT8
    unsigned, other = (a, b) if first else (b, a)
    signed = tn.reinterpreted(scalars.combine("xor", unsigned, tn.constant(128, UINT8)), INT8)
    product = _dot(signed, b, old, INT32) if first else _dot(a, signed, old, INT32)
    sums = scalars.reduction("add", tn.converted(other, INT32), [a.axes[1]])
    return scalars.combine("add", product, scalars.combine("mul", sums, tn.constant(128, INT32)))

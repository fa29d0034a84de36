"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce as fold
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, flow, lazy, values
from tl2triton.frontend.arrays import Region
from tl2triton.frontend.builder import current
from tl2triton.frontend.values import Value
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, DType
from tl2triton.ir.expr import Expr, Space
from tl2triton.ir.stmt import Let, Reduce, Scan, Store
from tl2triton.language import copies, memory
from tl2triton.language.annotating import among, annotated
from tl2triton.language.products import tile_of

__all__ = [
    "all_of",
    "any_of",
    "cummax",
    "cumsum",
    "reduce",
    "reduce_absmax",
    "reduce_abssum",
    "reduce_bitand",
    "reduce_bitor",
    "reduce_bitxor",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
]

_COMBINERS = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}
_UNROLLED_TERMS = 16


def combiner(kind: Any, element: DType) -> str:
    """The IR's name for one of TileLang's kinds of reduction."""
    if kind not in _COMBINERS:
        raise CompileError(f"{kind!r} is not a kind of reduction", hint=f"use one of {', '.join(_COMBINERS)}")
    if kind.startswith("bit") and element.is_float:
        raise CompileError(f"a {kind} reduction needs integers, got {element}")
    name = _COMBINERS[kind]
    return {"add": "or", "max": "or", "min": "and"}.get(name, name) if element is BOOL else name


def _axis(region: Region, dim: Any, what: str) -> int:
    axis, rank = values.static(dim, f"the dim of {what}"), len(region.extents)
    if not -rank <= axis < rank:
        raise CompileError(f"{what} has dim={axis}, but {region!r} has {rank} dimension(s)")
    return axis % rank


def _operands(src: Any, dst: Any, what: str) -> tuple[Region, Region]:
    source = arrays.region(src, f"the source of {what}").settled()
    target = arrays.region(dst, f"the output of {what}").settled()
    if (source.space is Space.LOCAL) != (target.space is Space.LOCAL):
        hint = "use fragments for a block's tiles, or two locals for a thread's own values"
        raise CompileError(f"{what} cannot join {source.array.name} and {target.array.name}: one is a local", hint=hint)
    return source, target


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """Combines `buffer` along `dim` in the dtype of `out`. Unless `clear`, the old `out` is combined in too."""
    what = f"T.reduce_{reduce_type}"
    # TileLang has `nan_propagate` for the maxima and minima only; the others take their annotations in its place.
    if isinstance(nan_propagate, Mapping):
        nan_propagate, annotations = False, among(nan_propagate, annotations)
    obeys = ["nan_propagate"] if reduce_type in ("max", "min", "absmax") else []
    nan_propagate = bool(
        annotated(what, annotations, obeys, batch=batch, nan_propagate=nan_propagate).get("nan_propagate")
    )
    source, target = _operands(buffer, out, what)
    axis, element = _axis(source, dim, what), target.array.buffer.dtype
    op = combiner(str(reduce_type).removeprefix("abs"), element)
    kept = [other for other in source.long_axes if other != axis]
    if [source.dims[n] for n in kept] != [target.dims[n] for n in target.long_axes]:
        shape = source.dims[:axis] + source.dims[axis + 1 :]
        raise CompileError(f"{what} of {source!r} along dim {axis} has the shape {shape}, but the output is {target!r}")

    def term(node: Expr) -> Expr:
        node = build.cast(node, element)
        return build.cast(build.unary("abs", node), element) if reduce_type.startswith("abs") else node

    if source.space is Space.LOCAL or 0 in source.dims:
        with copies.each_element([source.extents[n] for n in kept], target) as at:
            total = target.at(at, target.long_axes)
            if clear and reduce_type == "absmax" and element.is_float:
                current().emit(Store(total, build.const(0, element), former=build.identity(op, element)))
            elif clear:
                values.store([total], build.identity(op, element))
            step = flow.open_nest(current(), [source.extents[axis]], "unroll")
            value = term(source.at([*at, *step], [*kept, axis]))
            combined = build.binary(op, total, value)
            if nan_propagate:
                is_nan = build.binary("or", build.unary("isnan", total), build.unary("isnan", value))
                combined = build.select(is_nan, build.add(total, value), combined)
            values.store([total], combined)
        return
    axes = sorted([*kept, axis])
    terms, totals = tile_of(source, axes, what), tile_of(target, target.long_axes, what)
    terms = replace(terms, element=term(terms.element))
    current().emit(Reduce(op, terms, totals, axes.index(axis), bool(clear), nan_propagate and element.is_float))


def _reduction(kind: str, doc: str) -> Any:
    def function(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate, annotations)

    function.__name__ = function.__qualname__ = f"reduce_{kind}"
    function.__doc__ = f"{doc} along `dim`; see `T.reduce`."
    return function


reduce_sum = _reduction("sum", "The sum")
reduce_max = _reduction("max", "The largest value, skipping NaN unless `nan_propagate`,")
reduce_min = _reduction("min", "The smallest value, skipping NaN unless `nan_propagate`,")
reduce_absmax = _reduction("absmax", "The largest magnitude")
reduce_bitand = _reduction("bitand", "The bitwise and")
reduce_bitor = _reduction("bitor", "The bitwise or")
reduce_bitxor = _reduction("bitxor", "The bitwise exclusive or")


def reduce_abssum(buffer: Any, out: Any, dim: int = -1, batch: int = 1, annotations: Any = None) -> None:
    """The sum of magnitudes along `dim`; see `T.reduce`."""
    reduce(buffer, out, "abssum", dim, batch=batch, annotations=annotations)


def _may_scan_in(element: DType, source: DType) -> bool:
    """TileLang scans in the source's type and converts the results. A wider float differs only by less rounding."""
    return source in (element, BOOL) or (source.is_float and element.is_float and element.bits > source.bits)


def _scan(kind: str, src: Any, dst: Any, dim: Any, reverse: bool, annotations: Any) -> None:
    what = f"T.cum{kind}"
    annotated(what, annotations)
    source, target = _operands(src, src if dst is None else dst, what)
    axis, element = _axis(source, dim, what), target.array.buffer.dtype
    if source.space is Space.LOCAL or element is BOOL:
        raise CompileError(f"{what} needs numbers in a shared buffer or a fragment, got {source!r}")
    if [source.dims[n] for n in source.long_axes] != [target.dims[n] for n in target.long_axes]:
        raise CompileError(f"{what} needs equal shapes, got {source!r} and {target!r}")
    if source.dims[axis] == 1 or 0 in source.dims:
        return copies.copy(source, target)
    if not _may_scan_in(element, source.array.buffer.dtype):
        own = memory.alloc_fragment(source.dims, source.dtype)
        current().christen(own.buffer, "running")
        _scan(kind, source, own, axis, reverse, None)
        return copies.copy(own, target)
    terms, totals = (tile_of(box, box.long_axes, what) for box in (source, target))
    terms = replace(terms, element=build.cast(terms.element, element))
    current().emit(Scan(combiner(kind, element), terms, totals, source.long_axes.index(axis), bool(reverse)))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """The inclusive running sum along `dim`, in place unless `dst` is given."""
    _scan("sum", src, dst, dim, reverse, annotations)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """The inclusive running maximum along `dim`, in place unless `dst` is given."""
    _scan("max", src, dst, dim, reverse, annotations)


def _logical(op: str, buffer: Any, what: str) -> Value:
    region, builder = arrays.region(buffer, f"the operand of {what}"), current()
    neutral: Expr = build.identity(op, BOOL)
    count = values.constant_of(fold(build.mul, region.extents, arrays.ONE))  # type: ignore[arg-type]
    if count is not None and count <= _UNROLLED_TERMS:
        terms = (build.cast(element, BOOL) for element in (region.elements() if count else ()))
        return Value(fold(lambda a, b: build.binary(op, a, b), terms, neutral))
    with lazy.effect("found", BOOL) as result:
        total, axes = build.load(builder.local("found", BOOL), ()), region.long_axes
        values.store([total], neutral)
        with builder.nested():
            at = flow.open_nest(builder, [region.extents[axis] for axis in axes], "vectorized")
            values.store([total], build.binary(op, total, build.cast(region.at(at, axes), BOOL)))
        builder.emit(Let(result, total))
    return Value(result)


def any_of(buffer: Any) -> Value:
    """Whether any element of a buffer or a slice is non-zero."""
    return _logical("or", buffer, "T.any_of")


def all_of(buffer: Any) -> Value:
    """Whether every element of a buffer or a slice is non-zero."""
    return _logical("and", buffer, "T.all_of")

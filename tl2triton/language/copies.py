"""Copies and fills, each written out as the loop that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, flow, values
from tl2triton.frontend.arrays import Region
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Stmt, Store
from tl2triton.language.annotating import annotated, warn
from tl2triton.language.barriers import arrive
from tl2triton.language.layout import owner_rule

__all__ = ["async_copy", "c2d_im2col", "clear", "copy", "fill", "im2col", "transpose"]

Write = Callable[[Load, Expr], Stmt]

_UNITS: dict[Any, str] = {"sync": "threads", "cp_async": "cp_async", "tma": "tma"}
_PRIVACY = {Space.GLOBAL: 0, Space.POINTER: 0, Space.SHARED: 1, Space.BARRIER: 1, Space.FRAGMENT: 2, Space.LOCAL: 2}


def _names_own_parts(*regions: Region) -> bool:
    """Whether the threads that come here name different parts of tensors and shared buffers."""
    builder = current()
    if builder.in_parallel or any(region.space in (Space.FRAGMENT, Space.LOCAL) for region in regions):
        return False
    return any(builder.differs_by_thread(node) for region in regions for node in (*region.origin, *region.extents))


@contextmanager
def each_element(
    extents: Sequence[Expr], *regions: Region, layout: Any = None, own: bool = False
) -> Iterator[list[Var]]:
    """Opens a loop over `extents`: the block's, or each thread's if `own` or if one of `regions` is a local."""
    builder = current()
    with builder.nested():
        if own or any(region.space is Space.LOCAL for region in regions):
            yield flow.open_nest(builder, extents, "vectorized")
        elif extents:
            yield flow.open_parallel(builder, extents, owner_rule(layout, len(extents)))
        else:
            flow.open_parallel(builder, [arrays.ONE])
            yield []


def read(region: Region, offsets: Sequence[Expr], axes: Sequence[int]) -> Expr:
    """An element of a region, or 0 where it is outside the buffer."""
    element = region.at(offsets, axes)
    inside = region.array.contains(region.indices(offsets, axes), axes)
    return build.select(inside, element, build.const(0, element.dtype))


def write(region: Region, offsets: Sequence[Expr], axes: Sequence[int], value: Any, how: Write = Store) -> None:
    """Writes an element of a region, unless it is outside the buffer. The caller closes the guard."""
    builder, target = current(), region.at(offsets, axes)
    builder.guard(region.array.contains(region.indices(offsets, axes), axes))
    builder.emit(how(target, *values.converted(value, target.dtype)))


def _is_point(region: Region) -> bool:
    return not any(region.sliced[: region.array.rank]) and not region.is_whole


def _spanning(point: Region, other: Region) -> Region:
    """An origin with the other operand's extents on its trailing axes."""
    rank, extents = len(point.extents), list(other.extents)
    while len(extents) > rank and arrays.ONE in extents:
        extents.remove(arrays.ONE)
    if len(extents) > rank:
        raise CompileError(f"{point.array.name} has {rank} dimension(s), too few for {other!r}")
    return replace(point, extents=(*[arrays.ONE] * (rank - len(extents)), *extents))


def _narrowed(region: Region, tile: Region) -> Region:
    """Makes 1 of each run-time extent that faces an extent of 1 in the tile."""
    facing = (*[None] * len(region.extents), *tile.extents)[-len(region.extents) :]
    pairs = zip(region.extents, facing, strict=True)
    return replace(region, extents=tuple(b if b is arrays.ONE and build.as_int(a) is None else a for a, b in pairs))


def _paired(source: Region, target: Region, what: str) -> tuple[Region, Region, list[Expr]]:
    """The two regions with equally many long axes, and the extents of the loop, which the more private one gives."""
    mismatch = f"{what} cannot pair {source!r} with {target!r}"
    if source.is_whole and target.is_whole:
        a, b = ([box.extents[axis] for axis in box.long_axes] for box in (source, target))
        if len(a) != len(b) or any(values.constant_of(build.sub(x, y)) for x, y in zip(a, b, strict=True)):
            raise CompileError(f"{mismatch}: whole buffers need equal shapes", hint="slice one, or give its origin")
    if _is_point(source) != _is_point(target):
        source, target = (
            (_spanning(source, target), target) if _is_point(source) else (source, _spanning(target, source))
        )
    source_leads = _PRIVACY[source.space] >= _PRIVACY[target.space]
    if len(source.long_axes) != len(target.long_axes):
        source, target = (source, _narrowed(target, source)) if source_leads else (_narrowed(source, target), target)
    if len(source.long_axes) != len(target.long_axes):
        hint = "axes of extent 1 are dropped and the others pair in order; nothing is broadcast or flattened"
        raise CompileError(mismatch, hint=hint)
    leader = source if source_leads else target
    extents = [leader.extents[axis] for axis in leader.long_axes]
    for axis, extent in zip(source.long_axes, extents, strict=True):
        if current().scope.proves(build.binary("lt", extent, source.extents[axis])):
            raise CompileError(f"{mismatch}: the source has {show(source.extents[axis])} elements for {show(extent)}")
    _report_overrun(target if source_leads else source, extents, what, "writes" if source_leads else "reads")
    return source, target, extents


def _report_overrun(follower: Region, extents: Sequence[Expr], what: str, verb: str) -> None:
    """The side that does not lead gives only its origin, so the copy may pass the end of its slice."""
    builder = current()
    for axis, extent in zip(follower.long_axes, extents, strict=True):
        own = follower.extents[axis]
        fits = build.binary("le", extent, own)
        ends_the_buffer = build.binary("ge", build.add(follower.origin[axis], own), follower.array.extents[axis])
        if own is extent or builder.scope.proves(fits) or builder.scope.proves(ends_the_buffer):
            continue
        subject = f"{what} {verb} {show(extent)} elements along axis {axis} of {follower!r}"
        reason = "as in TileLang, the other operand gives the extents; slice that one too"
        report = warn if builder.scope.proves(build.unary("not", fits)) else builder.note
        report(subject, "the end of the slice is ignored", reason)


def transfer(
    src: Any, dst: Any, what: str, how: Write = Store, layout: Any = None, once: bool = False, group: int | None = None
) -> None:
    """Writes each element of `src` to its place in `dst`; with `once`, not once for each thread that has a `src`.

    Where threads name different regions, the first of each `group` of threads copies the whole of its own.
    """
    source = arrays.region(src, f"the source of {what}").settled()
    target = arrays.region(dst, f"the destination of {what}").settled()
    if source.dtype.lanes != target.dtype.lanes:
        raise CompileError(f"{what} cannot convert {source.dtype} to {target.dtype}", hint="take a T.view of one")
    if _is_point(source) and _is_point(target):
        for element, place in zip(source.elements(), target.elements(), strict=True):
            current().emit(how(place, build.cast(element, place.dtype)))
        return
    source, target, extents = _paired(source, target, what)
    builder, own = current(), group is not None and layout is None and _names_own_parts(source, target)
    with builder.nested():
        if own and group:
            builder.guard(build.binary("eq", build.binary("floormod", builder.launched().kernel.thread, group), 0))
        with each_element(extents, target if once else source, target, layout=layout, own=own) as at:
            write(target, at, target.long_axes, read(source, at, source.long_axes), how)


@contextmanager
def carried_by(unit: Any, **fields: Any) -> Iterator[None]:
    """Records the unit that carries out the copy written inside, if one is named; see `ir.schedule.Copy`."""
    with current().nested():
        if unit:
            current().open_statement("branch", Copy(unit, (), **fields))
        yield


def copy(
    src: Any,
    dst: Any,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    *,
    prefer_instruction: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copies a buffer or a slice, converting its elements. A single index is the origin of the other side's shape."""
    keywords: dict[str, Any] = {"coalesced_width": coalesced_width, "eviction_policy": eviction_policy}
    keywords |= {"disable_tma": disable_tma, "prefer_instruction": prefer_instruction}
    obeys = ("disable_tma", "prefer_instruction", "barrier", "emit_arrive", "is_tma_copy")
    given = annotated("T.copy", annotations, obeys, **keywords)
    unit = _UNITS.get(given.get("prefer_instruction"), "threads" if given.get("disable_tma") else None)
    with carried_by(unit, awaited=True):
        transfer(src, dst, "T.copy", layout=loop_layout, group=1)
    if "barrier" in given and given.get("emit_arrive", not given.get("is_tma_copy")):
        arrive(given["barrier"], elected=True)


def async_copy(
    src: Any,
    dst: Any,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    *,
    prefer_instruction: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """T.copy as one cp.async group, for a program that waits for it by itself."""
    keywords: dict[str, Any] = {"coalesced_width": coalesced_width, "eviction_policy": eviction_policy}
    annotated("T.async_copy", annotations, disable_tma=disable_tma, prefer_instruction=prefer_instruction, **keywords)
    with carried_by("cp_async"):
        transfer(src, dst, "T.copy", layout=loop_layout, group=1)


def fill(buffer: Any, value: Any, annotations: Any = None) -> None:
    """Sets every element of a buffer or a slice."""
    annotated("T.fill", annotations)
    target = arrays.region(buffer, "the operand of T.fill").settled()
    axes, element = target.long_axes, target.array.buffer.dtype
    (node,) = values.broadcast(values.converted(value, element), 1)
    node = current().settled(node)
    with each_element([target.extents[axis] for axis in axes], target, own=_names_own_parts(target)) as at:
        write(target, at, axes, node)


def clear(buffer: Any, annotations: Any = None) -> None:
    """Sets every element of a buffer or a slice to 0."""
    fill(buffer, 0, annotations)


def matrix_axes(region: Region, what: str) -> list[int]:
    """The two axes of a region that are a matrix's rows and columns."""
    rank, long = len(region.extents), region.long_axes
    if rank < 2 or len(long) > 2 or _is_point(region):
        raise CompileError(f"{what} must be a matrix, got {region!r}", hint="its other axes must have extent 1")
    spare = [axis for axis in reversed(range(rank)) if axis not in long]
    return sorted([*long, *spare[: 2 - len(long)]])


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """Copies `src` to `dst` with the last two axes exchanged."""
    annotated("T.transpose", annotations)
    source, target = (arrays.region(box, "an operand of T.transpose").settled() for box in (src, dst))
    outer, inner = (
        matrix_axes(box, "an operand of T.transpose") if len(box.long_axes) <= 2 else box.long_axes
        for box in (source, target)
    )
    inner = [*inner[:-2], inner[-1], inner[-2]]
    if [source.dims[axis] for axis in outer] != [target.dims[axis] for axis in inner]:
        raise CompileError(f"T.transpose cannot write {source!r} to {target!r}: the shapes are not transposes")
    with each_element([source.extents[axis] for axis in outer], source, target) as at:
        write(target, at, inner, read(source, at, outer))


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Loads tile (`nhw_step`, `c_step`) of the patch matrix of an NHWC image, for a square convolution."""
    given = annotated("T.im2col", annotations, ("barrier", "emit_arrive"), eviction_policy=eviction_policy)
    image, target = arrays.array(img, "the image of T.im2col"), arrays.region(col, "the tile of T.im2col").settled()
    if image.rank != 4 or image.buffer.space is not Space.GLOBAL:
        raise CompileError(f"the image of T.im2col must be a tensor of shape (N, H, W, C), got {image.whole()!r}")
    axes = matrix_axes(target, "the tile of T.im2col")
    rows, columns = (target.dims[axis] for axis in axes)
    _, height, width, channels = image.shape
    down, across = ((size + 2 * pad - (kernel - 1) * dilation - 1) // stride + 1 for size in (height, width))
    with each_element([target.extents[axis] for axis in axes], target) as at:
        pixel, tap = nhw_step * rows + values.Value(at[0]), c_step * columns + values.Value(at[1])
        y = pixel % (down * across) // across * stride + tap // (kernel * channels) * dilation - pad
        x = pixel % across * stride + tap // channels % kernel * dilation - pad
        indices = (pixel // (down * across), y, x, tap % channels)
        write(target, at, axes, image.element([values.integer(index, "an index of T.im2col") for index in indices]))
    if "barrier" in given and given.get("emit_arrive"):
        arrive(given["barrier"], elected=True)


c2d_im2col = im2col

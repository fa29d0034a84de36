"""Shuffles, votes and reductions across threads, as operations on the thread axis."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.backends.emit import scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Axis, Tensor
from tl2triton.ir.algebra import is_power_of_two
from tl2triton.ir.dtypes import BOOL, INT32, UINT32
from tl2triton.ir.stmt import Collective

_WARP = 32


def collective(builder: Builder, stmt: Collective) -> Tensor:
    value, threads = builder.evaluate(stmt.value), builder.axes.get(builder.kernel.thread)
    if threads is None:
        return tn.constant(1, UINT32) if stmt.op == "match" else value
    if stmt.op == "shuffle":
        assert stmt.lane is not None
        return _shuffle(value, tn.converted(builder.evaluate(stmt.lane), INT32), threads) if value.axes else value
    masks = builder.running([threads]) + tn.padding_masks([threads])
    if stmt.op == "match":
        return _match(value, masks, threads)
    value = tn.broadcast(tn.where(masks, value, scalars.identity(stmt.op, value.dtype)), [threads])
    if stmt.stride == 1 and stmt.group >= threads.extent:
        return scalars.reduction(stmt.op, value, [threads])
    if not (is_power_of_two(stmt.stride) and is_power_of_two(stmt.group)):
        return _reduce_by_pairs(stmt, value, threads)
    group = min(stmt.group, threads.size // stmt.stride)
    sizes = threads.size // (group * stmt.stride), group, stmt.stride
    digits = threads.digits(sizes if stmt.stride > 1 else sizes[:2])
    return tn.merged(scalars.reduction(stmt.op, tn.split(value, {threads: digits}), [digits[1]]), {threads: digits})


def _by_warp(threads: Axis) -> dict[Axis, list[Axis]]:
    return {threads: threads.digits([threads.size // _WARP, _WARP]) if threads.size > _WARP else [threads]}


def _shuffle(value: Tensor, lane: Tensor, threads: Axis) -> Tensor:
    digits = _by_warp(threads)
    lane = scalars.combine("and", tn.broadcast(lane, [threads]), tn.constant(digits[threads][-1].size - 1, INT32))
    source = tn.split(tn.as_bits(value) if value.dtype.bits == 8 else value, digits)
    moved = tn.make(
        "gather", source.dtype, source.axes, source.value, tn.split(lane, digits).value, len(source.axes) - 1
    )
    return tn.reinterpreted(tn.merged(moved, digits), value.dtype)


def _match(value: Tensor, masks: list[Tensor], threads: Axis) -> Tensor:
    digits = _by_warp(threads)
    other = Axis.plain(digits[threads][-1].size)

    def of_other(tensor: Tensor) -> Tensor:
        tensor = tn.split(tn.broadcast(tensor, [threads]), digits)
        return replace(tensor, axes=(*tensor.axes[:-1], other))

    bits = tn.as_bits(value)
    equal = tn.infix("==", tn.split(tn.broadcast(bits, [threads]), digits), of_other(bits), BOOL)
    bit = scalars.combine("shl", tn.constant(1, UINT32), tn.converted(tn.indices(other), UINT32))
    chosen = tn.where([equal, *map(of_other, masks)], bit, tn.constant(0, UINT32))
    return tn.merged(scalars.reduction("add", chosen, [other]), digits)


def _reduce_by_pairs(stmt: Collective, value: Tensor, threads: Axis) -> Tensor:
    """For groups that no reshape lines up: each thread looks at every other."""
    other = Axis.plain(threads.size)

    def agree(spelling: str, n: int) -> Tensor:
        mine, theirs = (tn.infix(spelling, tn.indices(axis), tn.constant(n, INT32)) for axis in (threads, other))
        return tn.infix("==", mine, theirs, BOOL)

    same_group = [agree("%", stmt.stride), agree("//", stmt.stride * stmt.group)]
    theirs = tn.where(same_group, replace(value, axes=(other,)), scalars.identity(stmt.op, value.dtype))
    return scalars.reduction(stmt.op, theirs, [other])

"""The statements that hold no others and never block: stores, atomics, tile operations and collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tl2triton.errors import SanitizerError
from tl2triton.ir.dtypes import UINT32
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.intrinsics import WARP
from tl2triton.ir.printing import Line
from tl2triton.ir.stmt import (
    Assert,
    Assume,
    Atomic,
    Collective,
    Fence,
    Gemm,
    Intrinsic,
    Let,
    Reduce,
    Scan,
    Store,
    Tile,
    TileCall,
)
from tl2triton.reference import scalars
from tl2triton.reference.intrinsics import intrinsic
from tl2triton.reference.lanes import Lanes, turns
from tl2triton.reference.machine import Machine
from tl2triton.reference.monitor import cite
from tl2triton.reference.scalars import Array


def spread(lanes: Lanes, axes: Sequence[Var], extents: Sequence[int], origin: Array | None = None) -> Lanes:
    """One lane for each point of a box, in row-major order. By default the points go to `lanes` round robin."""
    count = math.prod(extents)
    points = lanes.take(np.arange(count) % lanes.count if origin is None else origin)
    for axis, coordinate in zip(axes, np.indices(extents, np.int32).reshape(len(axes), count), strict=True):
        points.values[axis] = np.resize(coordinate, points.count).astype(axis.dtype.numpy)
    return points


def _let(machine: Machine, stmt: Let, lanes: Lanes) -> None:
    lanes.values[stmt.var] = machine.value(stmt.value, lanes)


def _store(machine: Machine, stmt: Store, lanes: Lanes) -> None:
    elements, _, lanes = machine.reach(stmt.target, lanes)
    if not lanes.count:
        return
    if stmt not in machine.launch.survey.accumulations:
        machine.store(elements, machine.value(stmt.value, lanes), lanes)
        return
    if stmt in machine.launch.survey.owned:
        machine.monitor.access("update", elements, lanes)
    else:
        machine.monitor.access("write", elements, lanes, machine.value(stmt.value, lanes))
    for turn in turns(lanes.each(elements.offsets)):
        held = elements[turn]
        held.write(machine.value(stmt.value, lanes.take(turn), {stmt.target: held.read()}))


def _send(machine: Machine, stmt: Atomic, rank: Expr, lanes: Lanes) -> None:
    for other, senders in machine.neighbours(stmt, rank, lanes):
        elements, _, senders = machine.reach(stmt.target, senders, other)
        if senders.count:
            machine.store(elements, machine.value(stmt.value, senders), senders)


def _atomic(machine: Machine, stmt: Atomic, lanes: Lanes) -> None:
    if stmt.block is not None:
        return _send(machine, stmt, stmt.block, lanes)
    dtype = stmt.target.dtype
    elements, inside, active = machine.reach(stmt.target, lanes)
    previous = np.zeros(active.count, dtype.numpy)
    if active.count:
        values = active.each(scalars.convert(machine.value(stmt.value, active), dtype))
        if stmt.result or stmt.order in ("acquire", "acq_rel"):
            machine.monitor.acquire(lanes.task.actor, stmt.target.buffer.root)
        stored = values if stmt.op == "store" else None
        machine.monitor.access("atomic read" if stmt.op == "load" else "update", elements, active, stored)
        machine.monitor.release(lanes.task.actor, stmt.target.buffer.root)
        for turn in turns(active.each(elements.offsets)):
            held = elements[turn]
            previous[turn] = held.read()
            if stmt.op in ("exchange", "store"):
                held.write(values[turn])
            elif stmt.op != "load":
                held.write(scalars.apply(stmt.op, dtype, previous[turn], values[turn]))
    if stmt.result:
        lanes.values[stmt.result] = np.zeros(lanes.count, dtype.numpy)
        lanes.values[stmt.result][lanes.each(inside)] = previous


def _read(machine: Machine, tile: Tile, lanes: Lanes) -> Array:
    points = spread(lanes, tile.axes, tile.extents)
    if not points.count:
        return np.zeros(tile.extents, tile.element.dtype.numpy)
    return points.each(machine.value(tile.element, points)).reshape(tile.extents)


def _write(machine: Machine, tile: Tile, values: Array, lanes: Lanes) -> None:
    elements, inside, points = machine.reach(tile.target, spread(lanes, tile.axes, tile.extents))
    if points.count:
        values = scalars.convert(np.ravel(values), tile.element.dtype)
        machine.store(elements, values if inside.all() else values[inside], points)


def _gemm(machine: Machine, stmt: Gemm, lanes: Lanes) -> None:
    # fp64 holds every sum of products of 8-bit integers exactly.
    a, b = (_read(machine, tile, lanes).astype(np.float64) for tile in (stmt.a, stmt.b))
    product = a @ b
    if not machine.value(stmt.clear, lanes)[0]:
        product += _read(machine, stmt.c, lanes).astype(np.float64)
    _write(machine, stmt.c, product if stmt.c.element.dtype.is_float else product.astype(np.int64), lanes)


def _reduce(machine: Machine, stmt: Reduce, lanes: Lanes) -> None:
    combine = scalars.combiner(stmt.op, stmt.propagate_nan)
    result = combine.reduce(scalars.exact(_read(machine, stmt.source, lanes)), stmt.axis, keepdims=True).ravel()
    if stmt.op in ("max", "min"):
        result = combine(result, scalars.exact(machine.value(stmt.start, lanes)))
    if not stmt.clear:
        result = combine(result, scalars.exact(_read(machine, stmt.target, lanes)).ravel().astype(result.dtype))
    _write(machine, stmt.target, result, lanes)


def _scan(machine: Machine, stmt: Scan, lanes: Lanes) -> None:
    flipped = (stmt.axis,) if stmt.reverse else ()
    source = np.flip(scalars.exact(_read(machine, stmt.source, lanes)), flipped)
    _write(machine, stmt.target, np.flip(scalars.combiner(stmt.op).accumulate(source, stmt.axis), flipped), lanes)


def _tile_call(machine: Machine, stmt: TileCall, lanes: Lanes) -> None:
    args = [
        _read(machine, arg, lanes) if isinstance(arg, Tile) else machine.value(arg, lanes)[:1].reshape(())
        for arg in stmt.args
    ]
    result = machine.call.call_triton(stmt.function, args, stmt.target.extents, stmt.target.element.dtype)
    _write(machine, stmt.target, result, lanes)


def _collective(machine: Machine, stmt: Collective, lanes: Lanes) -> None:
    threads, values = lanes.threads, lanes.each(machine.value(stmt.value, lanes))
    if stmt.op == "shuffle":
        assert stmt.lane is not None
        # What a lane that is not here offers is undefined; the reader gets its own value.
        lane_of = np.full(machine.launch.kernel.threads + WARP, -1)
        lane_of[threads] = np.arange(lanes.count)
        source = lane_of[threads // WARP * WARP + machine.integer(stmt.lane, lanes)]
        result = np.where(source >= 0, values[source], values)
    elif stmt.op == "match":
        bits, warps = scalars.bits_of(values), threads // WARP
        equal = (bits[:, None] == bits) & (warps[:, None] == warps)
        result = scalars.convert(equal @ (np.int64(1) << threads % WARP), UINT32)
    else:
        groups = threads // (stmt.stride * stmt.group) * stmt.stride + threads % stmt.stride
        wide = scalars.exact(values)
        result = np.empty_like(wide)
        for group in np.unique(groups):
            result[groups == group] = scalars.combiner(stmt.op).reduce(wide[groups == group], dtype=wide.dtype)
    lanes.values[stmt.result] = scalars.convert(result, stmt.result.dtype)


def _assert(machine: Machine, stmt: Assert, lanes: Lanes) -> None:
    if not machine.value(stmt.condition, lanes).all():
        raise SanitizerError(f"{cite(stmt.loc)}\n  assertion failed in block {lanes.task.block}: {stmt.text}")


def _assume(machine: Machine, stmt: Assume, lanes: Lanes) -> None:
    if not machine.value(stmt.condition, lanes).all():
        machine.monitor.broken(stmt)


def _print(machine: Machine, stmt: Line, lanes: Lanes) -> None:
    columns = (lanes.each(machine.value(value, lanes)).tolist() for value in stmt.values)
    machine.monitor.write("".join(f"{stmt.message % row}\n" for row in zip(*columns, strict=True)))


def _nothing(machine: Machine, stmt: Fence, lanes: Lanes) -> None:
    """Lanes in lockstep need no fence."""


OPERATIONS: dict[type, Callable[[Machine, Any, Lanes], None]] = {
    Let: _let,
    Store: _store,
    Atomic: _atomic,
    Gemm: _gemm,
    Reduce: _reduce,
    Scan: _scan,
    TileCall: _tile_call,
    Collective: _collective,
    Intrinsic: intrinsic,
    Assert: _assert,
    Assume: _assume,
    Line: _print,
    Fence: _nothing,
}

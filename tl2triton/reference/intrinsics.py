"""The tensor cores' instructions, worked out from the lanes' parts of their matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tl2triton.errors import SanitizerError, UnsupportedError
from tl2triton.ir.dtypes import INT32, DType
from tl2triton.ir.intrinsics import COLUMNS, WARP, LoadMatrices, Mma
from tl2triton.ir.stmt import Intrinsic
from tl2triton.reference import scalars
from tl2triton.reference.lanes import Lanes
from tl2triton.reference.machine import Machine
from tl2triton.reference.monitor import cite
from tl2triton.reference.scalars import Array

_LANES = np.arange(WARP)[:, None]


def intrinsic(machine: Machine, stmt: Intrinsic, lanes: Lanes) -> None:
    if not isinstance(stmt.op, Mma | LoadMatrices):
        raise UnsupportedError(f"the reference evaluator cannot run {stmt.op.name}, which is CUDA C")
    order = np.argsort(lanes.threads)
    threads = lanes.threads[order]
    if len(threads) % WARP or (threads != (threads[::WARP] // WARP * WARP + _LANES).T.ravel()).any():
        raise SanitizerError(f"{cite(stmt.loc)}\n  only some of a warp's lanes come to this instruction")
    args = [lanes.each(machine.value(arg, lanes))[order].reshape(-1, WARP) for arg in stmt.args]
    found = _product(stmt.op, args) if isinstance(stmt.op, Mma) else _matrices(stmt.op, np.stack(args, -1))
    for position, var in enumerate(stmt.outputs):
        lanes.values[var] = found[..., position].ravel()[np.argsort(order)]


def _matrices(op: LoadMatrices, rows: Array) -> Array:
    matrix, half = np.divmod(np.arange(2 * op.count), 2)
    lane, column = op.source(_LANES, matrix, half)
    return np.ascontiguousarray(rows.view(np.uint16)[:, lane, column]).view(rows.dtype)


def _elements(parts: Sequence[Array], dtype: DType) -> Array:
    held = np.stack(parts, -1)
    if dtype.bits < 8:
        held = np.stack((held & 15, held >> 4), -1).reshape(*held.shape[:-1], -1)
    return held.view(dtype.numpy).astype(np.float64)


def _product(op: Mma, args: list[Array]) -> Array:
    *carried, places = op.split(args)
    left, right, totals = map(_elements, carried, (op.left, op.right, op.total))
    warps = np.arange(len(left))[:, None, None]
    a, b = np.zeros((len(left), op.rows, op.depth)), np.zeros((len(left), op.depth, COLUMNS))
    row, column = op.of_left(_LANES, np.arange(left.shape[-1]))
    if op.selector is not None:
        holder, bit = op.place_of_kept(row // 8, column)
        place = (places[0][:, _LANES // 4 * 4 + holder] >> bit & 3).astype(np.int64)
        column = column * 2 + place // 2 if op.left.bits == 32 else column // 2 * 4 + place
    np.add.at(a, (warps, row, column), left)
    b[(warps, *op.of_right(_LANES, np.arange(right.shape[-1])))] = right
    totals += (a @ b)[(warps, *op.of_total(_LANES, np.arange(totals.shape[-1])))]
    if op.total is INT32:
        totals = (totals.clip(INT32.lowest, INT32.highest) if op.saturates else totals).astype(np.int64)
    return scalars.convert(totals.ravel(), op.total).reshape(totals.shape)

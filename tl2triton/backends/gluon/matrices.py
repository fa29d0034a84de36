"""Moves 8 x 8 matrices between shared memory and the layout of a product's result, by ldmatrix and stmatrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tl2triton.backends.gluon import ptx, words
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.memory import Memory
from tl2triton.backends.gluon.shared import CHUNK
from tl2triton.backends.gluon.ssa import Place
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.stmt import Let, Parallel, Store
from tl2triton.passes.analysis.rewriting import own_loads

_SLOTS = 8
"""What each thread holds of four matrices."""


def row_at(builder: Memory, element: Load, axes: Sequence[Var], start: Sequence[Expr], along: int) -> Place | None:
    """The place of the 16 bytes that run from `start` along an axis, if they are side by side and aligned."""
    size = element.dtype.bits // 8

    def place(step: int) -> Place:
        builder.values.update((axis, build.add(start[n], step * (n == along))) for n, axis in enumerate(axes))
        return builder.place(element)[0]

    first, count = place(0), CHUNK // size
    steps = range(1, count) if builder.plan.storage[element.buffer].layout else (1, count - 1)
    if first.alignment != CHUNK or first.offset % CHUNK:
        return None
    return (
        first
        if all((x := place(n)).base is first.base and x.offset == first.offset + n * size for n in steps)
        else None
    )


@dataclass(frozen=True)
class _Matrices:
    """A loop's layout, in which each pair of slots is an 8 x 8 matrix of every warp."""

    layout: Layout
    rows: int
    columns: int
    """The axes of the loop that they run along."""

    @staticmethod
    def of(layout: Layout, here: np.ndarray) -> _Matrices | None:
        warps = here.reshape(-1, WARP) if len(here) % WARP == 0 else None
        if warps is None or layout.slots % _SLOTS or (warps.any(1) != warps.all(1)).any() or layout.is_replicated:
            return None
        if not here.any() or not layout.valid[here].all():
            return None
        index = layout.index[:, here].reshape(len(layout.extents), -1, 8, 4, layout.slots // 2, 2)
        moves = index - index[:, :, :1, :1, :, :1]
        row, quad, _, pair = np.ix_(range(8), range(4), [0], range(2))
        rows = [n for n, column in enumerate(moves) if (column == row).all()]
        columns = [n for n, column in enumerate(moves) if (column == 2 * quad + pair).all()]
        is_still = sum(not column.any() for column in moves) == len(moves) - 2
        return _Matrices(layout, rows[0], columns[0]) if rows and columns and is_still else None

    def address(self, builder: Memory, element: Load, axes: Sequence[Var], first: int) -> tuple[Expr, bool] | None:
        """What each lane gives the instruction for the matrices from slot `first`, and whether it transposes them."""
        threads = builder.divergence.threads.index
        corners = self.layout.index[:, threads - threads % WARP, first + threads % WARP // 8 * 2]
        for along, across in ((self.columns, self.rows), (self.rows, self.columns)):
            start = [builder.formula(x + threads % 8 * (n == across), builder.active) for n, x in enumerate(corners)]
            if place := row_at(builder, element, axes, start, along):
                return builder.address(place), along == self.rows
        return None


def _candidates(loop: Parallel) -> Iterator[tuple[Load, bool]]:
    """The loop's only accesses to some shared buffers of 16-bit elements, and whether each is a write."""
    uses = [(load, stmt) for stmt in loop.body for load in own_loads(stmt)]
    bound = {stmt.var for stmt in loop.body if isinstance(stmt, Let)}
    written = [x.buffer for x in map(visit.target_of, loop.body) if x]
    for load, stmt in uses:
        if load.buffer.space is Space.SHARED and load.dtype.bits == 16 and not load.loads[:-1]:
            writes = load is visit.target_of(stmt)
            is_alone = load.buffer not in written or {x for x, _ in uses if x.buffer is load.buffer} == {load}
            is_once = load.buffer not in written or sum(x is load for x, _ in uses) == 1
            if bound.isdisjoint(load.variables) and is_alone and is_once:
                yield from [(load, False)] * (load in visit.loads_of(stmt)) + [(load, True)] * writes


def by_matrices(builder: Memory, loop: Parallel, run: Callable[[range], None]) -> bool:
    """Runs a parallel loop four matrices at a time, if some of its accesses can be made so. `run` takes the slots."""
    if builder.guard or not all(isinstance(stmt, Let | Store) for stmt in loop.body):
        return False
    can_store = builder.context.facts.target.capability >= 90
    accesses = [(load, writes) for load, writes in dict.fromkeys(_candidates(loop)) if can_store or not writes]
    if not accesses or any(not buffer.on_chip for buffer in visit.buffers(loop.body)):
        return False
    layout = builder.plan.layouts[loop.axes[0]]
    if any(axis.dtype is not INT32 for axis in loop.axes) or not (matrices := _Matrices.of(layout, builder.active)):
        return False
    for first in range(0, layout.slots, _SLOTS):
        slots, stores = range(first, first + _SLOTS), []
        for load, writes in accesses:
            if not (found := matrices.address(builder, load, loop.axes, first)):
                continue
            if writes:
                builder.gathered[load] = []
                stores.append((load, *found))
            else:
                pairs = builder.run(ptx.load_matrices(4, found[1]), found[0], hint=load.buffer.name)
                builder.fetched |= {(load, n): words.field(pairs[n % _SLOTS // 2], n % 2, load.dtype) for n in slots}
        run(slots)
        for load, address, transposed in stores:
            values = builder.gathered.pop(load)
            builder.run(
                ptx.store_matrices(transposed), address, *(words.packed(values[n : n + 2]) for n in (0, 2, 4, 6))
            )
            builder.recent = {}
        builder.fetched = {}
    return True

"""Totals a reduction between warps, through shared memory."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.reductions import combined, over
from tl2triton.backends.gluon.stmts import Combine, Plan
from tl2triton.ir import build
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.stmt import Block, Stmt, Store
from tl2triton.passes.analysis.rewriting import allocate

_MANY_PARTS = 16
"""From this many for one element, lanes share the reading."""
_MANY_READS = 32
"""From this many for one thread, each element is totalled once, at the price of another barrier."""
_TERMS = 4
"""Of one statement."""


def across_warps(stmt: Combine, thread: Var, plan: Plan) -> Block:
    """The steps of a `Combine`, once its fragment has a layout. Loops over that fragment get theirs here."""
    exchange = _Exchange(stmt, plan)
    within = replace(stmt, lanes=exchange.lanes)
    if exchange.count == 1:
        return (within,)
    slots, is_spread = exchange.layout.slots, exchange.layout.count >= WARP
    if is_spread and slots >= _TERMS and slots * exchange.count >= _MANY_READS:
        return (within, *exchange.totalled_once())
    return (within, *exchange.totalled_by_holders(thread))


class _Exchange:
    def __init__(self, stmt: Combine, plan: Plan) -> None:
        self.stmt, self.plan, self.buffer, self.how = stmt, plan, stmt.buffer, plan.partials[stmt.buffer]
        self.layout = plan.layouts[stmt.buffer]
        self.lanes = tuple(self.layout.shared_lanes())
        self.leaders = self.layout.where((np.arange(len(self.layout.valid)) & sum(self.lanes) == 0)[:, None])
        self.count = int(self.leaders.holders.max(initial=1))
        """The most parts that an element has after the shuffles."""

    def totalled_once(self) -> Block:
        """The parts of neighbouring elements are neighbours, so that all the threads can share the work."""
        parts, posts = self._post(0)
        totals = self._temporary("total", self.buffer.dims)
        add, total = over(totals, self.stmt)
        value = self._total([build.load(parts, (rank, *add.axes)) for rank in range(self.count)])
        fetch, own = over(self.buffer, self.stmt)
        self.plan.layouts[fetch.axes[0]] = self.layout
        return (
            *posts,
            replace(add, body=(self._store(total, value),)),
            replace(fetch, body=(self._store(own, Load(totals, fetch.axes)),)),
        )

    def totalled_by_holders(self, thread: Var) -> Block:
        """Where a thread holds neighbours it moves those together, and otherwise an element's parts."""
        flat = self.layout.flat[self.layout.valid.any(1).argmax()]
        position = (
            0 if len(flat) > 1 and flat[1] == flat[0] + 1 and len(flat) < self.layout.count else len(self.buffer.dims)
        )
        parts, posts = self._post(position)
        fetch, total = over(self.buffer, self.stmt)
        self.plan.layouts[fetch.axes[0]] = self.layout
        lanes = self._reading_lanes()
        readers = 1 << len(lanes)
        first = (
            build.binary("floormod", build.binary("floordiv", thread, min(lanes, default=1)), readers) if lanes else 0
        )
        ranks = (build.add(first, rank) for rank in range(0, self.count, readers))
        head, *rest = (build.load(parts, (*fetch.axes[:position], rank, *fetch.axes[position:])) for rank in ranks)
        values = [head, *(self._total([total, *rest[n : n + _TERMS]]) for n in range(0, len(rest), _TERMS))]
        fetch = replace(fetch, body=tuple(self._store(total, value) for value in values))
        return (*posts, fetch, *[replace(self.stmt, lanes=lanes)] * bool(lanes))

    def _reading_lanes(self) -> tuple[int, ...]:
        """Neighbouring bits of the lane, whose threads each read some of an element's parts."""
        if self.count < _MANY_PARTS or not self.lanes:
            return ()
        lowest, most = min(self.lanes), math.gcd(self.count, WARP)
        lanes = tuple(bit for bit in self.lanes if bit < lowest * most)
        return lanes if lanes and sum(lanes) == lowest * ((1 << len(lanes)) - 1) else ()

    def _post(self, position: int) -> tuple[Buffer, Block]:
        """Leaves every part in a buffer, whose dimension `position` counts them."""
        dims, layout, leaders = self.buffer.dims, self.layout, self.leaders
        parts = self._temporary("parts", (*dims[:position], self.count, *dims[position:]))
        steps: list[Stmt] = []
        if (leaders.holders % self.count).any():
            clear, place = over(parts, self.stmt)
            steps.append(replace(clear, body=(self._store(place, build.identity(self.how.op, parts.dtype)),)))
        post, place = over(parts, self.stmt)
        # A rank is the same in all the lanes that share a total, which keeps its formula short.
        ranks = leaders.ranks[np.arange(len(layout.valid)) & ~sum(self.lanes)]
        index = np.insert(layout.index, position, ranks, axis=0)
        self.plan.layouts[post.axes[0]] = Layout(parts.dims, index, leaders.valid, layout.present)
        own = Load(self.buffer, (*post.axes[:position], *post.axes[position + 1 :]))
        return parts, (*steps, replace(post, body=(self._store(place, own),)))

    def _temporary(self, suffix: str, dims: tuple[int, ...]) -> Buffer:
        name = f"{self.buffer.name.removesuffix('part')}{suffix}"
        self.plan.temporaries.add(buffer := allocate(name, self.buffer.dtype, dims, Space.SHARED, self.stmt))
        return buffer

    def _total(self, terms: list[Expr]) -> Expr:
        return reduce(lambda a, b: combined(self.how.op, a, b, self.how.propagate_nan), terms)

    def _store(self, target: Load, value: Expr) -> Store:
        return Store(target, value, loc=self.stmt.loc)

"""Which threads may touch each element of a shared buffer, and so which must meet between two accesses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tl2triton.backends.gluon.divergence import WARP, Divergence, Team
from tl2triton.backends.gluon.layouts import Layout, row_major
from tl2triton.backends.gluon.sites import MAX_POINTS, Access, Site, coordinates, running, unrollable, values_at
from tl2triton.ir import build
from tl2triton.ir.expr import Var
from tl2triton.ir.stmt import Gemm
from tl2triton.passes.analysis.rewriting import inlined

_FEW_POINTS = 1 << 17


@dataclass(frozen=True)
class Hazard:
    """The threads between which two accesses need an order."""

    threads: Team
    within_warps: bool
    """Whether each element concerns the lanes of one warp only."""
    drains: bool = False
    """Whether the earlier one is a TMA store, which a barrier does not wait for unless it is told to."""
    is_guessed: bool = False
    """Whether one is by C code, which may touch any element."""


@dataclass(frozen=True, eq=False)
class Footprint:
    site: Site
    access: Access
    layout: Layout
    divergence: Divergence
    is_bulk: bool = False
    """Whether it is made by TMA, which any of the threads may have started."""

    @property
    def is_stored(self) -> bool:
        """Whether it is the source of a TMA store."""
        return self.is_bulk and self.access.load.buffer.on_chip and not self.access.writes

    @cached_property
    def threads(self) -> Team:
        active = np.flatnonzero(self.layout.present if isinstance(self.site.stmt, Gemm) else self.layout.valid.any(1))
        return Team(int(active[0]), int(active[-1] - active[0]) + 1) if len(active) else self.site.region.team

    @cached_property
    def owners(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element, the first and the last thread that may touch it. The last is -1 where none does."""
        count = self.access.load.buffer.count
        if (found := self._elements()) is None:
            return np.full(count, self.threads.first), np.full(count, self.threads.stop - 1)
        threads, elements = found
        first, last = np.full(count, 1 << 20), np.full(count, -1)
        np.minimum.at(first, elements, threads)
        np.maximum.at(last, elements, threads)
        return first, last

    def _elements(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each index is what the thread and its slot give, plus anything that the rest of it may come to."""
        site, load, scope = self.site, self.access.load, self.divergence.scope
        if self.is_bulk or (isinstance(site.stmt, Gemm) and site.axes is not site.stmt.c.axes):
            return None
        layout = self.layout.primary if self.access.writes and site.axes else self.layout
        values, steps = coordinates(site, layout, self.divergence), self._steps(layout.valid.size)
        values |= {var: grid[..., None, None] for var, grid in zip(steps, np.ix_(*steps.values()), strict=True)}
        shape = np.broadcast_shapes(layout.valid.shape, *map(np.shape, values.values()))
        active = np.broadcast_to(running(self.access, layout, values, self.divergence), shape)
        parts: list[tuple[np.ndarray, range]] = []
        for index, extent in zip(load.indices, load.buffer.dims, strict=True):
            form = scope.expanded(scope.linear(index))
            static, rest = form.partition(lambda atom: values_at(inlined(atom, scope), values) is not None)
            known = np.broadcast_to(values_at(inlined(static.expr(), scope), values), active.shape)[active]  # type: ignore[arg-type]
            (low, high), step = scope.range_of(rest), abs(scope.divisor_of(rest - rest.offset)) or 1
            low, high = max(low, -int(known.max(initial=0))), min(high, extent - 1 - int(known.min(initial=extent)))
            parts.append((known, range(low + (rest.offset - low) % step, high + 1, step)))
        if math.prod(len(rest) for _, rest in parts) * active.sum() > MAX_POINTS:
            return None
        shifts = np.ix_(*(np.array(rest, np.int64) for _, rest in parts))
        columns = [shift[..., None] + known for shift, (known, _) in zip(shifts, parts, strict=True)]
        inside, threads, flat = np.ones((), bool), np.nonzero(active)[-2], row_major(columns, load.buffer.dims)
        for column, extent in zip(columns, load.buffer.dims, strict=True):
            inside = inside & (column >= 0) & (column < extent)
        inside, threads, flat = np.broadcast_arrays(inside, threads, flat)
        return threads[inside], flat[inside]

    def _steps(self, points: int) -> dict[Var, np.ndarray]:
        """The values of the serial loops' indices that the access uses, from the innermost out, while they are few."""
        scope, steps = self.divergence.scope, dict[Var, np.ndarray]()
        used = inlined(self.access.load, scope).variables
        for var, loop in reversed(unrollable(self.access.loops, self.divergence).items()):
            low, high = scope.bounds(var)
            if var in used and build.as_int(loop.step) == 1 and 0 < (more := points * (high - low + 1)) <= _FEW_POINTS:
                steps[var], points = np.arange(low, high + 1), more
        return steps

    def meets(self, other: Footprint) -> Hazard | None:
        """For two accesses to one shared buffer."""
        (first, last), (other_first, other_last) = self.owners, other.owners
        both = (last >= 0) & (other_last >= 0)
        return _hazard(np.minimum(first, other_first)[both], np.maximum(last, other_last)[both])

    def may_meet(self, other: Footprint) -> Hazard | None:
        """For two accesses that may touch any of each other's bytes."""
        a, b = self.threads, other.threads
        return _hazard(np.array([min(a.first, b.first)]), np.array([max(a.stop, b.stop) - 1]))


def _hazard(first: np.ndarray, last: np.ndarray) -> Hazard | None:
    first, last = first[first != last], last[first != last]
    if not len(first):
        return None
    return Hazard(
        Team(int(first.min()), int(last.max() - first.min()) + 1), bool((first // WARP == last // WARP).all())
    )

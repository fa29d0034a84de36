"""Layouts: which element of a fragment, or iteration of a loop, each thread has in each of its slots."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tl2triton.backends.gluon.divergence import WARP, Team

_SECTOR_RUN = 8
"""Threads side by side along a row. Fewer leave a memory transaction partly unused."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A table, so that any shape and any count of threads has one. Several threads may hold an element."""

    extents: tuple[int, ...]
    index: np.ndarray
    """[dimension, thread, slot]. It goes on regularly past the extents, which keeps its formulas short."""
    valid: np.ndarray
    """[thread, slot]: whether the slot holds an element."""
    present: np.ndarray
    """[thread]: those that take part, whether or not they hold anything."""

    @staticmethod
    def of(extents: Sequence[int], index: Iterable[np.ndarray], present: np.ndarray) -> Layout:
        """Valid wherever the index is in range."""
        valid, *columns = np.broadcast_arrays(present[:, None], *index)
        for column, extent in zip(columns, extents, strict=True):
            valid = valid & (column >= 0) & (column < extent)
        return Layout(tuple(extents), np.array(columns, np.int64).reshape(-1, *valid.shape), valid, present)

    @property
    def slots(self) -> int:
        return self.valid.shape[1]

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def flat(self) -> np.ndarray:
        """[thread, slot]: the element's row-major position, or -1."""
        return np.where(self.valid, row_major(self.index, self.extents), -1)

    @cached_property
    def holders(self) -> np.ndarray:
        """How many slots hold each element."""
        return np.bincount(self.flat[self.valid], minlength=self.count)

    @property
    def is_whole(self) -> bool:
        return bool(self.holders.all())

    @property
    def is_replicated(self) -> bool:
        return bool((self.holders > 1).any())

    @cached_property
    def ranks(self) -> np.ndarray:
        """[thread, slot]: how many earlier slots hold the same element."""
        flat = self.flat.ravel()
        order = np.argsort(flat, kind="stable")
        ranks = np.empty_like(flat)
        ranks[order] = np.arange(len(flat)) - np.searchsorted(flat[order], flat[order])
        return ranks.reshape(self.flat.shape)

    @cached_property
    def primary(self) -> Layout:
        """With one holder for each element."""
        return self.where(self.ranks == 0) if self.is_replicated else self

    def where(self, kept: np.ndarray) -> Layout:
        return replace(self, valid=self.valid & kept)

    def taking(self, slots: Sequence[int] | np.ndarray) -> Layout:
        return replace(self, index=self.index[:, :, slots], valid=self.valid[:, slots])

    def compact(self) -> Layout:
        """Without empty and repeated slots, and with the others in the order of their elements."""
        distinct = {self.flat[:, slot].tobytes(): slot for slot in np.flatnonzero(self.valid.any(0))}
        firsts = self.flat[self.valid.argmax(0), np.arange(self.slots)]
        return self.taking(np.array(sorted(distinct.values(), key=firsts.__getitem__), np.int64))

    @property
    def holds_twice(self) -> bool:
        """Whether some thread has an element in two slots."""
        ordered = np.sort(self.flat, 1)
        return bool(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any())

    @cached_property
    def _search(self) -> tuple[np.ndarray, np.ndarray]:
        keys = np.where(self.valid, np.arange(len(self.valid))[:, None] * self.count + self.flat, -1).ravel()
        order = np.argsort(keys)
        return keys[order], order % self.slots

    def slot_of(self, threads: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """The slot in which each thread holds each element; any slot where it does not."""
        keys, slots = self._search
        return slots[np.minimum(np.searchsorted(keys, threads * self.count + elements), len(keys) - 1)]

    def shared_lanes(self) -> list[int]:
        """The bits of the lane that make no difference to what a thread holds, highest first."""
        threads = np.flatnonzero(self.valid.any(1))
        bits = (1 << n for n in reversed(range(WARP.bit_length() - 1)))
        inside = (bit for bit in bits if (threads ^ bit).max() < len(self.flat))
        return [bit for bit in inside if (self.flat[threads ^ bit] == self.flat[threads]).all()]


def row_major(index: Sequence[np.ndarray] | np.ndarray, extents: Sequence[int]) -> np.ndarray:
    flat = np.zeros((), np.int64)
    for column, extent in zip(index, extents, strict=True):
        flat = flat * extent + column
    return flat


def each_thread(active: np.ndarray) -> Layout:
    """That of code outside parallel loops: one iteration, which every active thread runs."""
    return Layout.of((), (), active)


def _spreads(counts: Sequence[int], threads: int) -> Iterator[tuple[int, ...]]:
    """Ways to give each dimension a number of threads."""
    if not counts:
        yield ()
        return
    *outer, count = counts
    widths = {n for n in range(1, threads + 1) if n < 2 * count and (threads % n == 0 or not n & n - 1)}
    for width in widths if outer else {min(n for n in {*widths, threads} if n >= min(count, threads))}:
        yield from ((*rest, width) for rest in _spreads(outer, threads // width))


def blocked(extents: Sequence[int], team: Team, threads: int, vector: int, together: Collection[int] = ()) -> Layout:
    """Neighbouring threads hold neighbouring runs of up to `vector` elements of the last dimension.

    `together` counts among the dimensions longer than 1. Few threads share each of those, which suits reductions.
    """
    long = [n for n, extent in enumerate(extents) if extent > 1]
    sizes = [extents[n] for n in long]
    spread = math.prod(size for n, size in enumerate(sizes) if n not in together or n == len(sizes) - 1)
    spread = spread if spread >= 2 * team.count else math.prod(sizes)
    while vector > 1 and (not sizes or sizes[-1] % vector or spread < vector * team.count):
        vector //= 2
    counts = [*sizes[:-1], sizes[-1] // vector] if sizes else []

    def cost(widths: tuple[int, ...]) -> tuple[float, ...]:
        turns = math.prod(-(-count // width) for count, width in zip(counts, widths, strict=True))
        scattered = bool(widths) and widths[-1] < min(counts[-1], _SECTOR_RUN)
        crossings = sum(widths[n] > (WARP if n == len(widths) - 1 else 1) for n in together)
        shuffles = sum(turns // -(-counts[n] // widths[n]) * (widths[n] - 1).bit_length() for n in together)
        return turns * (1 + scattered / 2), crossings, shuffles, *(-width for width in reversed(widths))

    widths = min(_spreads(counts, team.count), key=cost)
    rank = np.arange(threads)[:, None] - team.first
    turns = [range(-(-count // width)) for count, width in zip(counts, widths, strict=True)]
    slots = np.array(list(itertools.product(*turns, range(vector))))
    index, below = [np.zeros((1, 1), np.int64)] * len(extents), 1
    for place, dimension in reversed(list(enumerate(long))):
        index[dimension] = slots[:, place] * widths[place] + rank // below % widths[place]
        below *= widths[place]
    if long:
        index[long[-1]] = index[long[-1]] * vector + slots[:, -1]
    return Layout.of(extents, index, Team(team.first, min(below, team.count)).mask(threads))


def owned(extents: Sequence[int], owners: np.ndarray, threads: int) -> Layout:
    """From [replica, element]: the thread that holds it. A thread's slots follow the order of its elements."""
    count = math.prod(extents)
    thread, element = np.divmod(np.unique(owners * count + np.arange(count)), count)
    slot = np.arange(len(thread)) - np.searchsorted(thread, thread)
    flat = np.full((threads, slot.max() + 1), -1)
    flat[thread, slot] = element
    index = np.array(np.unravel_index(np.maximum(flat, 0), extents) if extents else (), np.int64)
    return Layout(tuple(extents), index.reshape(-1, *flat.shape), flat >= 0, flat[:, 0] >= 0)


Digit = tuple[int, int, int]
"""`thread // stride % extent`, times a factor."""


def digits_of(values: np.ndarray) -> list[Digit] | None:
    """Writes `values[t] - values[0]` as a sum of digits of t, if it is one."""
    values, stride, digits = values - values[0], 1, []
    while len(values) > 1:
        factor, place = int(values[1]), np.arange(len(values))
        run = int(np.append(values != factor * place, True).argmax())
        fits = (n for n in range(run, 1, -1) if (values == values[place - place % n] + place % n * factor).all())
        if (extent := next(fits, None)) is None:
            return None
        digits += [(stride, extent, factor)] * bool(factor)
        values, stride = values[::extent], stride * extent
    return digits

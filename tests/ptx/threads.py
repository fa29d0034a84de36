"""The threads of a batch of blocks: their numbers, and sets of them."""

import functools
import math

import numpy as np

WARP = 32
RANK_SHIFT = 24
"""As on a GPU, a shared address holds the rank of its block from this bit on."""
SHARED_BASE = "%shared_base"
"""The name of the address at which a block's own shared memory starts."""

SPECIAL_REGISTERS = {
    **{f"%tid.{axis}": lambda t, n=n: _coordinate(t.in_block, t.shape, n) for n, axis in enumerate("xyz")},
    **{f"%ctaid.{axis}": lambda t, n=n: _coordinate(t.blocks, t.grid, n)[t.block] for n, axis in enumerate("xyz")},
    **{f"%ntid.{axis}": lambda t, n=n: [t.shape[n]] for n, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": lambda t, n=n: [t.grid[n]] for n, axis in enumerate("xyz")},
    **{f"%clusterid.{axis}": lambda t, n=n: _cluster_id(t, n) for n, axis in enumerate("xyz")},
    **{f"%nclusterid.{axis}": lambda t, n=n: [t.clusters[n]] for n, axis in enumerate("xyz")},
    **dict.fromkeys(("%cluster_ctarank", "%cluster_ctaid.x"), lambda t: t.rank),
    **dict.fromkeys(("%cluster_nctarank", "%cluster_nctaid.x"), lambda t: [t.cluster]),
    **dict.fromkeys(("%cluster_ctaid.y", "%cluster_ctaid.z"), lambda t: [0]),
    **dict.fromkeys(("%cluster_nctaid.y", "%cluster_nctaid.z"), lambda t: [1]),
    SHARED_BASE: lambda t: t.shared_base if t.cluster > 1 else [0],
    "%laneid": lambda t: t.lane,
    "%warpid": lambda t: t.in_block // WARP,
    "%smid": lambda t: [0],
    "%globaltimer_hi": lambda t: [0],  # No time passes, so a wait that has a time limit is judged like any other.
    "%lanemask_eq": lambda t: 1 << t.lane,
    "%lanemask_lt": lambda t: (1 << t.lane) - 1,
    "%lanemask_le": lambda t: (2 << t.lane) - 1,
    "%lanemask_gt": lambda t: -(2 << t.lane),
    "%lanemask_ge": lambda t: -(1 << t.lane),
    "WARP_SZ": lambda t: [WARP],
}


def _coordinate(number, shape, axis):
    return number // math.prod(shape[:axis]) % shape[axis]


def _cluster_id(threads, axis):
    return _coordinate(threads.blocks // threads.cluster, threads.clusters, axis)[threads.block]


class Threads:
    """Threads are numbered block after block, and each block is padded to whole warps.

    A cluster is a run of `cluster` blocks along x.
    """

    def __init__(self, grid, shape, blocks, cluster):
        self.grid, self.shape, self.blocks = grid, shape, np.asarray(blocks)
        self.warps = -(-math.prod(shape) // WARP)
        """In each block."""
        self.count = len(blocks) * self.warps * WARP
        self.number = np.arange(self.count)
        self.block, self.in_block = np.divmod(self.number, self.warps * WARP)
        self.warp, self.lane = np.divmod(self.number, WARP)
        self.cluster, self.clusters = cluster, (grid[0] // cluster, *grid[1:])
        self.per_cluster = cluster * self.warps * WARP
        self.rank, self.in_cluster = self.block % cluster, self.number % self.per_cluster
        self.shared_base = self.rank << RANK_SHIFT

    def block_name(self, block):
        return f"block {tuple(int(_coordinate(self.blocks[block], self.grid, axis)) for axis in range(3))}"

    def name(self, thread):
        return f"thread {self.in_block[thread]} of {self.block_name(self.block[thread])}"

    def peer_name(self, thread, in_cluster):
        """Names another thread of this one's cluster, and its block only if that differs."""
        peer = thread - self.in_cluster[thread] + in_cluster
        return f"thread {self.in_block[peer]}" if self.block[peer] == self.block[thread] else self.name(peer)

    def each(self, values):
        """A register's value with an element for every thread."""
        return values if len(values) == self.count else values.repeat(self.count, 0)


def ballot(flags):
    """For each warp, a bit for each of its threads."""
    return np.packbits(flags, bitorder="little").view(np.uint32)


class Lanes:
    """The threads that run an instruction together."""

    whole = False
    """Whether they are all that are alive, so that nobody will read what the others' registers hold."""

    def __init__(self, mask):
        self.mask, self.count = mask, np.count_nonzero(mask)

    @functools.cached_property
    def threads(self):
        return np.flatnonzero(self.mask)

    def where(self, flags):
        """Those for which a predicate holds, or None if it holds for none."""
        if len(flags) == 1:
            return self if flags[0] else None
        part = Lanes(self.mask & flags)
        return self if part.count == self.count else part if part.count else None

    def pick(self, values):
        """From a register's value, a row for each of these threads."""
        if len(values) == 1:
            return values.repeat(self.count, 0)
        return values if self.count == len(values) else values[self.threads]

    def spread(self, rows):
        """The inverse of `pick`. The other threads get zeros."""
        if self.count == len(self.mask):
            return rows
        values = np.zeros((len(self.mask), *rows.shape[1:]), rows.dtype)
        values[self.threads] = rows
        return values

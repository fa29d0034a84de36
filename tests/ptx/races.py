"""Finds accesses to shared memory that no barrier orders, whichever order the executor ran them in.

Only barriers and the waits for `cp.async` give order. Threads that store the same value to one place do not race.
"""

import numpy as np

from tests.ptx.faults import Race
from tests.ptx.threads import WARP

# A record of an access packs its warp's time, its line, whether it is atomic, and its thread in the block.
_TIME, _LINE, _ATOMIC, _THREAD = 32, 11, 1 << 10, (1 << 10) - 1
_IN_FLIGHT = 1 << 62
_REST = (1 << _TIME) - 1


class Clocks:
    """Vector clocks. `known[block, w, v]` is the time of warp v before which all that it did is seen by warp w."""

    def __init__(self, threads):
        self.known = np.ones((len(threads.blocks), threads.warps, threads.warps), np.int64)
        self.now = np.einsum("bww->bw", self.known)
        """Each warp's own time: a view of `known`."""
        self.settled = 1
        """All warps have seen whatever happened before this time."""

    def tick(self, warps):
        self.now += warps

    def publish(self, warps):
        """For each block, all that these warps have seen and done."""
        self.tick(warps)
        return (self.known * warps[..., None]).max(1)

    def learn(self, warps, news):
        np.maximum(self.known, news[:, None] * warps[..., None], out=self.known)
        self.settled = int(self.known.min())

    def synchronize_blocks(self, blocks=...):
        self.known[blocks] = self.now.max() + 1
        self.settled = int(self.known.min())


class Shadow:
    """The last write to each cell of memory, and two of the reads since. A cell is as wide as the narrowest access."""

    def __init__(self, threads, size, clocks):
        self._threads, self._clocks, self._width = threads, clocks, 16
        self._written, self._first_read, self._other_read = np.zeros((3, size // self._width), np.int64)
        self._copies = []
        self._committed = np.zeros(threads.count, np.int64)

    def _cells(self, offsets, size):
        if size < self._width:
            tables = self._written, self._first_read, self._other_read
            self._written, self._first_read, self._other_read = (x.repeat(self._width // size) for x in tables)
            self._width = size
        return (offsets // self._width)[:, None] + np.arange(size // self._width)

    def _record(self, threads, line, atomic=False):
        time = self._clocks.now[self._threads.block[threads], self._threads.in_block[threads] // WARP]
        return (time << _TIME | self._threads.in_block[threads] | (line << _LINE | atomic * _ATOMIC))[:, None]

    def _unordered(self, records, threads):
        """Which of the earlier accesses are not ordered before these threads' own. None if all are."""
        if records.max() >> _TIME < self._clocks.settled:
            return None
        earlier, known = records & _THREAD, self._clocks.known.reshape(-1, self._threads.warps)
        unseen = records >> _TIME >= known[self._threads.warp[threads, None], earlier // WARP]
        return unseen & ((earlier != self._threads.in_block[threads, None]) | (records >= _IN_FLIGHT))

    def _check(self, records, threads, atomic, does, did, matters=True):
        unordered = self._unordered(records, threads)
        if unordered is None:
            return
        if (racing := unordered & matters & ~(atomic & (records & _ATOMIC > 0))).any():
            row, column = np.argwhere(racing)[0]
            record = int(records[row, column])
            other = f"thread {record & _THREAD} {did} at line {(record & _REST) >> _LINE}"
            missing = "by a cp.async that is not waited for" if record >= _IN_FLIGHT else "with no barrier between"
            raise Race(f"{self._threads.name(threads[row])} {does} shared memory that {other}, {missing}")

    def read(self, threads, offsets, size, line, atomic):
        cells = self._cells(offsets, size)
        self._check(self._written[cells], threads, atomic, "reads", "wrote")
        record, first = self._record(threads, line, atomic), self._first_read[cells]
        # An earlier read stays on record for as long as this one does not stand for it.
        kept = self._unordered(first, threads)
        self._first_read[cells[::-1]] = (record if kept is None else np.where(kept, first, record))[::-1]
        if (others := self._first_read[cells] != record).any():
            self._other_read[cells[others]] = np.broadcast_to(record, cells.shape)[others]

    def write(self, threads, offsets, changed, line, atomic):
        """`changed` has a row of flags for each thread, one for each byte."""
        cells = self._cells(offsets, changed.shape[1])
        for reads in (self._first_read, self._other_read):
            self._check(reads[cells], threads, atomic, "writes", "read")
        if (written := self._written[cells]).max() >> _TIME >= self._clocks.settled:
            self._check(written, threads, atomic, "writes", "wrote", changed.reshape(*cells.shape, -1).any(2))
        self._written[cells] = self._record(threads, line, atomic)

    def start_copy(self, threads, offsets, size):
        """The write just made is a `cp.async`: nobody may touch its bytes until its thread has waited for it."""
        self._written[self._cells(offsets, size)] |= _IN_FLIGHT
        self._copies.append((threads, offsets, self._committed[threads], size))

    def commit(self, lanes):
        self._committed += lanes.mask

    def wait(self, lanes, pending):
        """Completes all but each thread's last `pending` groups."""
        copies, self._copies = self._copies, []
        for threads, offsets, groups, size in copies:
            done = lanes.mask[threads] & (groups < self._committed[threads] - pending)
            if done.any():
                cells = self._cells(offsets[done], size)
                self._written[cells] = self._written[cells] & _REST | self._record(threads[done], 0) & ~_REST
            if not done.all():
                self._copies.append((threads[~done], offsets[~done], groups[~done], size))

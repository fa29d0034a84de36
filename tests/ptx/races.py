"""Finds accesses to shared memory that no barrier orders, whichever order the executor ran them in.

Only barriers, mbarriers and the waits for asynchronous instructions give order. Threads that store the same value to
one place do not race.
"""

import numpy as np

from tests.ptx.faults import Race

# A record of an access packs its warp's time, whether it is a copy, its line, whether it is atomic, and its thread.
_TIME, _LINE, _ATOMIC, _THREAD = 36, 15, 1 << 14, (1 << 14) - 1
_IN_FLIGHT, _COPY = 1 << 62, 1 << 35
_REST = (1 << _TIME) - 1


def unpack(records):
    """The times, lines and threads (numbered in the cluster) of records, and which are of a `cp.async`."""
    return records >> _TIME, (records & _COPY - 1) >> _LINE, records & _THREAD, records & _COPY > 0


class Shadow:
    """The last write to each cell of memory, and two of the reads since. A cell is as wide as the narrowest access."""

    def __init__(self, threads, size, clocks):
        self._threads, self._clocks, self._width = threads, clocks, 16
        self._written, self._first_read, self._other_read = np.zeros((3, size // self._width), np.int64)
        self._copies, self._copies_started = [], 0
        self._committed = np.zeros(threads.count, np.int64)

    def _cells(self, offsets, size):
        if size < self._width:
            tables = self._written, self._first_read, self._other_read
            self._written, self._first_read, self._other_read = (x.repeat(self._width // size) for x in tables)
            self._width = size
        return (offsets // self._width)[:, None] + np.arange(size // self._width)

    def _record(self, threads, line, atomic=False):
        time = self._clocks.time(threads)
        return (time << _TIME | self._threads.in_cluster[threads] | (line << _LINE | atomic * _ATOMIC))[:, None]

    def _unordered(self, records, threads):
        """Which of the earlier accesses are not ordered before these threads' own. None if all are."""
        if records.max() >> _TIME < self._clocks.settled:
            return None
        earlier = records & _THREAD
        unseen = records >> _TIME >= self._clocks.seen(threads[:, None], earlier)
        return unseen & ((earlier != self._threads.in_cluster[threads, None]) | (records >= _IN_FLIGHT))

    def _check(self, records, threads, atomic, does, did, matters=True):
        unordered = self._unordered(records, threads)
        if unordered is None:
            return
        if (racing := unordered & matters & ~(atomic & (records & _ATOMIC > 0))).any():
            row, column = np.argwhere(racing)[0]
            record = int(records[row, column])
            _, line, thread, _ = unpack(record)
            other = f"{self._threads.peer_name(threads[row], thread)} {did} at line {line}"
            missing = "by a cp.async that is not waited for" if record >= _IN_FLIGHT else "with no barrier between"
            raise Race(f"{self._threads.name(threads[row])} {does} shared memory that {other}, {missing}")

    def visible_writes(self, threads, offsets, size):
        """The records of the writes that a read would see. It checks that read, and keeps no record of it."""
        cells = self._cells(offsets, size)
        self._check(written := self._written[cells], threads, False, "reads", "wrote")
        return written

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

    def hand_over(self, threads, offsets, size, does):
        """Checks a write that others will keep track of, and forgets the accesses before it."""
        cells = self._cells(offsets, size)
        for records, did in ((self._first_read, "read"), (self._other_read, "read"), (self._written, "wrote")):
            self._check(records[cells], threads, False, does, did)
            records[cells] = 0

    def start_copy(self, threads, offsets, size):
        """The write just made is a `cp.async`: nobody may touch its bytes until its thread has waited for it."""
        self._written[self._cells(offsets, size)] |= _IN_FLIGHT | _COPY
        self._copies.append((threads, offsets, self._committed[threads], size, self._copies_started))
        self._copies_started += 1

    def commit(self, lanes):
        self._committed += lanes.mask

    def wait(self, lanes, pending):
        """Completes all but each thread's last `pending` groups."""
        limits, times = np.where(lanes.mask, self._committed - pending, 0), self._clocks.time(self._threads.number)
        self._finish(lambda threads, groups, number: groups < limits[threads], times)

    def copies_in_flight(self):
        return list(self._copies)

    def complete(self, threads, times, copies):
        """Completes the threads' part of `copies` as of the `times`, also where a later wait has done so."""
        when = np.zeros(self._threads.count, np.int64)
        when[threads] = times
        numbers = {copy[-1] for copy in copies}
        self._finish(lambda threads, groups, number: (when[threads] > 0) & (number in numbers), when)
        for own, offsets, _, size, _ in copies:
            cells, time = self._cells(offsets, size), when[own, None]
            records = self._written[cells]
            is_later = (time > 0) & (records & (_COPY | _IN_FLIGHT) == _COPY) & (records >> _TIME > time)
            self._written[cells] = np.where(is_later, records & _REST | time << _TIME, records)

    def _finish(self, is_done, times):
        copies, self._copies = self._copies, []
        for threads, offsets, groups, size, number in copies:
            done = is_done(threads, groups, number)
            if done.any():
                cells = self._cells(offsets[done], size)
                self._written[cells] = self._written[cells] & _REST | times[threads[done], None] << _TIME
            if not done.all():
                self._copies.append((threads[~done], offsets[~done], groups[~done], size, number))

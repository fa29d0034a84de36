"""The reads of shared memory by `wgmma`. They go through the async proxy, and last until their group is waited for."""

import numpy as np

from tests.ptx.faults import Race
from tests.ptx.races import unpack
from tests.ptx.threads import WARP

CHUNK = 16
"""The bytes that are read together."""

_FENCES = 8


class AsyncProxy:
    """The first lane of a warp stands for it.

    A write reaches the proxy through a `fence.proxy.async`: of the writer before the barrier, or of the reader after.
    """

    def __init__(self, threads, size, shadow, clocks):
        self._threads, self._shadow, self._clocks = threads, shadow, clocks
        self._readers, self._line = np.zeros((2, size // CHUNK), np.int32)
        self._reads = []
        self._committed = np.zeros(threads.count, np.int64)
        self._fences = np.zeros((_FENCES, threads.count), np.int64)
        """The times of each thread's last fences, the latest first."""
        self._fenced = np.zeros((threads.count // WARP, clocks.width), np.int64)
        """What each warp had seen at its last fence."""

    def fence(self, threads):
        self._clocks.advance(threads)
        self._fences[:, threads] = np.vstack([self._clocks.time(threads), self._fences[:-1, threads]])
        warps, first = np.unique(self._threads.warp[threads], return_index=True)
        self._fenced[warps] = np.maximum(self._fenced[warps], self._clocks.knowledge(threads[first]))

    def start_read(self, threads, offsets, line, unfenced_copies):
        self._check_fences(threads, self._shadow.visible_writes(threads, offsets, CHUNK), unfenced_copies)
        np.add.at(self._readers, offsets // CHUNK, np.int32(1))
        self._line[offsets // CHUNK] = line
        self._reads.append((threads, offsets, self._committed[threads], line))

    def _check_fences(self, threads, records, unfenced_copies):
        # Neighbouring cells mostly have one record.
        rows, columns = np.nonzero(np.diff(records, axis=1, prepend=0))
        readers, (times, lines, writers, copies) = threads[rows], unpack(records[rows, columns])
        senders = readers - self._threads.in_block[readers] + writers
        seen = np.where(senders == readers, np.iinfo(np.int64).max, self._clocks.seen(readers, writers))
        # A write that is older than every fence on record is given the benefit of the doubt.
        fenced = (times < self._fenced[self._threads.warp[readers], writers]) | (times < self._fences[-1, senders])
        fenced |= (times == 0) | (copies & unfenced_copies)
        for fences in self._fences:
            if fenced.all():
                return
            fenced |= (times < fences[senders]) & (fences[senders] < seen)
        at = fenced.argmin()
        raise Race(
            f"the wgmma of {self._threads.name(readers[at])} reads shared memory that thread {writers[at]} wrote at "
            f"line {lines[at]}, with no fence.proxy.async between"
        )

    def check_write(self, threads, offsets):
        if self._reads and (busy := self._readers[offsets // CHUNK]).any():
            at = busy.argmax()
            raise Race(
                f"{self._threads.name(threads[at])} writes shared memory that is read at line "
                f"{self._line[offsets[at] // CHUNK]}, by a wgmma that is not waited for"
            )

    def commit(self, lanes):
        self._committed += lanes.mask

    def wait(self, lanes, pending):
        """Completes all but each warp's last `pending` groups, for all its lanes."""
        reads, self._reads = self._reads, []
        warps = np.zeros(self._clocks.now.shape, bool)
        for threads, offsets, groups, line in reads:
            done = lanes.mask[threads] & (groups < self._committed[threads] - pending)
            if done.any():
                np.subtract.at(self._readers, offsets[done] // CHUNK, np.int32(1))
                self._shadow.read(threads[done], offsets[done], CHUNK, line, False)
                warps.ravel()[self._threads.warp[threads[done]]] = True
            if not done.all():
                self._reads.append((threads[~done], offsets[~done], groups[~done], line))
        self._clocks.synchronize_warps(warps)

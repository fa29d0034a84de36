"""The reads of shared memory by `wgmma` and TMA stores. They go through the async proxy, and last until a wait."""

import numpy as np

from tests.ptx.faults import Race
from tests.ptx.races import unpack
from tests.ptx.threads import WARP

CHUNK = 16
"""The bytes that are read together."""

_FENCES = 8


class Reads:
    """The reads of one kind of instruction that are not waited for. Each thread commits its own in groups."""

    def __init__(self, name, threads):
        self.name, self.started = name, []
        self._committed = np.zeros(threads.count, np.int64)

    def start(self, threads, offsets, line):
        self.started.append((threads, offsets, self._committed[threads], line))

    def commit(self, lanes):
        self._committed += lanes.mask

    def finish(self, lanes, pending):
        """Takes out all but each thread's last `pending` groups, and gives their threads, offsets and lines."""
        started, self.started = self.started, []
        limits = np.where(lanes.mask, self._committed - pending, 0)
        for threads, offsets, groups, line in started:
            done = groups < limits[threads]
            if done.all():
                yield threads, offsets, line
            elif done.any():
                yield threads[done], offsets[done], line
                self.started.append((threads[~done], offsets[~done], groups[~done], line))
            else:
                self.started.append((threads, offsets, groups, line))


class AsyncProxy:
    """In a `wgmma`, the first lane of a warp stands for it.

    A write reaches the proxy through a `fence.proxy.async`: of the writer before the barrier, or of the reader after.
    """

    def __init__(self, threads, size, shadow, clocks):
        self._threads, self._shadow, self._clocks = threads, shadow, clocks
        self._readers = np.zeros(size // CHUNK, np.int32)
        self.products, self.stores = Reads("wgmma", threads), Reads("TMA store", threads)
        self._fences = np.zeros((_FENCES, threads.count), np.int64)
        """The times of each thread's last fences, the latest first."""
        self._fenced = np.zeros((threads.count // WARP, clocks.width), np.int64)
        """What each warp had seen at its last fence."""

    def fence(self, threads):
        self._clocks.advance(threads)
        self._fences[:, threads] = np.vstack([self._clocks.time(threads), self._fences[:-1, threads]])
        warps, first = np.unique(self._threads.warp[threads], return_index=True)
        self._fenced[warps] = np.maximum(self._fenced[warps], self._clocks.knowledge(threads[first]))

    def start_read(self, reads, threads, offsets, line, unfenced_copies):
        self._check_fences(reads, threads, self._shadow.visible_writes(threads, offsets, CHUNK), unfenced_copies)
        np.add.at(self._readers, offsets // CHUNK, np.int32(1))
        reads.start(threads, offsets, line)

    def _check_fences(self, reads, threads, records, unfenced_copies):
        # Neighbouring cells mostly have one record.
        rows, columns = np.nonzero(np.diff(records, axis=1, prepend=0))
        readers, (times, lines, writers, copies) = threads[rows], unpack(records[rows, columns])
        senders = readers - self._threads.in_cluster[readers] + writers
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
            f"the {reads.name} of {self._threads.name(readers[at])} reads shared memory that "
            f"{self._threads.peer_name(readers[at], writers[at])} wrote at line {lines[at]}, "
            "with no fence.proxy.async between"
        )

    def check_write(self, threads, offsets, does="writes"):
        if (self.products.started or self.stores.started) and (busy := self._readers[offsets // CHUNK]).any():
            at = busy.argmax()
            name, line = next(
                (reads.name, line)
                for reads in (self.products, self.stores)
                for _, read, _, line in reads.started
                if offsets[at] // CHUNK in read // CHUNK
            )
            raise Race(
                f"{self._threads.name(threads[at])} {does} shared memory that is read at line {line}, "
                f"by a {name} that is not waited for"
            )

    def _finish(self, reads, lanes, pending):
        """Returns a flag for each warp that had a read to finish."""
        warps = np.zeros(self._clocks.now.shape, bool)
        for threads, offsets, line in reads.finish(lanes, pending):
            np.subtract.at(self._readers, offsets // CHUNK, np.int32(1))
            self._shadow.read(threads, offsets, CHUNK, line, False)
            warps.ravel()[self._threads.warp[threads]] = True
        return warps

    def wait_for_products(self, lanes, pending):
        """A product is complete for all the lanes of its warp."""
        self._clocks.synchronize_warps(self._finish(self.products, lanes, pending))

    def wait_for_stores(self, lanes, pending):
        self._finish(self.stores, lanes, pending)

    def check_end(self):
        for threads, _, _, line in self.stores.started:
            who = self._threads.name(threads[0])
            raise Race(f"the block ends, and {who} has not waited for its TMA store at line {line} to read its source")

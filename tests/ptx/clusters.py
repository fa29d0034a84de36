"""The barrier of each cluster, and the rule that a block must outlast the accesses of the others to its memory."""

import numpy as np

from tests.ptx.faults import Deadlock, Race
from tests.ptx.threads import Lanes


class ClusterBarrier:
    """A round is complete once every live thread of the cluster has arrived. Waits are tried again then.

    A relaxed arrival passes on only what came before its thread's last fence.
    """

    def __init__(self, machine):
        self._machine, threads = machine, machine.threads
        self._cluster, clusters = threads.block // threads.cluster, len(threads.blocks) // threads.cluster
        self.arrivals, self.waits = np.zeros((2, threads.count), np.int64)
        """How many of each a thread has behind it."""
        self._rounds = np.zeros(clusters, np.int64)
        self._gathering, self._released = np.zeros((2, clusters, machine.clocks.width), np.int32)
        self._fenced = {}
        """For a warp, the news of its fences."""
        self.waiting = {}

    def fence(self, threads):
        machine = self._machine
        if machine.threads.cluster > 1:
            warps, _, news = machine.clocks.release(threads, machine.threads.warp[threads])
            for warp, row in zip(warps.tolist(), news, strict=True):
                self._fenced[warp] = np.maximum(self._fenced.get(warp, 0), row)

    def arrive(self, threads, relaxed):
        machine = self._machine
        if (again := self.arrivals[threads] > self.waits[threads]).any():
            who = machine.threads.name(threads[again.argmax()])
            raise Deadlock(f"{who} arrives at its cluster's barrier again, and has not waited for it")
        self.arrivals[threads] += 1
        if relaxed and machine.threads.cluster > 1:
            for warp, cluster in dict(zip(machine.threads.warp[threads], self._cluster[threads], strict=True)).items():
                self._gathering[cluster] = np.maximum(self._gathering[cluster], self._fenced.pop(warp, 0))
        else:
            self._release(threads)
        self.settle()

    def _release(self, threads):
        clusters, _, news = self._machine.clocks.release(threads, self._cluster[threads])
        self._gathering[clusters] = np.maximum(self._gathering[clusters], news)

    def _lacking(self):
        """For each cluster, how many threads have yet to arrive."""
        late = self._machine.live.mask & (self.arrivals <= self._rounds[self._cluster])
        return late.reshape(len(self._rounds), -1).sum(1)

    def settle(self):
        machine = self._machine
        begun = self.arrivals.reshape(len(self._rounds), -1).max(1) > self._rounds
        if begun.any() and (complete := begun & (self._lacking() == 0)).any():
            if len(exited := np.flatnonzero(complete[self._cluster] & ~machine.live.mask)):
                self._release(exited)
            self._rounds += complete
            self._released[complete] = self._gathering[complete]
            while self.waiting:
                machine.resume(*self.waiting.popitem())

    def wait(self, lanes):
        machine, over = self._machine, self._rounds[self._cluster] > self.waits
        if passed := lanes.where(over):
            self.waits[passed.threads] += 1
            machine.clocks.acquire(passed.threads, self._released, self._cluster[passed.threads])
            machine.resume(machine.position + 1, passed)
        if rest := lanes.where(~over):
            others = self.waiting.get(machine.position)
            self.waiting[machine.position] = Lanes(others.mask | rest.mask) if others else rest

    def awaited(self, position, thread):
        """What the round lacks that a thread waits for at this position, as the end of a sentence."""
        if position not in self.waiting:
            return ""
        return f" for their cluster's barrier, which lacks {self._lacking()[self._cluster[thread]]} threads"


class Visits:
    """The last access of each thread to each other block. Before a block exits, one of its threads must have seen it,
    or have passed a later round of the cluster's barrier.
    """

    def __init__(self, machine):
        self._machine, threads = machine, machine.threads
        self._time, self._round, self._line = np.zeros((3, len(threads.blocks), threads.per_cluster), np.int64)
        self._exited = np.zeros(len(threads.blocks), bool)

    def check_alive(self, threads, blocks):
        if (late := self._exited[blocks]).any():
            names, at = self._machine.threads, late.argmax()
            raise Race(
                f"{names.name(threads[at])} accesses the shared memory of {names.block_name(blocks[at])}, "
                "which has exited"
            )

    def add(self, threads, blocks):
        machine = self._machine
        remote = blocks != machine.threads.block[threads]
        threads, at = threads[remote], (blocks[remote], machine.threads.in_cluster[threads[remote]])
        self._time[at], self._line[at] = machine.clocks.time(threads), machine.line
        self._round[at] = machine.cluster_barrier.arrivals[threads]

    def check_exits(self):
        machine, threads, blocks = self._machine, self._machine.threads, len(self._exited)
        exited = ~machine.live.mask.reshape(blocks, -1).any(1)
        leaving, self._exited = exited & ~self._exited, exited
        if not self._time[leaving].any():
            return
        seen = machine.clocks.publish(leaving[:, None].repeat(threads.warps, 1))[:, : threads.per_cluster]
        passed = machine.cluster_barrier.waits.reshape(blocks, -1).max(1, keepdims=True)
        if (unseen := leaving[:, None] & (self._time >= seen) & (self._round >= passed)).any():
            block, visitor = np.argwhere(unseen)[0]
            who = threads.name(block // threads.cluster * threads.per_cluster + visitor)
            raise Race(
                f"{who} accesses the shared memory of {threads.block_name(block)} at line "
                f"{self._line[block, visitor]}, which may have exited by then"
            )

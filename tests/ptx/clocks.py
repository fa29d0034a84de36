"""Vector clocks, which say what each thread is sure to have seen of the others in its block."""

import numpy as np

from tests.ptx.threads import WARP


class Clocks:
    """Each warp has a time. News is a row with a time for each thread of a block: all it did before then is seen.

    What whole warps know of whole warps is kept apart from what single threads know, which most kernels never need.
    """

    def __init__(self, threads):
        self._threads, self.width = threads, threads.warps * WARP
        self.now = np.ones((len(threads.blocks), threads.warps), np.int64)
        self._of_warps = np.ones((*self.now.shape, threads.warps), np.int64)
        self._of_threads = None
        self.settled = 1
        """All threads have seen whatever happened before this time."""

    def time(self, threads):
        return self.now.ravel()[self._threads.warp[threads]]

    def seen(self, threads, others):
        """The time before which the threads have seen all that the others, numbered in the block, have done."""
        known = self._of_warps.reshape(-1, self._threads.warps)[self._threads.warp[threads], others // WARP]
        return known if self._of_threads is None else np.maximum(known, self._of_threads[threads, others])

    def knowledge(self, threads):
        """A row of news for each thread."""
        known = self._of_warps.reshape(-1, self._threads.warps)[self._threads.warp[threads]].repeat(WARP, 1)
        return known if self._of_threads is None else np.maximum(known, self._of_threads[threads])

    def advance(self, threads):
        """Tells what the threads have done from what they will do, and orders nothing."""
        self.now.ravel()[self._threads.warp[threads]] += 1

    def release(self, threads):
        """For each thread, news of all that it has seen and done."""
        self.advance(threads)
        news = self.knowledge(threads)
        news[np.arange(len(threads)), self._threads.in_block[threads]] = self.time(threads)
        return news

    def acquire(self, threads, news):
        if self._of_threads is None:
            self._of_threads = np.zeros((self._threads.count, self.width), np.int32)
        self._of_threads[threads] = np.maximum(self._of_threads[threads], news)

    def synchronize_groups(self, threads, groups):
        """Orders the threads that have the same number in `groups`."""
        index, news = pooled(groups, self.release(threads))[1:]
        self.acquire(threads, news[index])

    def synchronize_warps(self, warps):
        """Orders the lanes of each warp for which there is a flag."""
        self.now += warps
        np.copyto(np.einsum("bww->bw", self._of_warps), self.now, where=warps)
        if self._of_threads is not None:
            known = self._by_warp()
            known[warps] = known[warps].max(1, keepdims=True)

    def publish(self, warps):
        """For each block, news of all that these warps have seen and done."""
        self.synchronize_warps(warps)
        news = (self._of_warps * warps[..., None]).max(1).repeat(WARP, 1)
        if self._of_threads is None:
            return news
        return np.maximum(news, (self._by_warp()[:, :, 0] * warps[..., None]).max(1))

    def learn(self, warps, news):
        of_warps = news.reshape(*self.now.shape, WARP).min(2)
        np.maximum(self._of_warps, of_warps[:, None] * warps[..., None], out=self._of_warps)
        self.settled = int(self._of_warps.min())
        if (news != of_warps.repeat(WARP, 1)).any():
            threads = np.flatnonzero(warps.repeat(WARP))
            self.acquire(threads, news[self._threads.block[threads]])

    def synchronize_blocks(self, blocks=...):
        self._of_warps[blocks] = self.now[blocks] = self.now.max() + 1
        self.settled = int(self._of_warps.min())
        if blocks is ... or blocks.all():
            self._of_threads = None

    def _by_warp(self):
        return self._of_threads.reshape(*self.now.shape, WARP, self.width)


def pooled(groups, news):
    """The distinct groups, which of them each row is in, and the news of each group's rows together."""
    distinct, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return distinct, index, np.maximum.reduceat(news[np.argsort(index, kind="stable")], sizes.cumsum() - sizes)

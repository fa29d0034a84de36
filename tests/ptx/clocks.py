"""Vector clocks, which say what each thread is sure to have seen of the others in its cluster, and of mbarriers."""

import numpy as np

from tests.ptx.threads import WARP

MBARRIERS = 64
"""How many of a block's mbarriers have a place in the news."""


class Clocks:
    """Each warp has a time. News is a row with a time for each thread of a cluster: all it did before then is seen.
    From `first_mbarrier` on, the row has a count of complete phases for each mbarrier, block after block.

    Most kernels need only what whole warps know of whole warps. Kept apart from that are the news that a warp has in
    common, and the news that only some of its lanes have.
    """

    def __init__(self, threads):
        self._threads, self.first_mbarrier = threads, threads.per_cluster
        self.width, self._peers = self.first_mbarrier + MBARRIERS * threads.cluster, threads.per_cluster // WARP
        self.now = np.ones((len(threads.blocks), threads.warps), np.int64)
        self._of_warps = np.ones((*self.now.shape, self._peers), np.int64)
        self._common = self._own = None
        self._apart = np.zeros(self.now.size, bool)
        """The warps whose lanes have news of their own."""
        self.settled = 1
        """All threads have seen whatever happened before this time."""

    def time(self, threads):
        return self.now.ravel()[self._threads.warp[threads]]

    def seen(self, threads, others):
        """The time before which the threads have seen all that the others, numbered in the cluster, have done."""
        known = self._of_warps.reshape(-1, self._peers)[self._threads.warp[threads], others // WARP]
        return known if self._common is None else np.maximum(known, self.heard(threads, others))

    def heard(self, threads, places):
        """For each thread, one place of the news that it has acquired."""
        if self._common is None:
            return np.zeros(len(threads), np.int32)
        warps = self._threads.warp[threads]
        known = self._common.take(warps * self.width + places)
        return np.maximum(known, self._own[threads, places]) if self._apart[warps].any() else known

    def knowledge(self, threads):
        """A row of news for each thread."""
        warps = self._threads.warp[threads]
        known = self._of_whole(warps)
        return np.maximum(known, self._own[threads]) if self._apart[warps].any() else known

    def _of_whole(self, warps):
        known = np.zeros((len(warps), self.width), np.int32)
        known[:, : self.first_mbarrier] = self._of_warps.reshape(-1, self._peers)[warps].repeat(WARP, 1)
        return known if self._common is None else np.maximum(known, self._common[warps])

    def advance(self, threads):
        """Tells what the threads have done from what they will do, and orders nothing."""
        self.now.ravel()[self._threads.warp[threads]] += 1

    def release(self, threads, groups):
        """The distinct groups, which of them each thread is in, and news of all that each group has seen and done."""
        self.advance(threads)
        (distinct, index), warps = np.unique(groups, return_inverse=True), self._threads.warp[threads]
        # One lane stands for its neighbours, unless they have news of their own.
        chosen = self._apart[warps] | (np.diff(index * self.now.size + warps, prepend=-1) != 0)
        order = np.argsort(index[chosen], kind="stable")
        starts = np.searchsorted(index[chosen][order], np.arange(len(distinct)))
        news = np.maximum.reduceat(self.knowledge(threads[chosen][order]), starts)
        news[index, self._threads.in_cluster[threads]] = self.time(threads)
        return distinct, index, news

    def acquire(self, threads, news, index):
        """Each thread, in rising order, learns the row of the news that its `index` names."""
        warps = self._threads.warp[threads]
        starts = np.flatnonzero(np.diff(index * self.now.size + warps, prepend=-1))
        sizes = np.diff(starts, append=len(threads))
        whole, rest = starts[sizes == WARP], np.repeat(sizes != WARP, sizes)
        self._share(warps[whole], news[index[whole]])
        if rest.any():
            self._own[threads[rest]] = np.maximum(self._own[threads[rest]], news[index[rest]])
            self._apart[warps[rest]] = True

    def _share(self, warps, news):
        if self._common is None:
            self._common = np.zeros((self.now.size, self.width), np.int32)
            self._own = np.zeros((self._threads.count, self.width), np.int32)
        self._common[warps] = np.maximum(self._common[warps], news)

    def _pool_lanes(self, flags):
        if len(warps := np.flatnonzero(flags & self._apart)):
            self._share(warps, self._own.reshape(-1, WARP, self.width)[warps].max(1))
            self._apart[warps] = False

    def synchronize_groups(self, threads, groups):
        """Orders the threads that have the same number in `groups`."""
        index, news = self.release(threads, groups)[1:]
        self.acquire(threads, news, index)

    def synchronize_warps(self, warps):
        """Orders the lanes of each warp for which there is a flag."""
        self.now += warps
        of_self = np.einsum("cww->cw", self._of_warps.reshape(-1, self._peers, self._peers))
        np.copyto(of_self, self.now.reshape(of_self.shape), where=warps.reshape(of_self.shape))
        self._pool_lanes(warps.ravel())

    def publish(self, warps):
        """For each block, news of all that these warps have seen and done."""
        self.synchronize_warps(warps)
        news = np.zeros((len(warps), self.width), np.int32)
        news[:, : self.first_mbarrier] = (self._of_warps * warps[..., None]).max(1).repeat(WARP, 1)
        return news if self._common is None else np.maximum(news, (self._by_block() * warps[..., None]).max(1))

    def learn(self, warps, news):
        times = news[:, : self.first_mbarrier]
        of_warps = times.reshape(-1, self._peers, WARP).min(2)
        np.maximum(self._of_warps, of_warps[:, None] * warps[..., None], out=self._of_warps)
        self.settled = int(self._of_warps.min())
        if self._common is not None:
            self._share(np.flatnonzero(warps), news[np.nonzero(warps)[0]])

    def synchronize_blocks(self, blocks=...):
        if self._threads.cluster > 1:
            warps = np.zeros(self.now.shape, bool)
            warps[blocks] = True
            self.learn(warps, self.publish(warps))
            return
        self._of_warps[blocks] = self.now[blocks] = self.now.max() + 1
        self.settled = int(self._of_warps.min())
        if self._common is not None:
            self._pool_lanes(True if blocks is ... else blocks.repeat(self._threads.warps))
            phases = self._by_block()[:, :, self.first_mbarrier :]
            phases[blocks] = phases[blocks].max(1, keepdims=True)

    def _by_block(self):
        return self._common.reshape(*self.now.shape, self.width)

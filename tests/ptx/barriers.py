"""The sixteen barriers of each block, and the barrier of each warp."""

import numpy as np

from tests.ptx.faults import Deadlock
from tests.ptx.threads import WARP, Lanes, ballot

_BARRIERS = 16
_NONE, _OF_WARP = -1, -2


class Barriers:
    """A warp arrives at a block's barrier once all its live threads have, and then counts as 32 threads."""

    def __init__(self, machine):
        self._machine, threads = machine, machine.threads
        self._shape = blocks, _ = len(threads.blocks), threads.warps
        self._barrier = np.full(threads.count, _NONE)
        """What each thread waits at. `_position`, `_wanted` and `_vote` hold only while it does."""
        self._position, self._wanted, self._vote = np.zeros((3, threads.count), np.int64)
        self._passes = np.zeros(threads.count, bool)
        self._passed = np.zeros((_BARRIERS, blocks), np.int64)
        """How many warps have arrived without waiting."""
        self._news = np.zeros((_BARRIERS, blocks, machine.clocks.width), np.int32)
        """The clocks that those warps left."""
        self._expected = np.zeros((_BARRIERS, blocks), np.int64)

    def arrive(self, lanes, barrier, count=None, waits=True, vote=None):
        """With no count, the barrier waits for every live warp of the block."""
        machine = self._machine
        if lanes.pick(barrier).max() >= _BARRIERS:
            raise Deadlock(f"there is no barrier {lanes.pick(barrier).max()}")
        if count is not None and ((given := lanes.pick(count)) % WARP != 0).any() | (given == 0).any():
            raise Deadlock("a barrier's count must be a positive multiple of 32")
        if lanes.whole and count is None and vote is None and len(barrier) == 1:
            machine.clocks.synchronize_blocks()
            machine.resume(machine.position + 1, lanes)
            return
        self._wait(lanes, lanes.pick(barrier), 0 if count is None else lanes.pick(count) // WARP)
        self._passes[lanes.threads] = not waits
        self._vote[lanes.threads] = 0 if vote is None else lanes.pick(vote)
        if count is None and len(barrier) == 1:
            self._settle_whole_blocks(barrier[0])
        else:
            self.settle()

    def arrive_in_warp(self, lanes, members):
        threads = self._machine.threads
        if strangers := lanes.where(members >> threads.lane & 1 == 0):
            raise Deadlock(f"{threads.name(strangers.threads[0])} is not in its own member mask")
        self._wait(lanes, _OF_WARP, lanes.pick(members))
        self.settle()

    def _wait(self, lanes, barrier, wanted):
        self._barrier[lanes.threads], self._wanted[lanes.threads] = barrier, wanted
        self._position[lanes.threads] = self._machine.position

    def waiting(self):
        return self._by_position(self._barrier != _NONE)

    def _by_position(self, mask):
        positions = np.flatnonzero(np.bincount(self._position[mask]))
        return {int(at): Lanes(mask & (self._position == at)) for at in positions}

    def _settle_whole_blocks(self, number):
        """The usual case, which is quicker than `settle`."""
        machine, blocks = self._machine, self._shape[0]
        here = self._barrier == number
        if self._passed[number].any() or np.count_nonzero(self._wanted * here):
            self.settle()
        elif (complete := (here == machine.live.mask).reshape(blocks, -1).all(1)).any():
            machine.clocks.synchronize_blocks(complete)
            self._release(here & complete[machine.threads.block])

    def settle(self):
        """Lets go all the threads that can go."""
        machine = self._machine
        if (in_warp := self._barrier == _OF_WARP).any():
            self._settle_in_warps(in_warp)
        barrier, live = self._warps(self._barrier), self._warps(machine.live.mask)
        highest = barrier.max(2)
        arrived = (highest >= 0) & ((barrier == highest[..., None]) | ~live).all(2)
        for number in np.unique(highest[arrived]):
            self._settle(number, arrived & (highest == number), live)

    def _settle_in_warps(self, here):
        """A thread goes once all the live ones in its mask wait with that mask. It is ordered with those alone."""
        machine, warp = self._machine, self._machine.threads.warp
        live = ballot(machine.live.mask)[warp]
        named = self._wanted & live
        if (named == live)[here].all():
            alike = ballot(here)[warp]
        else:
            masks = np.where(here, named, 0).reshape(-1, WARP)
            alike = ballot((masks[:, :, None] == masks[:, None]).ravel())
        free = here & (named & ~alike == 0)
        machine.clocks.synchronize_warps(self._warps(free & (named == live)).any(2))
        if len(some := np.flatnonzero(free & (named != live))):
            machine.clocks.synchronize_groups(some, warp[some] << WARP | named[some])
        self._release(free)

    def _settle(self, number, arrived, live):
        clocks, passed, expected = self._machine.clocks, self._passed[number], self._expected[number]
        wanted = (self._warps(self._wanted) * live).max(2)
        passes, alive = (self._warps(self._passes) & live).any(2), live.any(2)
        while arrived.any():
            expected[:] = np.where(passed > 0, expected, (wanted * arrived).max(1))
            if (arrived & (wanted != expected[:, None])).any():
                raise Deadlock(f"the warps at barrier {number} differ on how many threads it waits for")
            needed = np.where(expected > 0, expected, alive.sum(1))
            # Warps beyond the count belong to the barrier's next round.
            counted = arrived & (arrived.cumsum(1) <= (needed - passed)[:, None])
            complete = counted.any(1) & (counted.sum(1) + passed == needed)
            passing, woken = counted & passes, counted & ~passes & complete[:, None]
            exited = ~alive & (complete & (expected == 0))[:, None]
            self._news[number] = np.maximum(self._news[number], clocks.publish(passing | woken | exited))
            clocks.learn(woken, self._news[number])
            passed += passing.sum(1)
            passed[complete], self._news[number, complete] = 0, 0
            self._release(((passing | woken)[..., None] & live).ravel())
            arrived = arrived & ~counted & complete[:, None]

    def _release(self, mask):
        machine, blocks = self._machine, self._shape[0]
        self._barrier[mask] = _NONE
        for position, lanes in self._by_position(mask).items():
            if finish := machine.code[position].action.finish:
                votes, voters = (x.reshape(blocks, -1).sum(1)[machine.threads.block] for x in (self._vote * mask, mask))
                finish(machine, lanes, votes, voters)
            machine.resume(position + 1, lanes)

    def _warps(self, values):
        return values.reshape(*self._shape, WARP)

"""The mbarriers in shared memory: their phases, the order that they give, and the threads that wait for them."""

import numpy as np

from tests.ptx.clocks import pooled
from tests.ptx.faults import Deadlock, Race
from tests.ptx.threads import Lanes

_TAG = 0x7FFD_7FFD
"""An mbarrier's 8 bytes hold this above its number, so that a use of any other bytes is found."""
_MAX_COUNT = 2**20 - 1
_TIMEOUTS = 100
"""How many times in a row waits may give up, with nobody else able to run and no arrival."""


class Mbarriers:
    """A wait that fails is suspended, and tried again when a phase completes. It gives false only by `time_out`."""

    def __init__(self, machine):
        self._machine, self._numbers = machine, {}
        self._expected, self._pending, self._phase, self._observed = np.zeros((4, 0), np.int64)
        """`_observed` is the count of the phases that some wait has seen complete."""
        self._gathering, self._released = np.zeros((2, 0, machine.clocks.width), np.int64)
        """The news of the arrivals so far, and of those in complete phases."""
        self._tracked = []
        self.waiting, self._timeouts = {}, 0

    def initialize(self, threads, addresses, counts):
        machine = self._machine
        self._check_counts(counts)
        offsets = machine.shared.locate(machine, threads, addresses, 8).tolist()
        numbers = np.array([self._numbers.setdefault(offset, len(self._numbers)) for offset in offsets])
        machine.shared.store(machine, threads, addresses, (_TAG << 32 | numbers)[:, None].view(np.uint8))
        for name in ("_expected", "_pending", "_phase", "_observed", "_gathering", "_released"):
            table = getattr(self, name)
            table = np.concatenate([table, np.zeros((len(self._numbers) - len(table), *table.shape[1:]), np.int64)])
            table[numbers] = 0
            setattr(self, name, table)
        self._expected[numbers] = self._pending[numbers] = counts

    def invalidate(self, threads, addresses):
        self._find(threads, addresses)
        self._machine.shared.store(self._machine, threads, addresses, np.zeros((len(threads), 8), np.uint8))

    @staticmethod
    def _check_counts(counts):
        if ((counts < 1) | (counts > _MAX_COUNT)).any():
            raise Deadlock(f"an mbarrier's count must be from 1 to {_MAX_COUNT}")

    def _find(self, threads, addresses):
        machine = self._machine
        held = machine.shared.load(machine, threads, addresses, 8, atomic=True).view(np.int64)[:, 0]
        if (wrong := held >> 32 != _TAG).any():
            at = wrong.argmax()
            raise Deadlock(f"{machine.threads.name(threads[at])} finds no initialised mbarrier at {addresses[at]:#x}")
        return held & 0xFFFFFFFF

    def arrive(self, threads, addresses, counts):
        """Returns the phase that each thread arrives in."""
        self._check_counts(counts)
        return self._arrive(threads, self._find(threads, addresses), counts)

    def arrive_after_copies(self, threads, addresses, counts):
        """The arrival is made now. The threads' copies so far complete once a wait has seen its phase complete."""
        machine, numbers = self._machine, self._find(threads, addresses)
        times = machine.clocks.time(threads)
        phases = self._arrive(threads, numbers, np.full(len(threads), counts))
        self._tracked.append((threads, numbers, phases, times, machine.shared.shadow.copies_in_flight()))

    def _arrive(self, threads, numbers, counts):
        phases, self._timeouts = self._phase[numbers], 0
        distinct, index, news = pooled(numbers, self._machine.clocks.release(threads))
        self._pending[distinct] -= np.bincount(index, counts).astype(np.int64)
        if (early := (self._pending[numbers] < 0) | (self._observed[numbers] < phases)).any():
            who = self._machine.threads.name(threads[np.flatnonzero(early)[-1]])
            raise Race(f"{who} arrives in an mbarrier's next phase, before any wait has seen the last one complete")
        self._gathering[distinct] = np.maximum(self._gathering[distinct], news)
        if len(complete := distinct[self._pending[distinct] == 0]):
            self._phase[complete] += 1
            self._pending[complete], self._released[complete] = self._expected[complete], self._gathering[complete]
            while self.waiting:
                self._machine.resume(*self.waiting.popitem())
        return phases

    def wait(self, lanes, addresses, phases):
        """`phases` are the parities to wait for. Returns the lanes that need not, or None, and suspends the rest."""
        machine, threads = self._machine, lanes.threads
        numbers = self._find(threads, addresses)
        over = (self._phase[numbers] ^ phases.astype(np.int64)) & 1 == 1
        if over.any():
            machine.clocks.acquire(threads[over], self._released[numbers[over]])
            self._observed[numbers[over]] = self._phase[numbers[over]]
            self._complete_copies()
        flags = lanes.spread(over)
        if rest := lanes.where(~flags):
            others = self.waiting.get(machine.position)
            self.waiting[machine.position] = Lanes(others.mask | rest.mask) if others else rest
        return lanes.where(flags)

    def _complete_copies(self):
        tracked, self._tracked = self._tracked, []
        for threads, numbers, phases, times, copies in tracked:
            done = self._observed[numbers] > phases
            if done.any():
                self._machine.shared.shadow.complete(threads[done], times[done], copies)
            if not done.all():
                self._tracked.append((threads[~done], numbers[~done], phases[~done], times[~done], copies))

    def time_out(self, idle):
        """Lets the suspended waits give false, unless they are past hope. `idle` says that nobody else can run."""
        self._timeouts += idle
        while self.waiting and self._timeouts <= _TIMEOUTS:
            position, lanes = self.waiting.popitem()
            self._machine.code[position].action.finish(self._machine, lanes)
            self._machine.resume(position + 1, lanes)

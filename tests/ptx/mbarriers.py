"""The mbarriers in shared memory: their phases, the order that they give, and the threads that wait for them."""

import numpy as np

from tests.ptx.clocks import MBARRIERS
from tests.ptx.faults import Deadlock, Race, Unsupported
from tests.ptx.threads import Lanes

_TAG = 0x7FFD_7FFD
"""An mbarrier's 8 bytes hold this above its number, so that a use of any other bytes is found."""
_MAX_COUNT = 2**20 - 1
_TIMEOUTS = 100
"""How many times in a row waits may give up, with nobody else able to run and no arrival."""
_RESET = ("_expected", "_pending", "_bytes", "_phase", "_observed", "_loaded", "_line", "_gathering", "_released")


class Mbarriers:
    """A wait that fails is suspended, and tried again when a phase completes. It gives false only by `time_out`.

    A phase completes when it lacks neither arrivals nor bytes. A TMA load delivers its bytes as it starts.
    """

    def __init__(self, machine):
        self._machine, self._numbers, self._places = machine, {}, {}
        self._expected, self._pending, self._bytes, self._phase, self._observed = np.zeros((5, 0), np.int64)
        """`_observed` is the count of the phases that some wait has seen complete."""
        self._loaded, self._line = np.zeros((2, 0), np.int64)
        """The count of the phases up to that of the last TMA load, and its line."""
        self._place, self._earlier = np.zeros((2, 0), np.int64)
        """Each one's place in the news, where its phases count on from those of `_earlier` ones at its address."""
        self._gathering, self._released = np.zeros((2, 0, machine.clocks.width), np.int32)
        """The news of the arrivals so far, and of those in complete phases."""
        self._tracked = []
        self.waiting, self._timeouts = {}, 0
        self._awaited = np.zeros(machine.threads.count, np.int64)

    def initialize(self, threads, addresses, counts):
        machine = self._machine
        self._check_counts(counts)
        offsets = machine.shared.locate(machine, threads, addresses, 8).tolist()
        numbers = np.array([self._numbers.setdefault(offset, len(self._numbers)) for offset in offsets])
        machine.shared.store(machine, threads, addresses, (_TAG << 32 | numbers)[:, None].view(np.uint8))
        for name in (*_RESET, "_place", "_earlier"):
            table = getattr(self, name)
            more = np.zeros((len(self._numbers) - len(table), *table.shape[1:]), table.dtype)
            setattr(self, name, np.concatenate([table, more]))
        self._check_loads(numbers, "its mbarrier is initialised again")
        self._earlier[numbers] += self._phase[numbers]
        for name in _RESET:
            getattr(self, name)[numbers] = 0
        self._expected[numbers] = self._pending[numbers] = counts
        within = addresses - machine.threads.shared_base[threads]
        places = [self._places.setdefault(address, len(self._places)) for address in within.tolist()]
        firsts = machine.clocks.first_mbarrier + MBARRIERS * machine.threads.rank[threads]
        self._place[numbers] = firsts + np.minimum(places, MBARRIERS - 1)

    def invalidate(self, threads, addresses):
        self._check_loads(self._find(threads, addresses), "its mbarrier is invalidated")
        self._machine.shared.store(self._machine, threads, addresses, np.zeros((len(threads), 8), np.uint8))

    def check_end(self):
        self._check_loads(np.arange(len(self._numbers)), "the block ends")

    def _check_loads(self, numbers, event):
        if (running := self._loaded[numbers] > self._observed[numbers]).any():
            line = self._line[numbers[running.argmax()]]
            raise Race(f"nobody has waited for the TMA load at line {line}, and {event}")

    @staticmethod
    def _check_counts(counts):
        if ((counts < 1) | (counts > _MAX_COUNT)).any():
            raise Deadlock(f"an mbarrier's count must be from 1 to {_MAX_COUNT}")

    def _find(self, threads, addresses, space="shared"):
        rows = self._machine.spaces[space].load(self._machine, threads, addresses, 8, atomic=True)
        return self._numbers_in(rows, threads, addresses)

    def _numbers_in(self, rows, threads, addresses):
        machine, held = self._machine, rows.view(np.int64)[:, 0]
        if (wrong := held >> 32 != _TAG).any():
            at = wrong.argmax()
            raise Deadlock(f"{machine.threads.name(threads[at])} finds no initialised mbarrier at {addresses[at]:#x}")
        return held & 0xFFFFFFFF

    def arrive(self, threads, space, addresses, counts):
        """Returns the phase that each thread arrives in."""
        self._check_counts(counts)
        return self._arrive(threads, self._find(threads, addresses, space), counts)

    def expect(self, threads, space, addresses, sizes):
        numbers = self._find(threads, addresses, space)
        np.add.at(self._bytes, numbers, sizes.astype(np.int64))
        if self._bytes.max() > _MAX_COUNT:
            raise Deadlock(f"an mbarrier cannot expect more than {_MAX_COUNT} bytes")
        self._complete(np.unique(numbers))

    def deliver(self, threads, space, addresses, size):
        """Counts a TMA load of each thread. Returns the places in the news, and the counts that say it is complete."""
        machine = self._machine
        # The wait for the phase tells that the load is done with the mbarrier, so no access stays on record.
        numbers = self._numbers_in(machine.spaces[space].peek(machine, threads, addresses, 8), threads, addresses)
        if len(self._places) >= MBARRIERS:
            raise Unsupported(f"a kernel with TMA loads must have fewer than {MBARRIERS} mbarriers")
        if (early := self._unseen(threads, numbers, self._phase[numbers])).any():
            raise Race(
                f"{machine.threads.name(threads[early.argmax()])} starts a TMA load for an mbarrier's next phase, and "
                "has not seen the last one complete: that one may get more bytes than it expects"
            )
        self._loaded[numbers], self._line[numbers], self._timeouts = self._phase[numbers] + 1, machine.line, 0
        np.subtract.at(self._bytes, numbers, size)
        self._complete(np.unique(numbers))
        return self._place[numbers], self._earlier[numbers] + self._loaded[numbers]

    def _unseen(self, threads, numbers, counts):
        """Which threads have not seen that many phases complete."""
        heard = self._machine.clocks.heard(threads, self._place[numbers])
        return (counts > 0) & (heard < self._earlier[numbers] + counts)

    def arrive_after_copies(self, threads, addresses, counts):
        """The arrival is made now. The threads' copies so far complete once a wait has seen its phase complete."""
        machine, numbers = self._machine, self._find(threads, addresses)
        times = machine.clocks.time(threads)
        phases = self._arrive(threads, numbers, np.full(len(threads), counts))
        self._tracked.append((threads, numbers, phases, times, machine.shared.shadow.copies_in_flight()))

    def _arrive(self, threads, numbers, counts):
        phases, self._timeouts = self._phase[numbers], 0
        distinct, index, news = self._machine.clocks.release(threads, numbers)
        self._pending[distinct] -= np.bincount(index, counts).astype(np.int64)
        if (early := (self._pending[numbers] < 0) | (self._observed[numbers] < phases)).any():
            who = self._machine.threads.name(threads[np.flatnonzero(early)[-1]])
            raise Race(f"{who} arrives in an mbarrier's next phase, before any wait has seen the last one complete")
        self._gathering[distinct] = np.maximum(self._gathering[distinct], news)
        self._complete(distinct)
        return phases

    def _complete(self, numbers):
        if len(complete := numbers[(self._pending[numbers] == 0) & (self._bytes[numbers] == 0)]):
            self._phase[complete] += 1
            self._pending[complete], self._released[complete] = self._expected[complete], self._gathering[complete]
            self._released[complete, self._place[complete]] = self._earlier[complete] + self._phase[complete]
            while self.waiting:
                self._machine.resume(*self.waiting.popitem())

    def wait(self, lanes, addresses, phases):
        """`phases` are the parities to wait for. Returns the lanes that need not, or None, and suspends the rest."""
        machine, threads = self._machine, lanes.threads
        self._awaited[threads] = numbers = self._find(threads, addresses)
        over = (self._phase[numbers] ^ phases.astype(np.int64)) & 1 == 1
        if over.any():
            self._check_parities(threads[over], numbers[over])
            machine.clocks.acquire(threads[over], self._released, numbers[over])
            self._observed[numbers[over]] = self._phase[numbers[over]]
            self._complete_copies()
        flags = lanes.spread(over)
        if rest := lanes.where(~flags):
            others = self.waiting.get(machine.position)
            self.waiting[machine.position] = Lanes(others.mask | rest.mask) if others else rest
        return lanes.where(flags)

    def _check_parities(self, threads, numbers):
        """Only a wait tells that TMA loads are complete, and one that skips a phase may pass two phases early."""
        counts = (self._phase[numbers] - 1) * (self._loaded[numbers] > 0)
        if (early := self._unseen(threads, numbers, counts)).any():
            raise Race(
                f"{self._machine.threads.name(threads[early.argmax()])} waits for a phase of TMA loads, and has not "
                "seen the one before it complete: the parity may match too early"
            )

    def awaited(self, position, thread):
        """What the phase lacks that a thread waits for at this position, as the end of a sentence."""
        if position not in self.waiting:
            return ""
        number = self._awaited[thread]
        size = self._bytes[number]
        bytes_ = f" and {size} bytes" if size > 0 else f" and has {-size} bytes too many" if size else ""
        return f" for phase {self._phase[number]} of an mbarrier, which lacks {self._pending[number]} arrivals{bytes_}"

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

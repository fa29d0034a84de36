"""The state spaces. An access moves a row of bytes for each thread, after a check of its bounds and alignment."""

import ctypes

import numpy as np

from tests.ptx.faults import Misaligned, OutOfBounds, Race
from tests.ptx.landings import Landings
from tests.ptx.proxy import CHUNK, AsyncProxy
from tests.ptx.races import Shadow
from tests.ptx.threads import RANK_SHIFT
from tests.ptx.types import UNDEFINED

WINDOWS = {"global": 0, "shared": 1 << 56, "local": 2 << 56, "param": 3 << 56, "const": 4 << 56}
"""Where each space lies among the generic addresses."""

_WIDEST = 32
_UNITS = {size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, _WIDEST)}


def _padded(size):
    return -(-size // _WIDEST) * _WIDEST


def _undefined(size):
    return np.full(size // 2, UNDEFINED, np.uint16).view(np.uint8)


class Space:
    """A subclass has a `name` and `data`, and says which accesses are `_outside` and at what `_offsets` they lie."""

    def locate(self, machine, threads, addresses, size):
        if np.count_nonzero(wrong := addresses & (size - 1)):
            raise Misaligned(self._describe(machine, threads, addresses, size, wrong, "misaligned"))
        return self._inside(machine, threads, addresses, size)

    def _inside(self, machine, threads, addresses, size):
        if np.count_nonzero(wrong := self._outside(threads, addresses, size)):
            raise OutOfBounds(self._describe(machine, threads, addresses, size, wrong, "out of bounds"))
        return self._offsets(threads, addresses)

    def _describe(self, machine, threads, addresses, size, wrong, problem):
        at = np.flatnonzero(wrong)[0]
        access = f"{size} bytes of {self.name} memory at {int(addresses[at]):#x}"
        return f"{problem}: {machine.threads.name(threads[at])} accesses {access}"

    def _outside(self, threads, addresses, size):
        return (addresses < 0) | (addresses > self.size - size)

    def get(self, offsets, size):
        return self.data.view(_UNITS[size]).take(offsets // size)[:, None].view(np.uint8)

    def put(self, offsets, rows):
        unit = _UNITS[rows.shape[1]]
        self.data.view(unit)[offsets // unit.itemsize] = rows.view(unit)[:, 0]

    def load(self, machine, threads, addresses, size, atomic=False):
        return self.get(self.locate(machine, threads, addresses, size), size)

    def store(self, machine, threads, addresses, rows, atomic=False):
        self.put(self.locate(machine, threads, addresses, rows.shape[1]), rows)

    def update(self, machine, threads, addresses, size, change):
        """An atomic. `change(old, chosen)` gives the new rows of the chosen threads. Returns the old rows."""
        offsets = self.locate(machine, threads, addresses, size)
        order = np.argsort(offsets, kind="stable")
        turn = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
        old = np.empty((len(order), size), np.uint8)
        for chosen in np.split(order[np.argsort(turn, kind="stable")], np.bincount(turn).cumsum()[:-1]):
            old[chosen] = rows = self.get(offsets[chosen], size)
            self.put(offsets[chosen], change(rows, chosen))
        return old


class Global(Space):
    """The memory of this process, in the given (start, end) ranges of addresses."""

    name = "global"

    def __init__(self, ranges):
        starts, ends = np.array([(0, 0), *sorted(ranges)], np.int64).T
        self._starts, self._ends = starts, np.maximum.accumulate(ends)
        self._base = int(starts[:2].max()) // _WIDEST * _WIDEST
        span = ctypes.c_char * _padded(int(self._ends[-1]) - self._base)
        self.data = np.frombuffer(span.from_address(self._base), np.uint8)

    def _outside(self, threads, addresses, size):
        return (addresses < 0) | (addresses > self._ends[self._starts.searchsorted(addresses, "right") - 1] - size)

    def _offsets(self, threads, addresses):
        return addresses - self._base

    def load_start(self, machine, threads, addresses, size, lengths):
        """Loads the first `lengths` bytes of each row, and gives zeros for the rest."""
        rows, whole = np.zeros((len(threads), size), np.uint8), lengths == size
        rows[whole] = self.load(machine, threads[whole], addresses[whole], size)
        for at in np.flatnonzero((lengths > 0) & ~whole):
            if addresses[at] % size:
                raise Misaligned(self._describe(machine, threads[at:], addresses[at:], size, [True], "misaligned"))
            start = self._inside(machine, threads[[at]], addresses[[at]], int(lengths[at]))[0]
            rows[at, : lengths[at]] = self.data[start : start + lengths[at]]
        return rows


class ReadOnly(Space):
    def __init__(self, name, content):
        self.name = name
        self.size, self.data = len(content), np.frombuffer(bytes(content).ljust(_padded(len(content))), np.uint8)

    def _offsets(self, threads, addresses):
        return addresses

    def put(self, offsets, rows):
        raise OutOfBounds(f"{self.name} memory cannot be written")


class Local(Space):
    name = "local"

    def __init__(self, threads, size):
        self.size, self.data = size, _undefined(threads.count * _padded(size))

    def _offsets(self, threads, addresses):
        return threads * _padded(self.size) + addresses


class Shared(Space):
    """The shared memory of each thread's own block."""

    name = "shared"

    def __init__(self, threads, size, clocks):
        self.size, self.data = size, _undefined(len(threads.blocks) * _padded(size))
        self._threads, self._starts = threads, threads.block * _padded(size) - threads.shared_base
        self.shadow = Shadow(threads, len(self.data), clocks)
        self.proxy = AsyncProxy(threads, len(self.data), self.shadow, clocks)
        self._landings = Landings(threads, len(self.data), clocks)

    def _outside(self, threads, addresses, size):
        if self._threads.cluster > 1:
            addresses = addresses - self._threads.shared_base[threads]
        return super()._outside(threads, addresses, size)

    def _offsets(self, threads, addresses):
        return self._starts[threads] + addresses

    def load(self, machine, threads, addresses, size, atomic=False):
        offsets = self.locate(machine, threads, addresses, size)
        self._landings.check(threads, offsets, "reads")
        self.shadow.read(threads, offsets, size, machine.line, atomic)
        return self.get(offsets, size)

    def store(self, machine, threads, addresses, rows, atomic=False):
        size = rows.shape[1]
        offsets = self.locate(machine, threads, addresses, size)
        self._check_write(threads, offsets)
        self.shadow.write(threads, offsets, self.get(offsets, size) != rows, machine.line, atomic)
        self.put(offsets, rows)
        if not atomic and np.count_nonzero(lost := self.get(offsets, size) != rows):
            at = np.argwhere(lost)[0, 0]
            names = machine.threads
            other = names.peer_name(threads[at], names.in_cluster[threads[offsets == offsets[at]][-1]])
            raise Race(f"{names.name(threads[at])} and {other} write different values to one place")

    def _check_write(self, threads, offsets, does="writes"):
        self.proxy.check_write(threads, offsets, does)
        self._landings.check(threads, offsets, does)

    def peek(self, machine, threads, addresses, size):
        """A load that is checked, and leaves no record."""
        offsets = self.locate(machine, threads, addresses, size)
        self.shadow.visible_writes(threads, offsets, size)
        return self.get(offsets, size)

    def load_later(self, machine, threads, addresses, reads):
        offsets = self.locate(machine, threads, addresses, CHUNK)
        self._landings.check(threads, offsets, "reads")
        self.proxy.start_read(reads, threads, offsets, machine.line, machine.unfenced_copies)
        return self.get(offsets, CHUNK)

    def land(self, machine, threads, addresses, rows, places, phases):
        """The chunks of TMA loads. `Landings` says what `places` and `phases` are."""
        offsets, does = self.locate(machine, threads, addresses, CHUNK), "starts a TMA load into"
        if not np.diff(np.sort(offsets)).all():
            raise Race("the TMA loads of several threads write the same shared memory")
        self._check_write(threads, offsets, does)
        self.shadow.hand_over(threads, offsets, CHUNK, does)
        self._landings.add(offsets, places, phases, machine.line)
        self.put(offsets, rows)

    def store_later(self, machine, threads, addresses, rows):
        self.store(machine, threads, addresses, rows)
        self.shadow.start_copy(threads, self._offsets(threads, addresses), rows.shape[1])

    def update(self, machine, threads, addresses, size, change):
        offsets = self.locate(machine, threads, addresses, size)
        self._check_write(threads, offsets)
        self.shadow.write(threads, offsets, np.ones((len(threads), size), bool), machine.line, True)
        return super().update(machine, threads, addresses, size, change)


class Distributed(Shared):
    """The same memory as `shared`, where an address may be in any block of the thread's cluster."""

    name = "cluster"

    def __init__(self, shared, visits):
        vars(self).update(vars(shared), _visits=visits)

    def _outside(self, threads, addresses, size):
        ranks, within = np.divmod(addresses, 1 << RANK_SHIFT)
        return (ranks < 0) | (ranks >= self._threads.cluster) | (within > self.size - size)

    def _blocks(self, threads, addresses):
        return self._threads.block[threads] - self._threads.rank[threads] + (addresses >> RANK_SHIFT)

    def _offsets(self, threads, addresses):
        self._visits.check_alive(threads, blocks := self._blocks(threads, addresses))
        return blocks * _padded(self.size) + addresses % (1 << RANK_SHIFT)

    def load(self, machine, threads, addresses, size, atomic=False):
        rows = super().load(machine, threads, addresses, size, atomic)
        self._visits.add(threads, self._blocks(threads, addresses))
        return rows

    def store(self, machine, threads, addresses, rows, atomic=False):
        super().store(machine, threads, addresses, rows, atomic)
        self._visits.add(threads, self._blocks(threads, addresses))

    def update(self, machine, threads, addresses, size, change):
        rows = super().update(machine, threads, addresses, size, change)
        self._visits.add(threads, self._blocks(threads, addresses))
        return rows


class Generic:
    """Passes each thread's access on to the space whose window it is in."""

    def __init__(self, spaces):
        self._spaces = {name: spaces[name] for name in WINDOWS} | {"shared": spaces["cluster"]}

    def _parts(self, addresses):
        windows = addresses >> 56 << 56
        windows[~np.isin(windows, list(WINDOWS.values()))] = WINDOWS["global"]
        for name, start in WINDOWS.items():
            if len(chosen := np.flatnonzero(windows == start)):
                yield self._spaces[name], chosen, addresses[chosen] - start

    def load(self, machine, threads, addresses, size, atomic=False):
        rows = np.empty((len(threads), size), np.uint8)
        for space, chosen, inside in self._parts(addresses):
            rows[chosen] = space.load(machine, threads[chosen], inside, size, atomic)
        return rows

    def store(self, machine, threads, addresses, rows, atomic=False):
        for space, chosen, inside in self._parts(addresses):
            space.store(machine, threads[chosen], inside, rows[chosen], atomic)

    def update(self, machine, threads, addresses, size, change):
        rows = np.empty((len(threads), size), np.uint8)
        for space, chosen, inside in self._parts(addresses):
            rows[chosen] = space.update(
                machine, threads[chosen], inside, size, lambda old, some, chosen=chosen: change(old, chosen[some])
            )
        return rows

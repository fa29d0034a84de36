"""Runs a batch of blocks. Threads at the same instruction run it together, as one operation on arrays."""

import math

import numpy as np

from tests.ptx.barriers import Barriers
from tests.ptx.clocks import Clocks
from tests.ptx.clusters import ClusterBarrier, Visits
from tests.ptx.faults import Deadlock, Divergence, Fault, Runaway
from tests.ptx.isa.table import Collective, Control, Jump
from tests.ptx.mbarriers import Mbarriers
from tests.ptx.memory import Distributed, Generic, Local, Shared
from tests.ptx.running import Running
from tests.ptx.threads import SPECIAL_REGISTERS, WARP, Lanes, ballot
from tests.ptx.types import undefined
from tests.ptx.warpgroups import Warpgroups

_PATIENCE = 64
"""How many times threads may go round loops before those further on get a turn."""


class Machine:
    """The threads furthest behind run first, which brings them together again after a branch.

    `ahead` is "first" or "last": that warp of each block runs as far as it can before the others move. With
    `unfenced_copies`, `wgmma` may read what `cp.async` wrote with no proxy fence between, as Triton's own code does.
    """

    def __init__(self, program, threads, spaces, shared_bytes, ahead, max_steps, unfenced_copies):
        self.code, self.labels, self.threads, self.steps_left = program.code, {*program.labels}, threads, max_steps
        self._program, self.unfenced_copies = program, unfenced_copies
        self.registers = [undefined(kind) for kind in program.register_kinds]
        for name, slot in program.special.items():
            self.registers[slot] = np.asarray(SPECIAL_REGISTERS[name](threads)).astype(np.uint32)
        self.live = Lanes(threads.in_block < math.prod(threads.shape))
        self.clocks = Clocks(threads)
        self.shared = Shared(threads, program.sizes["shared"] + shared_bytes, self.clocks)
        self.spaces = {**spaces, "shared": self.shared, "local": Local(threads, program.sizes["local"])}
        self.cluster_barrier, self._visits = ClusterBarrier(self), Visits(self) if threads.cluster > 1 else None
        self.spaces["cluster"] = Distributed(self.shared, self._visits) if self._visits else self.shared
        self.spaces["generic"] = Generic(self.spaces)
        self.barriers, self.mbarriers, self.warpgroups = Barriers(self), Mbarriers(self), Warpgroups(threads)
        self.running, self.position = Running(threads), 0
        self._ready, self._waiting = {}, {}
        self._leaders = None
        if ahead and threads.warps > 1:
            self._leaders = threads.in_block // WARP == {"first": 0, "last": threads.warps - 1}[ahead]

    @property
    def line(self):
        return self.code[self.position].statement.line

    def run(self):
        self.resume(0, self.live)
        turns, last = 0, -1
        while self._ready:
            key = min(self._ready)
            if key <= last:
                # A loop may be waiting for the threads beyond it.
                later = min((other for other in self._ready if other > last), default=None)
                if turns < _PATIENCE:
                    turns += 1
                elif later is None:
                    turns = 0
                    self.mbarriers.time_out(idle=False)
                else:
                    key = later
            last, self.position = key, key % len(self.code)
            try:
                self._run(self._ready.pop(key))
            except Fault as fault:
                raise fault.at(self.code[self.position].statement) from None
            if not self._ready:
                self.mbarriers.time_out(idle=True)
        if self.live.count:
            raise self._deadlock()
        self.warpgroups.check_parts(self.code)
        self.mbarriers.check_end()
        self.shared.proxy.check_end()

    def resume(self, position, lanes):
        """Makes threads ready to run from an instruction."""
        if lanes is None:
            return
        if self._leaders is None:
            self._join(self._ready, position, lanes)
            return
        for key, flags in ((position, self._leaders), (position + len(self.code), ~self._leaders)):
            if part := lanes.where(flags):
                self._join(self._ready, key, part)

    def exit(self, lanes):
        self.live = Lanes(self.live.mask & ~lanes.mask)
        self.barriers.settle()
        self.cluster_barrier.settle()
        if self._visits:
            self._visits.check_exits()
        while self._waiting:
            self.resume(*self._waiting.popitem())

    @staticmethod
    def _join(groups, key, lanes):
        groups[key] = Lanes(groups[key].mask | lanes.mask) if key in groups else lanes

    def _run(self, lanes):
        """Runs up to a label, or through the next instruction that may part the threads."""
        code, labels, registers, start = self.code, self.labels, self.registers, self.position
        if self.steps_left < 0:
            raise Runaway("the kernel is still running after all the instructions that it was allowed")
        lanes.whole, accumulators = lanes.count == self.live.count, self.running.accumulators
        while True:
            instruction = code[self.position]
            action = instruction.action
            flags = instruction.guard(registers) if instruction.guard else None
            active = lanes if flags is None else lanes.where(flags)
            if accumulators and active:
                self.running.check(instruction.uses, active)
            if active is None:
                pass
            elif not isinstance(action, Collective | Control):
                action(self, active)
            elif isinstance(action, Collective) and self._gathered(action, active) is active is lanes:
                action.step(self, active)
            else:
                if active is not lanes:
                    self.resume(self.position + 1, lanes.where(~flags))
                    labels.add(self.position + 1)
                    if isinstance(action, Jump):
                        self._check_split(lanes, active)
                if isinstance(action, Control):
                    action.transfer(self, active)
                else:
                    self._meet(action, active)
                break
            self.position += 1
            if self.position in labels:
                self.resume(self.position, lanes)
                break
        self.steps_left -= self.position - start + 1

    def _check_split(self, lanes, taken):
        splits_a_warp = np.any((ballot(taken.mask) != 0) & (ballot(lanes.mask & ~taken.mask) != 0))
        if splits_a_warp and (aligned := self._program.convergence.reached_apart(self.position)):
            raise Divergence(f"the branch at line {self.line} splits a warp, which need not be whole here").at(aligned)

    def _gathered(self, action, lanes):
        """Those of the threads that have with them all the live ones that they name."""
        members, threads = action.members(self.registers), self.threads
        is_everyone = len(members) == 1 and members[0] == 2**WARP - 1
        if not is_everyone and (strangers := lanes.where(members >> threads.lane & 1 == 0)):
            raise Deadlock(f"{threads.name(strangers.threads[0])} is not in its own member mask")
        if lanes.whole:
            return lanes
        return lanes.where(ballot(self.live.mask & ~lanes.mask)[threads.warp] & members == 0)

    def _meet(self, action, lanes):
        self._join(self._waiting, self.position, lanes)
        here = self._waiting.pop(self.position)
        here.whole = here.count == self.live.count
        ready = self._gathered(action, here)
        if rest := here.where(~ready.mask) if ready else here:
            self._waiting[self.position] = rest
        if ready:
            action.step(self, ready)
            self.resume(self.position + 1, ready)

    def _deadlock(self):
        waiting = {**self._waiting, **self.barriers.waiting(), **self.mbarriers.waiting, **self.cluster_barrier.waiting}
        stuck = sorted(waiting.items())
        lines = [
            f"{lanes.count} threads, such as {self.threads.name(lanes.threads[0])}, wait at line "
            f"{self.code[position].statement.line}{self.mbarriers.awaited(position, lanes.threads[0])}"
            f"{self.cluster_barrier.awaited(position, lanes.threads[0])}"
            for position, lanes in stuck
        ]
        return Deadlock(f"a barrier cannot complete: {'; '.join(lines)}").at(self.code[stuck[0][0]].statement)

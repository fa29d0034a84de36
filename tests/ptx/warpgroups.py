"""Checks that the four warps of each warpgroup keep to the rules of the instructions that they share."""

import numpy as np

from tests.ptx.faults import Deadlock, Race, Unsupported
from tests.ptx.threads import WARP

GROUP = 4
"""The warps in a warpgroup."""


class Warpgroups:
    """A warp does its part of such an instruction without waiting for the others. Methods take warps' first lanes."""

    def __init__(self, threads):
        self._threads, warps = threads, threads.count // WARP
        self._runs = {}
        """For the position of each shared instruction, how many times each warp has run it."""
        self._fenced, self._registers = np.zeros(warps, bool), np.zeros(warps, np.int64)

    def take_part(self, leaders, position):
        if position not in self._runs:
            self._runs[position] = np.zeros(len(self._fenced), np.int64)
        self._runs[position][self._threads.warp[leaders]] += 1

    def check_parts(self, code):
        for position, runs in self._runs.items():
            by_block = np.pad(runs.reshape(-1, self._threads.warps), ((0, 0), (0, -self._threads.warps % GROUP)))
            if np.ptp(by_block.reshape(-1, GROUP), axis=1).any():
                raise Deadlock("the instruction needs all four warps of a warpgroup").at(code[position].statement)

    def fence(self, leaders):
        self._fenced[self._threads.warp[leaders]] = True

    def check_fence(self, leaders):
        if not self._fenced[self._threads.warp[leaders]].all():
            raise Race("a warp's first wgmma has no wgmma.fence before it")

    def set_registers(self, leaders, count, grows):
        held = self._registers[self._threads.warp[leaders]]
        if (wrong := (held > 0) & (held > count if grows else held < count)).any():
            raise Unsupported(f"{held[wrong][0]} registers cannot {'grow' if grows else 'shrink'} to {count}")
        self._registers[self._threads.warp[leaders]] = count

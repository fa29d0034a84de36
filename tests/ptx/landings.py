"""The bytes of shared memory that TMA loads wrote. Only a thread that has seen their phase complete may touch them."""

import numpy as np

from tests.ptx.faults import Race
from tests.ptx.proxy import CHUNK


class Landings:
    """For each chunk, its last load: the place of the mbarrier in the news, and the count of phases to have seen."""

    def __init__(self, threads, size, clocks):
        self._threads, self._clocks, self._any = threads, clocks, False
        self._place, self._phases, self._line = np.zeros((3, size // CHUNK), np.int32)

    def add(self, offsets, places, phases, line):
        chunks, self._any = offsets // CHUNK, True
        self._place[chunks], self._phases[chunks], self._line[chunks] = places, phases, line

    def check(self, threads, offsets, does):
        if not self._any or not (needed := self._phases.take(chunks := offsets // CHUNK)).any():
            return
        if (early := self._clocks.heard(threads, self._place.take(chunks)) < needed).any():
            at = early.argmax()
            raise Race(
                f"{self._threads.name(threads[at])} {does} shared memory that a TMA load writes at line "
                f"{self._line[chunks[at]]}, and has not seen that load's phase complete"
            )

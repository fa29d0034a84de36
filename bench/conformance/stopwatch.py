"""Times a call on a card that other processes use too, from a host that they keep busy."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

REPEATS = 9
PATIENCE_US = 60e3
"""From the second on, a call's repeats end once they have taken this long in all."""
ROUNDS = 6
"""The most times that the repeats are made, while the card is shared."""
LEADS = (300_000, 1_200_000, 4_800_000, 19_200_000)
"""Cycles for which the card may wait before a call, so that the host has queued all of it by then."""
_FLUSH_BYTES = 128 << 20
_PROBES = 64
"""Together they last longer than the driver lets a process keep the card from another."""


class Timing(NamedTuple):
    microseconds: float
    is_disturbed: bool


class Card:
    """The measurements themselves. On the CPU they mean nothing."""

    def __init__(self, device: torch.device) -> None:
        self.is_real = device.type == "cuda"
        self.flush = torch.empty(_FLUSH_BYTES * self.is_real, dtype=torch.uint8, device=device)

    def time(self, call: Callable[[], object], lead: int) -> Timing:
        """With L2 flushed. Disturbed if the card came to the call before the host had finished it."""
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        self.flush.zero_()
        if self.is_real:
            torch.cuda._sleep(lead)
        start.record()
        call()
        end.record()
        was_late = self.is_real and start.query()
        end.synchronize()
        return Timing(start.elapsed_time(end) * 1e3, was_late)

    def is_shared(self) -> bool:
        """Whether a run of equal jobs has a gap, which is another process's turn."""
        if not self.is_real:
            return False
        marks = [torch.cuda.Event(True) for _ in range(_PROBES)]
        torch.cuda._sleep(LEADS[2])
        for mark in marks:
            self.flush.zero_()
            mark.record()
        marks[-1].synchronize()
        gaps = [first.elapsed_time(second) for first, second in itertools.pairwise(marks)]
        return max(gaps) > 3 * statistics.median(gaps)

    def rest(self) -> None:
        time.sleep(0.1)


def measure(card: Card, call: Callable[[], object], reset: Callable[[], None]) -> Timing:
    """The lower quartile of the repeats. Where every round was disturbed, that of the fastest."""
    disturbed = []
    for _ in range(ROUNDS):
        was_shared = card.is_shared()
        microseconds, was_late = _round(card, call, reset)
        if not was_shared and not card.is_shared():
            return Timing(min([microseconds, *disturbed]), was_late)
        disturbed.append(microseconds)
        card.rest()
    return Timing(min(disturbed), True)


def _round(card: Card, call: Callable[[], object], reset: Callable[[], None]) -> Timing:
    """A call that waits for the card is late whatever its lead, and counts with the longest."""
    times, leads = list[Timing](), list(LEADS)
    while len(times) < REPEATS and (len(times) < 2 or sum(x.microseconds for x in times) < PATIENCE_US):
        reset()
        timing = card.time(call, leads[0])
        if timing.is_disturbed and len(leads) > 1:
            del leads[0]
        else:
            times.append(timing)
    return sorted(times)[len(times) // 4]

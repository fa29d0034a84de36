"""The registers that a `wgmma` is still using: its accumulators, and its A if that is in registers."""

import numpy as np

from tests.ptx.faults import Race
from tests.ptx.threads import ballot


class Running:
    """A register in use has a claim. For each warp, that holds the count of groups which must be complete before the
    register is free, and the line of the product.

    A plain `mov` is taken to be coalesced away, so its target gets the claims of its source and loses its own.
    """

    def __init__(self, threads):
        self._threads, warps = threads, len(threads.blocks) * threads.warps
        self._committed, self._complete = np.zeros((2, warps), np.int64)
        self._free = np.zeros((2, warps), np.int64)
        self.accumulators, self._operands = {}, {}
        """The claims, by the slots of the registers. No claim is ever changed, so registers share them."""

    def start(self, lanes, line, accumulators, operands):
        claim = np.stack([self._committed + 1, np.full_like(self._committed, line)])
        self._assign(self.accumulators, accumulators, claim, lanes)
        self._assign(self._operands, operands, claim, lanes)

    def _assign(self, claims, slots, claim, lanes):
        merged, warps = {}, None if lanes.whole else ballot(lanes.mask) != 0
        for slot in slots:
            old = claims.get(slot, self._free)
            if id(old) not in merged:
                merged[id(old)] = old, claim if warps is None else np.where(warps, claim, old)
            claims[slot] = merged[id(old)][1]

    def commit(self, lanes):
        self._committed += ballot(lanes.mask) != 0

    def wait(self, lanes, pending):
        np.maximum(self._complete, (self._committed - pending) * (ballot(lanes.mask) != 0), out=self._complete)
        for claims in (self.accumulators, self._operands):
            distinct = {id(claim): claim for claim in claims.values()}
            over = {key for key, claim in distinct.items() if (claim[0] <= self._complete).all()}
            for slot in [slot for slot, claim in claims.items() if id(claim) in over]:
                del claims[slot]

    def check(self, uses, lanes):
        """To be called before each instruction, while there are `accumulators`."""
        if uses.copy:
            target, source = uses.copy
            for claims in (self.accumulators, self._operands):
                if source in claims or target in claims:
                    self._assign(claims, (target,), claims.get(source, self._free), lanes)
            return
        if not self.accumulators.keys().isdisjoint(uses.touched):
            self._refuse(self.accumulators, uses.touched, lanes, "uses an accumulator")
        if self._operands and not self._operands.keys().isdisjoint(uses.written):
            self._refuse(self._operands, uses.written, lanes, "overwrites the A operand")

    def _refuse(self, claims, slots, lanes, does):
        warps = ballot(lanes.mask) != 0
        for groups, lines in {id(claims[slot]): claims[slot] for slot in slots if slot in claims}.values():
            if (early := warps & (groups > self._complete)).any():
                who = self._threads.name(lanes.threads[early[self._threads.warp[lanes.threads]].argmax()])
                raise Race(f"{who} {does} of the wgmma at line {lines[early.argmax()]}, which is not waited for")

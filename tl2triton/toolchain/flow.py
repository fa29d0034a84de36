"""The control flow of machine code. The order of a listing says little: ptxas moves waits and roles out of line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tl2triton.toolchain.instructions import Instruction

Fact = TypeVar("Fact")

_ENDS = ("BRA", "BRX", "EXIT", "RET", "BPT.TRAP")


class Loop(NamedTuple):
    head: int
    body: frozenset[int]


class Flow:
    """A graph of the positions in `code`."""

    def __init__(self, code: Sequence[Instruction]) -> None:
        self.code = code
        places = {instruction.address: n for n, instruction in enumerate(code)}
        self.after = [self._successors(n, places) for n in range(len(code))]
        self._link_tables()
        self.order = self._reached(0, set())[::-1]
        """What can run. Only an edge that closes a loop leads to an earlier place in this list."""
        self.rank = {n: rank for rank, n in enumerate(self.order)}
        self.before: dict[int, list[int]] = defaultdict(list)
        for n in self.order:
            for following in self.after[n]:
                self.before[following].append(n)

    def loops(self) -> Iterator[Loop]:
        for head in self.order:
            pending = [n for n in self.before[head] if self.rank[n] >= self.rank[head]]
            if not pending:
                continue
            body = {head}
            while pending:
                if (n := pending.pop()) not in body and self.rank[n] > self.rank[head]:
                    body.add(n)
                    pending += self.before[n]
            yield Loop(head, frozenset(body))

    def facts(
        self,
        step: Callable[[Instruction, frozenset[Fact]], frozenset[Fact]],
        within: Collection[int] | None = None,
        repeats: bool = False,
    ) -> dict[int, frozenset[Fact]]:
        """What holds before each instruction on some path. Paths go round loops only with `repeats`."""
        order = self.order if within is None else sorted(within, key=self.rank.__getitem__)
        held = dict.fromkeys(order, frozenset[Fact]())
        stale = set(order)
        while stale:
            for n in filter(stale.__contains__, order):
                stale.remove(n)
                left = step(self.code[n], held[n])
                for following in self.after[n]:
                    is_open = following in held and (repeats or self.rank[following] > self.rank[n])
                    if is_open and not left <= held[following]:
                        held[following] = held[following] | left if held[following] else left
                        stale.add(following)
        return held

    def _successors(self, n: int, places: dict[int, int]) -> list[int]:
        x = self.code[n]
        jumps = x.name.startswith(("BRA", "CALL.REL")) and "0x" in x.operands and x.last_number in places
        is_conditional = x.guard or re.match(r"!?U?P\d|~?UR", x.operands)
        goes_on = n + 1 < len(self.code) and (is_conditional or not x.name.startswith(_ENDS))
        return [*([places[x.last_number]] if jumps else ()), *([n + 1] if goes_on else ())]

    def _link_tables(self) -> None:
        """A jump through a table, as to a warp's role, is taken to lead to the code that nothing else reaches."""
        tables = [n for n, x in enumerate(self.code) if x.name.startswith("BRX")]
        if not tables:
            return
        seen: set[int] = set()
        self._reached(0, seen)
        entered = {following for successors in self.after for following in successors}
        for n in sorted(range(len(self.code)), key=entered.__contains__):
            if n not in seen:
                self.after[max((table for table in tables if table < n), default=tables[0])].append(n)
                self._reached(n, seen)

    def _reached(self, start: int, seen: set[int]) -> list[int]:
        """What `start` leads to and is not yet `seen`, in post-order."""
        seen.add(start)
        found, path = [], [(start, iter(self.after[start]))]
        while path:
            n = next((n for n in path[-1][1] if n not in seen), None)
            if n is None:
                found.append(path.pop()[0])
            else:
                seen.add(n)
                path.append((n, iter(self.after[n])))
        return found

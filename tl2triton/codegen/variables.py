"""Names the variables of a jit function. One takes over another's name once Triton can no longer see that one's value.

Triton carries a name round a loop, or out of a branch, if it was bound before; and then its type may not change. So a
name passes on only within one block, or after the block that bound it has ended.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tl2triton.codegen.names import Names
from tl2triton.lir.nodes import Assign, Block, Loop, Stmt, Symbol
from tl2triton.lir.visit import blocks, operands, symbols_in

Path = tuple[int, ...]
"""A statement's position in the top block, then for each level inwards the block's number and the position in it."""


@dataclass
class _Life:
    """The statements that first and last mention a variable, in the innermost block that holds all that do."""

    block: Path
    first: int
    last: int
    starts_whole: bool
    """Whether the first is its own assignment or loop, and not a branch that sets it in each arm."""
    is_index: bool = False
    is_read: bool = False

    def reach(self, place: Path) -> None:
        while place[: len(self.block)] != self.block:
            self.block, self.first, self.starts_whole = self.block[:-2], self.block[-2], False
        self.last = place[len(self.block)]


class Variables:
    def __init__(self, names: Names, body: Block, reuse: bool) -> None:
        """Without `reuse`, only loops side by side share a name."""
        self._names, self._reuse = names, reuse
        self._lives: dict[Symbol, _Life] = {}
        self._given: dict[Symbol, str] = {}
        self._holders: dict[str, list[tuple[str, list[_Life]]]] = {}
        """For each hint, the names that were made of it, and who has had each."""
        self._survey(body, ())

    def _survey(self, body: Block, block: Path) -> None:
        for position, stmt in enumerate(body):
            place = (*block, position)
            for symbol in symbols_in(operands(stmt)):
                if life := self._lives.get(symbol):
                    life.reach(place)
                    life.is_read = True
            for symbol in _bound_by(stmt):
                new = _Life(block, position, position, starts_whole=True, is_index=isinstance(stmt, Loop))
                self._lives.setdefault(symbol, new).reach(place)
            for number, inner in enumerate(blocks(stmt)):
                self._survey(inner, (*place, number))

    def parameter(self, symbol: Symbol) -> str:
        self._given[symbol] = self._names.fresh(symbol.hint, jit=True)
        return self._given[symbol]

    def name(self, symbol: Symbol) -> str:
        """Variables are named in the order of their first assignments."""
        if symbol not in self._given:
            life = self._lives.get(symbol)
            self._given[symbol] = self._choose(symbol, life) if life else self.parameter(symbol)
        return self._given[symbol]

    def _choose(self, symbol: Symbol, life: _Life) -> str:
        hints = [symbol.hint, *symbol.spares]
        if life.is_index and not life.is_read:
            hints = [f"_{symbol.hint.removeprefix('_')}"]
        if not (self._reuse or life.is_index):
            return self._names.fresh(symbol.hint, jit=True)
        for hint in hints:
            if name := self._taken_over(hint, life, only_plain=True):
                return name
            if hint not in self._names and hint not in self._holders:
                return self._fresh(hint, life)
        return self._taken_over(hints[0], life, only_plain=False) or self._fresh(hints[0], life)

    def _fresh(self, hint: str, life: _Life) -> str:
        name = self._names.fresh(hint, jit=True)
        self._holders.setdefault(hint, []).append((name, [life]))
        return name

    def _taken_over(self, hint: str, life: _Life, only_plain: bool) -> str | None:
        for name, lives in self._holders.get(hint, ())[: 1 if only_plain else None]:
            if all(self._is_over(old, life) for old in lives):
                lives[:] = [*(old for old in lives if old.block != life.block), life]
                return name
        return None

    def _is_over(self, old: _Life, new: _Life) -> bool:
        if old.block == new.block:
            return new.starts_whole and old.last < new.first + (not new.is_index)
        if not self._reuse:
            return False
        for depth, (before, now) in enumerate(zip(old.block, (*new.block, new.first), strict=False)):
            if before != now:
                # At an odd depth they are in the two arms of a branch, and Triton merges a name that both bind.
                return depth % 2 == 0 and before < now
        return False


def _bound_by(stmt: Stmt) -> Collection[Symbol]:
    return (stmt.target,) if isinstance(stmt, Assign) else (stmt.index,) if isinstance(stmt, Loop) else ()

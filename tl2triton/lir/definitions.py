"""Which assignment gave a variable the value that a statement reads."""

from __future__ import annotations

from collections import defaultdict

from tl2triton.lir.nodes import Assign, Block, Loop, Stmt, Symbol, While
from tl2triton.lir.visit import assigned, blocks, operands, symbols_in


class Definitions:
    """Reaching definitions. Where paths merge before a read, any assignment to the variable is taken to reach it."""

    def __init__(self, body: Block) -> None:
        self.assignments: dict[Symbol, list[Assign]] = defaultdict(list)
        self.readers: dict[Assign | Symbol, list[Stmt]] = defaultdict(list)
        """The statements that read one assignment's value; and for a variable, those that read it after a merge."""
        self._only: dict[tuple[Stmt, Symbol], Assign] = {}
        self._visit(body, {})

    def _visit(self, body: Block, latest: dict[Symbol, Assign]) -> None:
        for stmt in body:
            for symbol in assigned(stmt.body) if isinstance(stmt, Loop | While) else ():
                latest.pop(symbol, None)
            for symbol in symbols_in(operands(stmt)):
                self.readers[latest.get(symbol, symbol)].append(stmt)
                if symbol in latest:
                    self._only[stmt, symbol] = latest[symbol]
            if isinstance(stmt, Assign):
                latest[stmt.target] = stmt
                self.assignments[stmt.target].append(stmt)
            for block in blocks(stmt):
                self._visit(block, latest)
                for symbol in assigned(block):
                    latest.pop(symbol, None)

    def only(self, stmt: Stmt, symbol: Symbol) -> Assign | None:
        """The assignment whose value `stmt` reads on every path, if there is one."""
        return self._only.get((stmt, symbol))

"""Removes the statements of lowered code that nothing depends on.

A read depends on every assignment that may reach it. A loop may run no times and a branch may be skipped, so the
assignment before either stays whenever the variable is read afterwards, which is also what Triton needs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tl2triton.lir.nodes import (
    Assign,
    Block,
    Call,
    Do,
    If,
    Loop,
    Lowered,
    LoweredFunction,
    Return,
    Stmt,
    Symbol,
    Value,
    While,
)
from tl2triton.lir.ops import Effect, Trait, call
from tl2triton.lir.visit import assigned, blocks, effect_of, has_trait, operands, reads_in, values_in


@dataclass(eq=False)
class _Need:
    """A statement, a variable's value, or a meeting of such values; and what it needs in turn."""

    needs: list[_Need | None] = field(default_factory=list)
    live: bool = False


@dataclass
class _Entry:
    stmt: Stmt
    run: _Need
    result: _Need
    blocks: list[list[_Entry]]


class _Graph:
    def __init__(self) -> None:
        self.roots: list[_Need | None] = []
        self._reaching: dict[Symbol, _Need | None] = {}

    def block(self, body: Block, parent: _Need | None) -> list[_Entry]:
        return [self._stmt(stmt, parent) for stmt in body]

    def _stmt(self, stmt: Stmt, parent: _Need | None) -> _Entry:
        run = _Need([parent])
        entry = _Entry(stmt, run, _Need([run]), [])
        if not isinstance(stmt, While):
            self._read(stmt, run)
        # A while loop may be waiting for another program, so it always stays.
        if isinstance(stmt, Do | Return | While):
            self.roots.append(run)
        if isinstance(stmt, Assign):
            self._reaching[stmt.target] = entry.result
        elif isinstance(stmt, Loop | While):
            heads = {symbol: _Need([self._reaching.get(symbol)]) for symbol in assigned(stmt.body)}
            self._reaching.update(heads)
            if isinstance(stmt, While):
                self._read(stmt, run)
            entry.blocks.append(self.block(stmt.body, run))
            for symbol, head in heads.items():
                head.needs.append(self._reaching.get(symbol))
            self._reaching.update(heads)
        elif isinstance(stmt, If):
            before = {symbol: self._reaching.get(symbol) for symbol in assigned([stmt])}
            after = {symbol: _Need() for symbol in before}
            for block in blocks(stmt):
                self._reaching.update(before)
                entry.blocks.append(self.block(block, run))
                for symbol, meeting in after.items():
                    meeting.needs.append(self._reaching[symbol])
            self._reaching.update(after)
        return entry

    def _read(self, stmt: Stmt, run: _Need) -> None:
        for value in values_in(operands(stmt)):
            if isinstance(value, Symbol):
                run.needs.append(self._reaching.get(value))
            elif effect_of(value) is Effect.ACTS:
                self.roots.append(run)


def remove_dead_code(lowered: Lowered) -> Lowered:
    graph = _Graph()
    entries = graph.block(lowered.body, None)
    pending = graph.roots
    while pending:
        need = pending.pop()
        if need and not need.live:
            need.live = True
            pending += need.needs
    return replace(lowered, body=_kept(entries))


def remove_unused_arguments(lowered: Lowered) -> Lowered:
    """A device function keeps its parameters, since its callers are not ours."""
    if isinstance(lowered, LoweredFunction):
        return lowered
    reads = reads_in(lowered.body)
    return replace(lowered, args=tuple(arg for arg in lowered.args if reads[arg.symbol]))


def _kept(entries: list[_Entry]) -> Block:
    return tuple(_trimmed(entry) for entry in entries if entry.run.live)


def _trimmed(entry: _Entry) -> Stmt:
    stmt = entry.stmt
    inner = [_kept(block) for block in entry.blocks]
    if isinstance(stmt, Assign) and not entry.result.live:
        return Do(stmt.value, loc=stmt.loc)
    if isinstance(stmt, If):
        body, orelse = inner
        if orelse and not body:
            return If(_negated(stmt.condition), orelse, loc=stmt.loc)
        return replace(stmt, body=body, orelse=orelse)
    return replace(stmt, body=inner[0]) if isinstance(stmt, Loop | While) else stmt


def _negated(condition: Value) -> Value:
    if isinstance(condition, Call) and condition.op in ("==", "!="):
        return replace(condition, op="!=" if condition.op == "==" else "==")
    if has_trait(condition, Trait.COMPARES):
        return call("not", condition.type, condition)
    return call("==", condition.type, condition, 0)

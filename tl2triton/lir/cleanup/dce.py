"""Removes the steps of lowered code that nothing depends on.

A read depends on every assignment that may reach it. A loop may run no times and a branch may be skipped, so the
assignment before either stays whenever the variable is read afterwards, which is also what Triton needs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tl2triton.lir.nodes import Assign, Branch, Do, Loop, Operator, Repeat, Step, Steps, Symbol, Value, operator
from tl2triton.lir.visit import COMPARISONS, Effect, assigned, blocks, effect_of, operands, values_in


@dataclass(eq=False)
class _Need:
    """A step, a variable's value, or a meeting of such values; and what it needs in turn."""

    needs: list[_Need | None] = field(default_factory=list)
    live: bool = False


@dataclass
class _Entry:
    step: Step
    run: _Need
    result: _Need
    blocks: list[list[_Entry]]


class _Graph:
    def __init__(self) -> None:
        self.roots: list[_Need | None] = []
        self._reaching: dict[Symbol, _Need | None] = {}

    def block(self, body: Steps, parent: _Need | None) -> list[_Entry]:
        return [self._step(step, parent) for step in body]

    def _step(self, step: Step, parent: _Need | None) -> _Entry:
        run = _Need([parent])
        entry = _Entry(step, run, _Need([run]), [])
        if not isinstance(step, Repeat):
            self._read(step, run)
        # A while loop may be waiting for another program, so it always stays.
        if isinstance(step, Do | Repeat) or (isinstance(step, Assign) and step.effect):
            self.roots.append(run)
        if isinstance(step, Assign):
            self._reaching[step.target] = entry.result
        elif isinstance(step, Loop | Repeat):
            heads = {symbol: _Need([self._reaching.get(symbol)]) for symbol in assigned(step.body)}
            self._reaching.update(heads)
            if isinstance(step, Repeat):
                self._read(step, run)
            entry.blocks.append(self.block(step.body, run))
            for symbol, head in heads.items():
                head.needs.append(self._reaching.get(symbol))
            self._reaching.update(heads)
        elif isinstance(step, Branch):
            before = {symbol: self._reaching.get(symbol) for symbol in assigned([step])}
            after = {symbol: _Need() for symbol in before}
            for block in blocks(step):
                self._reaching.update(before)
                entry.blocks.append(self.block(block, run))
                for symbol, meeting in after.items():
                    meeting.needs.append(self._reaching[symbol])
            self._reaching.update(after)
        return entry

    def _read(self, step: Step, run: _Need) -> None:
        for value in values_in(operands(step)):
            if isinstance(value, Symbol):
                run.needs.append(self._reaching.get(value))
            elif effect_of(value) is Effect.ACTS:
                self.roots.append(run)


def drop_dead(body: Steps) -> Steps:
    graph = _Graph()
    entries = graph.block(body, None)
    pending = graph.roots
    while pending:
        need = pending.pop()
        if need and not need.live:
            need.live = True
            pending += need.needs
    return _kept(entries)


def _kept(entries: list[_Entry]) -> Steps:
    return tuple(_trimmed(entry) for entry in entries if entry.run.live)


def _trimmed(entry: _Entry) -> Step:
    step = entry.step
    inner = [_kept(block) for block in entry.blocks]
    if isinstance(step, Assign) and not entry.result.live:
        return Do(step.value, loc=step.loc)
    if isinstance(step, Branch):
        body, orelse = inner
        if orelse and not body:
            return Branch(_negated(step.condition), orelse, loc=step.loc)
        return replace(step, body=body, orelse=orelse)
    return replace(step, body=inner[0]) if isinstance(step, Loop | Repeat) else step


def _negated(condition: Value) -> Value:
    if isinstance(condition, Operator) and condition.spelling in ("==", "!="):
        return Operator("!=" if condition.spelling == "==" else "==", condition.args)
    if isinstance(condition, Operator) and condition.spelling in COMPARISONS:
        return operator("not", condition)
    return operator("==", condition, 0)

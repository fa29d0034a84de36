"""Finds the loops that ptxas 12, which Triton 3.6 to 3.9 ship, would miscompile for sm_90.

It reuses the registers of a product's left operand after the product, even if they keep their value from one
iteration to the next, when an inner loop follows in the same iteration. The wait for a TMA load is such a loop.
A left operand that comes straight from a load stays in shared memory, and is safe.
"""

from __future__ import annotations

from collections import Counter

from tl2triton.ir.lowered import (
    Assign,
    Attribute,
    Call,
    Loop,
    Repeat,
    Step,
    Steps,
    Symbol,
    UserFunction,
    Value,
    call,
    parts,
)
from tl2triton.passes.tidy_steps import (
    assigned,
    callee,
    map_blocks,
    map_operands,
    operands,
    symbols_in,
    values_in,
    walk,
    with_parts,
)

_MAY_LOOP = ("sin", "cos", "tan", "fmod", "atomic_extreme_16", "grid_sync")


def _uses_tma(value: Value) -> bool:
    is_method = isinstance(value, Call) and isinstance(value.function, Attribute)
    return is_method and callee(value) in ("load", "store", "atomic_add")


class Hazards:
    """The products of a lowered body whose left operand may stay in registers around a loop."""

    def __init__(self, body: Steps) -> None:
        self.body = body
        self._counts = Counter(assigned(body))
        self._definitions = {step.target: step.value for step in walk(body) if isinstance(step, Assign)}
        self.with_tma = False
        """Whether one of them shares its loop with a TMA access."""
        self._with_loops: set[Value] = set()
        for loop in walk(body):
            if isinstance(loop, Loop | Repeat) and (products := self._pinned(loop)):
                inside = list(values_in(value for step in walk(loop.body) for value in operands(step)))
                self.with_tma |= any(map(_uses_tma, inside))
                nested = any(isinstance(step, Loop | Repeat) for step in walk(loop.body))
                if nested or any(isinstance(node, UserFunction) or callee(node) in _MAY_LOOP for node in inside):
                    self._with_loops.update(products)

    def _pinned(self, loop: Loop | Repeat) -> list[Value]:
        changing = set(assigned((loop,)))
        found: list[Value] = []
        for step in walk(loop.body):
            for dot in values_in(operands(step)):
                if isinstance(dot, Call) and callee(dot) == "dot" and changing.isdisjoint(symbols_in(dot.args[:1])):
                    found += [] if self._is_loaded(dot.args[0]) else [dot]
            if isinstance(step, Assign):
                (changing.discard if changing.isdisjoint(symbols_in([step.value])) else changing.add)(step.target)
        return found

    def _is_loaded(self, value: Value) -> bool:
        if isinstance(value, Symbol):
            return self._counts[value] == 1 and self._is_loaded(self._definitions.get(value, Value()))
        if isinstance(value, Call) and callee(value) == "reshape":
            # Triton folds the dropping of leading unit axes into a descriptor's load, and no other reshape.
            return _uses_tma(value.args[0])
        if isinstance(value, Call) and callee(value) == "trans":
            return self._is_loaded(value.args[0])
        return callee(value) == "load"

    def guarded(self) -> Steps:
        """The body, with each such operand made anew in each iteration where the loop has loops of its own."""

        def value(node: Value) -> Value:
            new = [value(part) for part in parts(node)]
            if node in self._with_loops:
                new[1] = call("helpers.afresh", new[1])
            return with_parts(node, new)

        def step(old: Step) -> Step:
            return map_blocks(map_operands(old, value), lambda block: tuple(map(step, block)))

        return tuple(map(step, self.body)) if self._with_loops else self.body

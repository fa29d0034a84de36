"""Steers round two faults of ptxas 12, which Triton 3.6 to 3.9 ship, in sm_90 loops with a product.

Both concern a left operand in registers; one that comes straight from a load stays in shared memory, and is safe.

- If the operand keeps its value from one iteration to the next, and an inner loop follows the product, ptxas reuses
  its registers all the same. The wait for a TMA load is such a loop.
- If nothing in the loop waits for a product, ptxas may write the next operand over one that is still being read.
"""

from __future__ import annotations

from collections import Counter

from tl2triton.hardware.target import PORTABLE, Target
from tl2triton.lir.nodes import (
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
from tl2triton.lir.visit import (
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


def _values(body: Steps) -> list[Value]:
    return list(values_in(value for step in walk(body) for value in operands(step)))


def _products(values: list[Value]) -> list[Call]:
    return [value for value in values if isinstance(value, Call) and callee(value) == "dot"]


class Hazards:
    """The products of a lowered body that are at risk."""

    def __init__(self, body: Steps, target: Target) -> None:
        self.body, self._target = body, target
        self._counts = Counter(assigned(body))
        self._definitions = {step.target: step.value for step in walk(body) if isinstance(step, Assign)}
        self.with_tma = False
        """Whether an operand that keeps its value shares its loop with a TMA access."""
        self._with_loops: set[Value] = set()
        self._unawaited: set[Value] = set()
        for loop in walk(body) if target.has_wgmma or target is PORTABLE else ():
            if isinstance(loop, Loop | Repeat):
                self._examine(loop)

    def _examine(self, loop: Loop | Repeat) -> None:
        inside = _values(loop.body)
        held = [product for product in _products(inside) if not self._is_loaded(product.args[0])]
        if not held:
            return
        pinned = [product for product in self._unchanging(loop) if product in held]
        if pinned and self._target.has_wgmma:
            self.with_tma |= any(map(_uses_tma, inside))
            nested = any(isinstance(step, Loop | Repeat) for step in walk(loop.body))
            if nested or any(isinstance(node, UserFunction) or callee(node) in _MAY_LOOP for node in inside):
                self._with_loops.update(pinned)
        if isinstance(loop, Loop) and loop.options and not _waits(loop):
            self._unawaited.update(product for product in held if product not in pinned)

    @staticmethod
    def _unchanging(loop: Loop | Repeat) -> list[Call]:
        """The products whose left operand is the same in each iteration."""
        changing = set(assigned((loop,)))
        found: list[Call] = []
        for step in walk(loop.body):
            products = _products(list(values_in(operands(step))))
            found += (product for product in products if changing.isdisjoint(symbols_in(product.args[:1])))
            if isinstance(step, Assign):
                (changing.discard if changing.isdisjoint(symbols_in([step.value])) else changing.add)(step.target)
        return found

    def _source(self, value: Value) -> Value:
        """What a variable that is assigned once stands for."""
        while isinstance(value, Symbol) and self._counts[value] == 1 and value in self._definitions:
            value = self._definitions[value]
        return value

    def _is_loaded(self, value: Value) -> bool:
        value = self._source(value)
        if isinstance(value, Call) and callee(value) == "reshape":
            # Triton folds the dropping of leading unit axes into a descriptor's load, and no other reshape.
            return _uses_tma(self._source(value.args[0]))
        if isinstance(value, Call) and callee(value) == "trans":
            return self._is_loaded(value.args[0])
        return callee(value) == "load"

    def guarded(self) -> Steps:
        """The body, with an operand made anew, or a result waited for, where that is needed."""

        def value(node: Value) -> Value:
            new = [value(part) for part in parts(node)]
            if node in self._with_loops:
                new[1] = call("helpers.afresh", new[1])
            safe = with_parts(node, new)
            return call("helpers.finished", safe) if node in self._unawaited else safe

        def step(old: Step) -> Step:
            return map_blocks(map_operands(old, value), lambda block: tuple(map(step, block)))

        return tuple(map(step, self.body)) if self._with_loops or self._unawaited else self.body


def _waits(loop: Loop) -> bool:
    """Whether each iteration is sure to wait for its products, because it reduces or converts a fresh result."""
    results: set[Value] = set()
    for step in loop.body:
        for node in values_in(operands(step)):
            forces = callee(node) in ("sum", "max", "min", "to", "where", "exp2", "exp")
            if forces and not results.isdisjoint(symbols_in([node])):
                return True
        if isinstance(step, Assign):
            derived = callee(step.value) == "dot" or not results.isdisjoint(symbols_in([step.value]))
            (results.add if derived else results.discard)(step.target)
    return False

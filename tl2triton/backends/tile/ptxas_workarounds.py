"""Steers round two faults of ptxas 12, which Triton 3.6 to 3.9 ship, in sm_90 loops with a matmul.

Both concern a left operand in registers; one that comes straight from a load stays in shared memory, and is safe.

- If the operand keeps its value from one iteration to the next, and an inner loop follows the matmul, ptxas reuses
  its registers all the same. The wait for a TMA load is such a loop.
- If nothing in the loop waits for a matmul, ptxas may write the next operand over one that is still being read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tl2triton.hardware.target import PORTABLE, Target
from tl2triton.lir.nodes import Assign, Block, Call, Loop, Symbol, Value, While, parts
from tl2triton.lir.ops import Trait, call
from tl2triton.lir.rewrite import map_values
from tl2triton.lir.visit import (
    all_values,
    assigned,
    has_trait,
    op_of,
    operands,
    symbols_in,
    traits_in,
    values_in,
    walk,
    with_parts,
)


def _matmuls(values: Iterable[Value]) -> list[Call]:
    return [value for value in values if isinstance(value, Call) and value.op == "dot"]


class Hazards:
    """The matmuls of a lowered body that are at risk."""

    def __init__(self, body: Block, target: Target) -> None:
        self.body, self._target = body, target
        self._counts = Counter(assigned(body))
        self._definitions = {stmt.target: stmt.value for stmt in walk(body) if isinstance(stmt, Assign)}
        self.with_tma = False
        """Whether an operand that keeps its value shares its loop with a TMA access."""
        self._with_loops: set[Value] = set()
        self._unawaited: set[Value] = set()
        for loop in walk(body) if target.has_wgmma or target is PORTABLE else ():
            if isinstance(loop, Loop | While):
                self._examine(loop)

    def _examine(self, loop: Loop | While) -> None:
        held = [matmul for matmul in _matmuls(all_values(loop.body)) if not self._is_loaded(matmul.args[0])]
        if not held:
            return
        pinned = [matmul for matmul in self._unchanging(loop) if matmul in held]
        if pinned and self._target.has_wgmma:
            traits = traits_in(loop.body)
            self.with_tma |= Trait.TMA in traits
            nested = any(isinstance(stmt, Loop | While) for stmt in walk(loop.body))
            if nested or Trait.LOOPS in traits:
                self._with_loops.update(pinned)
        if isinstance(loop, Loop) and loop.options and not _waits(loop):
            self._unawaited.update(matmul for matmul in held if matmul not in pinned)

    @staticmethod
    def _unchanging(loop: Loop | While) -> list[Call]:
        """The matmuls whose left operand is the same in each iteration."""
        changing = set(assigned((loop,)))
        found: list[Call] = []
        for stmt in walk(loop.body):
            matmuls = _matmuls(values_in(operands(stmt)))
            found += (matmul for matmul in matmuls if changing.isdisjoint(symbols_in(matmul.args[:1])))
            if isinstance(stmt, Assign):
                (changing.discard if changing.isdisjoint(symbols_in([stmt.value])) else changing.add)(stmt.target)
        return found

    def _source(self, value: Value) -> Value:
        """What a variable that is assigned once stands for."""
        while isinstance(value, Symbol) and self._counts[value] == 1 and value in self._definitions:
            value = self._definitions[value]
        return value

    def _is_loaded(self, value: Value) -> bool:
        value = self._source(value)
        if isinstance(value, Call) and value.op == "reshape":
            # Triton folds the dropping of leading unit axes into a descriptor's load, and no other reshape.
            return has_trait(self._source(value.args[0]), Trait.TMA)
        if isinstance(value, Call) and value.op == "trans":
            return self._is_loaded(value.args[0])
        return has_trait(value, Trait.LOADS)

    def guarded(self) -> Block:
        """The body, with an operand made anew, or a result waited for, where that is needed."""

        def change(old: Value, new: Value) -> Value:
            if op_of(old) != "dot":
                return new
            left, *rest = parts(new)
            safe = with_parts(new, [call("afresh", left.type, left), *rest]) if old in self._with_loops else new
            return call("finished", safe.type, safe) if old in self._unawaited else safe

        return map_values(self.body, change) if self._with_loops or self._unawaited else self.body


def _waits(loop: Loop) -> bool:
    """Whether each iteration is sure to wait for its matmuls, because it reduces or converts a fresh result."""
    results: set[Value] = set()
    for stmt in loop.body:
        for node in values_in(operands(stmt)):
            if has_trait(node, Trait.AWAITS) and not results.isdisjoint(symbols_in([node])):
                return True
        if isinstance(stmt, Assign):
            derived = op_of(stmt.value) == "dot" or not results.isdisjoint(symbols_in([stmt.value]))
            (results.add if derived else results.discard)(stmt.target)
    return False

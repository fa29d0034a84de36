"""Steers round two faults of ptxas 12, which Triton 3.6 to 3.9 ship, in sm_90 loops with a matmul.

Both concern a left operand in registers; one that comes straight from a load stays in shared memory, and is safe.

- If the operand keeps its value from one iteration to the next, and an inner loop follows the matmul, ptxas reuses
  its registers all the same. The wait for a TMA load is such a loop.
- If nothing in the loop waits for a matmul, ptxas may write the next operand over one that is still being read.
"""

from __future__ import annotations

from collections import Counter

from tl2triton.hardware.target import PORTABLE, Target
from tl2triton.lir.nodes import (
    Assign,
    Attribute,
    Block,
    Call,
    Loop,
    Stmt,
    Symbol,
    UserFunction,
    Value,
    While,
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


def _values(body: Block) -> list[Value]:
    return list(values_in(value for stmt in walk(body) for value in operands(stmt)))


def _matmuls(values: list[Value]) -> list[Call]:
    return [value for value in values if isinstance(value, Call) and callee(value) == "dot"]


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
        inside = _values(loop.body)
        held = [matmul for matmul in _matmuls(inside) if not self._is_loaded(matmul.args[0])]
        if not held:
            return
        pinned = [matmul for matmul in self._unchanging(loop) if matmul in held]
        if pinned and self._target.has_wgmma:
            self.with_tma |= any(map(_uses_tma, inside))
            nested = any(isinstance(stmt, Loop | While) for stmt in walk(loop.body))
            if nested or any(isinstance(node, UserFunction) or callee(node) in _MAY_LOOP for node in inside):
                self._with_loops.update(pinned)
        if isinstance(loop, Loop) and loop.options and not _waits(loop):
            self._unawaited.update(matmul for matmul in held if matmul not in pinned)

    @staticmethod
    def _unchanging(loop: Loop | While) -> list[Call]:
        """The matmuls whose left operand is the same in each iteration."""
        changing = set(assigned((loop,)))
        found: list[Call] = []
        for stmt in walk(loop.body):
            matmuls = _matmuls(list(values_in(operands(stmt))))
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
        if isinstance(value, Call) and callee(value) == "reshape":
            # Triton folds the dropping of leading unit axes into a descriptor's load, and no other reshape.
            return _uses_tma(self._source(value.args[0]))
        if isinstance(value, Call) and callee(value) == "trans":
            return self._is_loaded(value.args[0])
        return callee(value) == "load"

    def guarded(self) -> Block:
        """The body, with an operand made anew, or a result waited for, where that is needed."""

        def value(node: Value) -> Value:
            new = [value(part) for part in parts(node)]
            if node in self._with_loops:
                new[1] = call("helpers.afresh", new[1])
            safe = with_parts(node, new)
            return call("helpers.finished", safe) if node in self._unawaited else safe

        def stmt(old: Stmt) -> Stmt:
            return map_blocks(map_operands(old, value), lambda block: tuple(map(stmt, block)))

        return tuple(map(stmt, self.body)) if self._with_loops or self._unawaited else self.body


def _waits(loop: Loop) -> bool:
    """Whether each iteration is sure to wait for its matmuls, because it reduces or converts a fresh result."""
    results: set[Value] = set()
    for stmt in loop.body:
        for node in values_in(operands(stmt)):
            forces = callee(node) in ("sum", "max", "min", "to", "where", "exp2", "exp")
            if forces and not results.isdisjoint(symbols_in([node])):
                return True
        if isinstance(stmt, Assign):
            derived = callee(stmt.value) == "dot" or not results.isdisjoint(symbols_in([stmt.value]))
            (results.add if derived else results.discard)(stmt.target)
    return False

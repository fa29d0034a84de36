"""Writes loops in forms that Triton compiles, and runs the right number of times."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.lir.nodes import Assign, Literal, Loop, Lowered, Stmt, Symbol, While
from tl2triton.lir.ops import call
from tl2triton.lir.rewrite import map_statements, with_flag
from tl2triton.lir.visit import all_values, assigned, op_of, operands, symbols_in, values_in, walk


def guard_flattening(lowered: Lowered) -> Lowered:
    """In a flattened nest, an inner loop whose bounds are inverted runs once (#11656), and a `while` can crash Triton
    (#11612)."""

    def never_inverted(_: Stmt, loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, Loop) or (isinstance(loop.start, Literal) and isinstance(loop.stop, Literal)):
            return [loop]
        kind = loop.index.type
        backwards = isinstance(loop.step, Literal) and loop.step.value < 0  # type: ignore[operator]
        stop, start = (x if x.type == kind else call("cast", kind, x, kind.dtype) for x in (loop.stop, loop.start))
        return [replace(loop, stop=call("minimum" if backwards else "maximum", kind, stop, start))]

    def change(_: Stmt, loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, Loop) or "flatten" not in dict(loop.options):
            return [loop]
        in_helper = any(op_of(value) == "atomic_extreme_16" for value in all_values(loop.body))
        if in_helper or any(isinstance(stmt, While) for stmt in walk(loop.body)):
            return [_without(loop, "flatten")]
        return [replace(loop, body=map_statements(loop.body, never_inverted))]

    return replace(lowered, body=map_statements(lowered.body, change))


def unpipeline_chained_matmuls(lowered: Lowered) -> Lowered:
    """With accumulators in tensor memory, Triton's pipeliner lets a matmul read one too early, if the loop carries it
    into a second matmul (#10821, #10993)."""

    def change(_: Stmt, loop: Stmt) -> list[Stmt]:
        if not (isinstance(loop, Loop) and "num_stages" in dict(loop.options) and _chains_matmuls(loop)):
            return [loop]
        return [_without(loop, "num_stages")]

    return replace(lowered, body=map_statements(lowered.body, change))


def _chains_matmuls(loop: Loop) -> bool:
    """Whether an iteration gives two matmuls something of an accumulator that the one before it left."""
    results = {value.type for value in all_values(loop.body) if op_of(value) == "dot"}
    for carried in {symbol for symbol in assigned(loop.body) if symbol.type in results}:
        derived, readers = {carried}, 0
        for stmt in walk(loop.body):
            matmuls = (value for value in values_in(operands(stmt)) if op_of(value) == "dot")
            readers += sum(not derived.isdisjoint(symbols_in([matmul])) for matmul in matmuls)
            if isinstance(stmt, Assign) and not derived.isdisjoint(symbols_in([stmt.value])):
                derived.add(stmt.target)
            elif isinstance(stmt, Assign) and stmt in loop.body:
                derived.discard(stmt.target)
        if readers > 1:
            return True
    return False


def _without(loop: Loop, option: str) -> Loop:
    return replace(loop, options=tuple(item for item in loop.options if item[0] != option))


def carry_conditions_last(lowered: Lowered) -> Lowered:
    """Triton drops from a `while` loop's results any variable that only the condition needs, and then takes each later
    variable for the wrong result (#11558). A flag for the condition, defined after all the others, moves none."""
    return replace(lowered, body=map_statements(lowered.body, _guarded_while))


def _guarded_while(_: Stmt, loop: Stmt) -> list[Stmt]:
    if not isinstance(loop, While) or not _may_lose_a_result(loop):
        return [loop]
    # Triton would merge the flag with an earlier variable that it can see to be equal.
    kind = loop.condition.type
    return with_flag(replace(loop, condition=call("&", kind, loop.condition, call("launched", kind))))


def _may_lose_a_result(loop: While) -> bool:
    """A variable such as a counter, which each of its assignments reads, is sure to stay."""
    if not any(symbol.type.shape for symbol in assigned(loop.body)):
        return False
    assignments = (stmt for stmt in walk(loop.body) if isinstance(stmt, Assign))
    replaced = {stmt.target for stmt in assignments if stmt.target not in symbols_in([stmt.value])}
    return isinstance(loop.condition, Symbol) or not replaced.isdisjoint(symbols_in([loop.condition]))

"""Applies the folds of `arithmetic.py` and `selections.py` to every value."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from tl2triton.ir import dtypes
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.lir.cleanup import arithmetic
from tl2triton.lir.cleanup.known import Known, number_in
from tl2triton.lir.cleanup.selections import Implications, selections
from tl2triton.lir.nodes import Assign, Call, Expand, If, Literal, Loop, Lowered, Stmt, Symbol, Value
from tl2triton.lir.ops import call
from tl2triton.lir.rewrite import map_statements, rewritten
from tl2triton.lir.visit import map_operands, op_of

_OPPOSITES = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "==", "&": "|", "|": "&"}


def fold_values(lowered: Lowered) -> Lowered:
    known = Known(lowered)
    folds = (
        *(selections, Implications(lowered.body), arithmetic.identities),
        *(arithmetic.plain_constants, arithmetic.subtractions, arithmetic.rearrangements),
    )

    def value(_: Value, new: Value) -> Value:
        for fold in folds:
            if not isinstance(new, Call):
                break
            new = fold(new, known)
        return arithmetic.scaled_after_expanding(new) if isinstance(new, Expand) else new

    def statement(old: Stmt, new: Stmt) -> list[Stmt]:
        known.at = old
        new = map_operands(new, lambda root: rewritten(root, value))
        match new:
            case If(Call("==", result, (test, Literal(0)))) if test.type.dtype is dtypes.BOOL:
                negation = call("not", result, test) if isinstance(test, Symbol) else _opposite(test)
                return [replace(new, condition=negation or new.condition)]
        if isinstance(new, Assign) and _only_ends_loops(old, known):
            return [replace(new, value=_trips(new.value))]
        return [_plain_bounds(new) if isinstance(new, Loop) else new]

    return replace(lowered, body=map_statements(lowered.body, statement))


def _opposite(test: Value, depth: int = 8) -> Value | None:
    """The negation of comparisons of integers, joined by `&` and `|`."""
    if not (depth and isinstance(test, Call) and test.op in _OPPOSITES):
        return None
    if test.op not in "&|":
        return replace(test, op=_OPPOSITES[test.op]) if all(x.type.dtype.is_integer for x in test.args) else None
    a, b = (_opposite(part, depth - 1) for part in test.args)
    return a and b and call(_OPPOSITES[test.op], test.type, a, b)


def _counts_up(loop: Stmt) -> bool:
    return isinstance(loop, Loop) and number_in(loop.start) == 0 and number_in(loop.step) == 1


def _only_ends_loops(stmt: Stmt, known: Known) -> bool:
    assert isinstance(stmt, Assign)
    readers = known.definitions.readers
    ends = (isinstance(x, Loop) and _counts_up(x) and x.stop is stmt.target for x in readers[stmt])
    return not readers[stmt.target] and all(ends)


def _trips(count: Value) -> Value:
    """Where only a count above zero matters, `tl.cdiv` serves for any dividend."""
    match count:
        case Call("ceildiv", _, (_, Literal(int() as by))) if by > 0 and count.type.dtype in (INT32, INT64):
            return replace(count, op="cdiv")
        case Call("minimum", _, (a, b)) if "minimum" not in (op_of(a), op_of(b)):
            return replace(count, args=(_trips(a), _trips(b)))
    return count


def _plain_bounds(loop: Loop) -> Loop:
    """The stop alone can give the index its type."""
    start = number_in(loop.start)
    if isinstance(start, int) and not isinstance(loop.stop, Literal):
        bounds = Literal(start), loop.stop, loop.step
        if reduce(dtypes.promote, (bound.type.dtype for bound in bounds)) is loop.index.type.dtype:
            loop = replace(loop, start=bounds[0])
    return replace(loop, stop=_trips(loop.stop)) if _counts_up(loop) else loop

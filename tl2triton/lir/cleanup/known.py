"""What is known of lowered values where a statement reads them: constants, equal values, and the terms of masks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tl2triton.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from tl2triton.lir.cleanup.value_numbering import head_of
from tl2triton.lir.definitions import Definitions
from tl2triton.lir.nodes import Assign, Call, Expand, Literal, Loop, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import Effect, Trait
from tl2triton.lir.visit import effect_of, has_trait, op_of, walk

Number = bool | int | float


class Known:
    """`at` is the statement in question, as it stands in the body that this was made of."""

    at: Stmt

    def __init__(self, lowered: Lowered) -> None:
        self.definitions: Definitions = Definitions(lowered.body)
        given = (*lowered.params, *(stmt.index for stmt in walk(lowered.body) if isinstance(stmt, Loop)))
        self._loose: set[Symbol] = {x for x in given if not x.type.shape and x.type.dtype.is_integer}
        pending: list[Symbol] = [symbol for symbol in self._loose if symbol.type.dtype is not INT32]
        self._loose.update(symbol for symbol in given if symbol.type.dtype.is_float and not symbol.type.shape)
        readers = self.definitions.readers
        while pending:
            loose: Symbol = pending.pop()
            keys: list[Assign | Symbol] = [loose, *self.definitions.assignments.get(loose, ())]
            for stmt in (reader for key in keys for reader in readers[key]):
                if isinstance(stmt, Assign) and stmt.target not in self._loose and not self.is_typed(stmt.value):
                    self._loose.add(stmt.target)
                    pending.append(stmt.target)

    def source(self, value: Value) -> Value:
        """What a variable was last given. The variables in that may have changed since."""
        only = self.definitions.only(self.at, value) if isinstance(value, Symbol) else None
        return only.value if only else value

    def number(self, value: Value) -> Number | None:
        """The number in every element of a value, or of the variable that holds it."""
        return number_in(self.source(value))

    def is_typed(self, value: Value) -> bool:
        """Whether a value has its type in Triton's own interpreter too, so that a literal beside it takes that type.

        There a loop's index is a Python number, and a scalar argument is typed by its size.
        """
        pending, seen = [value], set()
        while pending:
            part = pending.pop()
            if id(part) in seen or part.type.dtype is not value.type.dtype or isinstance(part, Literal):
                continue
            seen.add(id(part))
            if isinstance(part, Symbol):
                if part not in self._loose:
                    return True
            elif has_trait(part, Trait.MAKES_TENSOR) or op_of(part) == "to" or effect_of(part) is not Effect.NONE:
                return True
            pending += parts(part)
        return False


def number_in(value: Value) -> Number | None:
    """The number in every element of a constant, if a literal can stand for it in that type."""
    dtype = value.type.dtype
    if op_of(value) == "full":
        value = parts(value)[1]
    if isinstance(value, Call) and value.op == "cast" and dtype is BFLOAT16 and value.args[0] == Literal(0.0):
        return 0.0
    if op_of(value) == "zeros":
        return 0.0 if dtype in (BFLOAT16, FLOAT16, FLOAT32) else 0 if dtype.is_integer else None
    if isinstance(value, Literal) and isinstance(value.value, Number):
        return float(value.value) if dtype in (FLOAT16, FLOAT32) else value.value if dtype.is_integer else None
    return None


def same(a: Value, b: Value) -> bool:
    """Whether two values are written alike, and so are equal unless something changes between them."""
    pending, seen = [(a, b)], set()
    while pending:
        x, y = pending.pop()
        if x is not y and (id(x), id(y)) not in seen:
            seen.add((id(x), id(y)))
            if head_of(x) != head_of(y) or len(parts(x)) != len(parts(y)) or effect_of(x) is Effect.ACTS:
                return False
            pending += zip(parts(x), parts(y), strict=True)
    return True


class Term(NamedTuple):
    """One of the conditions that a mask joins with `&`."""

    test: Value
    axes: tuple[int, ...]
    """Where the test's axes are in the mask."""


def terms(mask: Value, axes: tuple[int, ...] | None = None) -> Iterator[Term]:
    pending, seen = [Term(mask, tuple(range(len(mask.type.shape))) if axes is None else axes)], set()
    while pending:
        test, axes = pending.pop()
        if (id(test), axes) in seen:
            continue
        seen.add((id(test), axes))
        if isinstance(test, Expand):
            pending.append(Term(test.value, tuple(axis for axis, kept in zip(axes, test.kept, strict=True) if kept)))
        elif op_of(test) == "&":
            pending += (Term(part, axes if part.type.shape else ()) for part in reversed(parts(test)))
        else:
            yield Term(test, axes)


def is_among(term: Term, others: list[Term]) -> bool:
    return any(term.axes == other.axes and same(term.test, other.test) for other in others)

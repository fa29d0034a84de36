"""Folds of masks and selections: an if/else becomes one `tl.where`, or one masked load."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import reduce

from tl2triton.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from tl2triton.lir.cleanup.known import Known, Number, Term, is_among, number_in, same, terms
from tl2triton.lir.nodes import Assign, Block, Call, Expand, If, Literal, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import Effect, Trait, call
from tl2triton.lir.type_rules import broadcast_shape
from tl2triton.lir.types import Type, is_pointer
from tl2triton.lir.visit import (
    all_values,
    assigned,
    blocks,
    effect_of,
    has_trait,
    map_blocks,
    op_of,
    operands,
    symbols_in,
    unconverted,
    values_in,
)

_LONGEST_ARM = 32


def merge_arms(lowered: Lowered) -> Lowered:
    """Makes one assignment of those that the two arms of a condition make to a variable."""
    return replace(lowered, body=_merged(lowered.body))


def _merged(body: Block) -> Block:
    out: list[Stmt] = []
    for stmt in body:
        stmt = map_blocks(stmt, _merged)
        out.append(_as_load(stmt) or stmt if isinstance(stmt, If) else stmt)
        later: int | None = len(out) - 1
        while later is not None:
            later = _merge_with_earlier(out, later)
    return tuple(out)


def _merge_with_earlier(stmts: list[Stmt], later: int) -> int | None:
    """Joins a masked update to the one before it of its variable, if either can move. Gives the result's position."""
    if not (update := _masked_update(stmts[later])):
        return None
    for earlier in reversed(range(max(later - _LONGEST_ARM, 0), later)):
        first, between = stmts[earlier], stmts[earlier + 1 : later]
        if isinstance(first, Assign) and first.target is update[0]:
            merged = _as_selection(first, stmts[later])
            if merged and _can_pass(stmts[later], between):
                stmts[earlier : later + 1] = [merged, *between]
                return earlier
            if merged and _can_pass(first, between):
                stmts[earlier : later + 1] = [*between, merged]
                return later - 1
            break
        if blocks(first) or update[0] in symbols_in(operands(first)):
            break
    return None


def _can_pass(stmt: Stmt, others: list[Stmt]) -> bool:
    if not set(symbols_in(operands(stmt))).isdisjoint(assigned(others)):
        return False
    is_pure = all(effect_of(x) is Effect.NONE for x in values_in(operands(stmt)))
    return is_pure or all(effect_of(x) is not Effect.ACTS for x in all_values(tuple(others)))


def _where(mask: Value, a: Value, b: Value) -> Call:
    typed = b if isinstance(a, Literal) else a
    return call("where", Type(typed.type.dtype, broadcast_shape(mask, a, b)), mask, a, b)


def _masked_update(stmt: Stmt) -> tuple[Symbol, Value, Value] | None:
    """The parts of `x = tl.where(mask, new, x)`."""
    match stmt:
        case Assign(target, Call("where", _, (mask, new, old))) if old is target:
            return target, mask, new
    return None


def _as_selection(first: Stmt, second: Stmt) -> Stmt | None:
    """`x = where(m, a, x); x = where(~m, b, x)` is `x = where(m, a, b)`, under whatever else both masks hold."""
    then, otherwise = _masked_update(first), _masked_update(second)
    if not (then and otherwise and then[0] is otherwise[0]):
        return None
    (target, mask, a), (_, opposite, b) = then, otherwise
    if target in symbols_in([mask, opposite, b]) or any(effect_of(x) is Effect.ACTS for x in values_in([a, b])):
        return None
    ours, theirs = list(terms(mask)), list(terms(opposite))
    shared = [term for term in theirs if is_among(term, ours)]
    match [term for term in theirs if not is_among(term, ours)]:
        case [Term(Call("~", _, (negated,)), axes)]:
            tested = list(terms(negated, axes))
        case _:
            return None
    if not all(is_among(term, ours) for term in tested) or not all(is_among(x, [*shared, *tested]) for x in ours):
        return None
    rank = len(target.type.shape)
    value = _where(_mask_of(tested, rank), a, b)
    if shared:
        value = _where(_mask_of(shared, rank), value, target)
    if value.type != target.type:
        value = call("broadcast_to", target.type, value, target.type.shape)
    return Assign(target, value, loc=first.loc)


def _mask_of(found: list[Term], rank: int) -> Value:
    spread = (
        Expand(test, tuple(axis in axes for axis in range(rank))) if 0 < len(axes) < rank else test
        for test, axes in found
    )
    return reduce(both, spread)


def both(a: Value, b: Value) -> Value:
    return call("&", Type(BOOL, broadcast_shape(a, b)), a, b)


def _loaded(value: Value) -> Call | None:
    """The load through plain pointers that a value is, or is a conversion of."""
    value = unconverted(value)
    return value if isinstance(value, Call) and value.op == "load" and is_pointer(value.args[0].type.dtype) else None


def _reloaded(value: Value, load: Call, mask: Value, number: Number) -> Value | None:
    """`value` with another mask on its load, and `number` where that fails."""
    dtype, converted = load.type.dtype, value is not load
    floats = {dtype, value.type.dtype} <= {BFLOAT16, FLOAT16, FLOAT32}
    if converted and number != 0 and not (floats and math.isinf(number)):
        return None
    other = float(number) if dtype.is_float else int(number)
    options = {name: option for name, option in load.keywords if name not in ("mask", "other")}
    new = call("load", load.type, *load.args, mask=mask, other=other, **options)
    return replace(value, args=(new, *value.args[1:])) if converted and isinstance(value, Call) else new


def _as_load(branch: If) -> Stmt | None:
    """`if c: x = load(p)`, `else: x = 0`. The address must be safe to work out where `c` fails."""
    match branch.body, branch.orelse:
        case [Assign(target, value)], [Assign(other_target, constant)] if target is other_target:
            load, number = _loaded(value), number_in(constant)
        case _:
            return None
    if load is None or number is None:
        return None
    for part in values_in(parts(load)):
        fails = has_trait(part, Trait.DIVIDES) or op_of(part) in ("<<", ">>")
        if effect_of(part) is not Effect.NONE or (fails and not isinstance(parts(part)[-1], Literal)):
            return None
    given = dict(load.keywords)
    if "mask" in given and number_in(given["other"]) != number:
        return None
    mask = both(branch.condition, given["mask"]) if "mask" in given else branch.condition
    whole = _reloaded(value, load, mask, number)
    return Assign(target, whole, loc=branch.body[0].loc) if whole else None


def selections(value: Call, known: Known) -> Value:
    """Drops a `tl.where` that repeats the mask of its load."""
    if value.op != "where":
        return value
    mask, a, b = value.args
    match mask:
        case Call("~", _, (test,)):
            mask, a, b = test, b, a
        case Expand(Call("~", _, (test,)), kept):
            mask, a, b = Expand(test, kept), b, a
    number, load = known.number(b), _loaded(a)
    if number is not None and a.type == value.type and load and "mask" in (given := dict(load.keywords)):
        ours, its = list(terms(mask)), list(terms(given["mask"]))
        if all(is_among(term, its) for term in ours):
            if number_in(given["other"]) == number and (a is load or number == 0):
                return a
            if all(is_among(term, ours) for term in its) and (whole := _reloaded(a, load, given["mask"], number)):
                return whole
    if number is not None and b.type.shape and not isinstance(a, Literal) and known.is_typed(a):
        plain = _where(mask, a, Literal(number))
        return plain if plain.type == value.type else replace(value, args=(mask, a, b))
    return replace(value, args=(mask, a, b))


class Implications:
    """Drops the part of a mask that another part implies, as `i < 72` does `i < 96`."""

    def __init__(self, body: Block) -> None:
        self._writes = Counter(assigned(body))

    def __call__(self, value: Call, known: Known) -> Value:
        if value.op != "&" or value.type.dtype is not BOOL:
            return value
        for kept, other in (value.args, value.args[::-1]):
            if kept.type == value.type:
                held = list(terms(kept))
                if all(any(self._implies(x, term, known) for x in held) for term in terms(other)):
                    return kept
        return value

    def _implies(self, strong: Term, weak: Term, known: Known) -> bool:
        if strong.axes != weak.axes:
            return False
        match known.source(strong.test), known.source(weak.test):
            case Call("<", _, (Symbol() as x, Literal(int() as low))), Call("<", _, (y, Literal(int() as high))):
                if x is y and self._writes[x] == 1:
                    return low <= high
        return same(strong.test, weak.test)

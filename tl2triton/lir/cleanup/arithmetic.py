"""Folds of arithmetic: literals for typed constants, conversions that Triton makes itself, and identities."""

from __future__ import annotations

import math
from dataclasses import replace

from tl2triton.ir.dtypes import FLOAT32, INT32
from tl2triton.lir.cleanup.known import Known, Number, number_in
from tl2triton.lir.nodes import Call, Expand, Literal, Value, parts
from tl2triton.lir.ops import Trait, call
from tl2triton.lir.types import is_pointer
from tl2triton.lir.visit import has_trait, is_widening, op_of

_NO_LARGER = ("//", "%", ">>", "&", "cdiv", "minimum", "maximum")
_PROMOTING = ("+", "-", "*", "<<", "|", "^", *_NO_LARGER)
_NEVER_MINUS_ZERO = ("exp", "fast_exp", "exp2", "abs")


def plain_constants(value: Call, known: Known) -> Value:
    """`x * tl.full((), 8, tl.int64)` is `x * 8`, and `x * tl.cast(n, tl.int64)` is `x * n`."""
    if value.op == "full" and value.type.shape and number_in(value) == 0:
        return call("zeros", value.type, value.args[0], value.type.dtype)
    if value.op == "store" and is_pointer(value.args[0].type.dtype):
        number = _scalar(value.args[1])
        return value if number is None else _with(value, 1, Literal(number))
    compares = has_trait(value, Trait.COMPARES)
    if not (compares or value.op in _PROMOTING or value.op == "where"):
        return value
    last = len(value.args) - 1
    pairs = [(n, value.args[n], value.args[beside]) for n, beside in ((last, last - 1), (last - 1, last))]
    pairs = [(n, x, other) for n, x, other in pairs if not isinstance(other, Literal) and other.type.dtype is not INT32]
    for position, operand, other in pairs:
        number = None if operand.type.dtype in (INT32, FLOAT32) else _scalar(operand)
        small = isinstance(number, int) and INT32.lowest <= number <= INT32.highest
        if is_pointer(other.type.dtype) or value.op in ("minimum", "maximum"):
            takes_its_type = small and (is_pointer(other.type.dtype) or known.is_typed(other))
        else:
            takes_its_type = known.is_typed(other)
        if number is not None and (takes_its_type or (small and (compares or (value.op in _NO_LARGER and position)))):
            return _with(value, position, Literal(number))
    for position, operand, other in pairs if compares or value.op in ("+", "-", "*") else ():
        if (narrow := _unwidened(operand)) and (is_pointer(other.type.dtype) or known.is_typed(other)):
            return _with(value, position, narrow)
    return value


def _scalar(value: Value) -> Number | None:
    return None if value.type.shape or isinstance(value, Literal) else number_in(value)


def _unwidened(value: Value) -> Value | None:
    return parts(value)[0] if is_widening(value) and not isinstance(parts(value)[0], Literal) else None


def _with(value: Call, position: int, operand: Value) -> Call:
    return replace(value, args=(*value.args[:position], operand, *value.args[position + 1 :]))


def identities(value: Call, known: Known) -> Value:
    """Drops an operand that changes nothing, not even the sign of a zero."""
    if value.op not in ("+", "*", "|", "^", "minimum", "maximum"):
        return value
    dtype = value.type.dtype
    for kept, other in (value.args, value.args[::-1]):
        number = known.number(other)
        if number is None or kept.type != value.type or isinstance(kept, Literal):
            continue
        if dtype.is_integer:
            neutral = {"*": 1, "minimum": dtype.highest, "maximum": dtype.lowest}.get(value.op, 0)
            if number == neutral and (dtype is INT32 or known.is_typed(kept)):
                return kept
        elif (value.op, number) == ("*", 1) or ((value.op, number) == ("+", 0) and _is_never_minus_zero(kept, known)):
            return kept
        elif (value.op, number) in (("maximum", -math.inf), ("minimum", math.inf)):
            return replace(value, args=(kept, Literal(number)))
    return value


def _is_never_minus_zero(value: Value, known: Known) -> bool:
    value = known.source(parts(value)[0] if op_of(value) == "reduce_add" else value)
    return op_of(value) in _NEVER_MINUS_ZERO


def subtractions(value: Call, known: Known) -> Value:
    """`a + b * -1.0` is `a - b`, `a + -1` is `a - 1`, and `a + 1 - 1` is `a`."""
    match value:
        case Call("-", _, (Call("+", _, (a, Literal(int()) as added)), taken)) if added == taken:
            return a if a.type == value.type and a.type.dtype.is_integer else value
    if value.op != "+" or is_pointer(value.type.dtype):
        return value
    for a, b in (value.args, value.args[::-1]):
        if op_of(b) == "*" and parts(b)[1] == Literal(-1.0) and value.type.dtype is FLOAT32:
            return replace(value, op="-", args=(a, parts(b)[0]))
    a, b = value.args
    if isinstance(b, Literal) and isinstance(b.value, int) and value.type.dtype.lowest < b.value < 0:
        return replace(value, op="-", args=(a, Literal(-b.value)))
    return value


def rearrangements(value: Call, known: Known) -> Value:
    """Joins two reshapes, and drops two transpositions."""
    if value.op not in ("reshape", "trans") or op_of(value.args[0]) != value.op:
        return value
    tile = parts(value.args[0])[0]
    return tile if value.op == "trans" or tile.type == value.type else _with(value, 0, tile)


def scaled_after_expanding(value: Expand) -> Value:
    """`(rows * stride)[:, None]` is `rows[:, None] * stride`, which leaves `rows` for the mask to share."""
    tile, scales = value.value, []
    while isinstance(tile, Call) and tile.op == "*" and tile.type.dtype.is_integer and not tile.args[1].type.shape:
        scales.append(tile)
        tile = tile.args[0]
    result: Value = Expand(tile, value.kept)
    for product in reversed(scales):
        result = call("*", replace(result.type, dtype=product.type.dtype), result, product.args[1])
    return result

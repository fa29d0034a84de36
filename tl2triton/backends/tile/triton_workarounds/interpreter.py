"""Keeps code running in Triton's own interpreter, where a translated module meets none of our corrections."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir.dtypes import BOOL
from tl2triton.lir.cleanup.known import Known
from tl2triton.lir.nodes import Assign, Call, Literal, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import call
from tl2triton.lir.rewrite import map_statements, map_values
from tl2triton.lir.types import Type
from tl2triton.lir.visit import all_values, map_operands, op_of, with_parts


def spread_conditions(lowered: Lowered) -> Lowered:
    """The interpreter spreads a scalar comparison over a tile in the type of its operands. No mask may have that type
    in 3.9, and `&` takes no floats in any release. Atomics also take no Python bool, which a test of an index is."""
    spread = [parts(value)[n] for value in all_values(lowered.body) for n in _conditions(value)]
    if not spread:
        return lowered
    variables = {x for x in spread if isinstance(x, Symbol)} - set(lowered.params)

    def use(_: Value, value: Value) -> Value:
        inner = list(parts(value))
        for n in _conditions(value):
            inner[n] = inner[n] if isinstance(inner[n], Symbol) and inner[n] in variables else _as_mask(inner[n])
        return with_parts(value, inner)

    def assignment(_: Stmt, stmt: Stmt) -> list[Stmt]:
        is_spread = isinstance(stmt, Assign) and stmt.target in variables and not isinstance(stmt.value, Literal)
        return [map_operands(stmt, _as_mask) if is_spread else stmt]

    return replace(lowered, body=map_statements(map_values(lowered.body, use), assignment))


def _as_mask(condition: Value) -> Value:
    return call("as_mask", condition.type, condition)


def _conditions(value: Value) -> list[int]:
    """The positions of the scalar conditions that an operation spreads."""
    if not isinstance(value, Call):
        return []
    inner, is_atomic = parts(value), value.op.startswith("atomic_")
    found = [n for n, x in enumerate(inner) if x.type == Type(BOOL) and (n or value.op != "where")]
    if not found or not (is_atomic or value.type.shape or any(x.type.shape for x in inner)):
        return []
    masks = [n for n, (name, _) in enumerate(value.keywords, len(value.args)) if name == "mask"]
    return [n for n in found if not isinstance(inner[n], Literal) or (is_atomic and n in masks)]


def complement_by_xor(lowered: Lowered) -> Lowered:
    """The interpreter of Triton 3.6 has no `~` of an unsigned integer."""

    def is_complement(value: Value) -> bool:
        return op_of(value) == "~" and value.type.dtype.kind == "uint"

    if not any(map(is_complement, all_values(lowered.body))):
        return lowered
    known: Known = Known(lowered)

    def change(_: Value, value: Value) -> Value:
        if not is_complement(value):
            return value
        (x,), dtype = parts(value), value.type.dtype
        ones = int(dtype.highest)
        return call("^", value.type, x, ones if known.is_typed(x) else call("full", Type(dtype), (), ones, dtype))

    return replace(lowered, body=map_values(lowered.body, change))

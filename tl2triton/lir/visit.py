"""Walking and rewriting lowered IR, and what its calls do to memory."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tl2triton.ir.ops import FUNCTIONS
from tl2triton.lir.nodes import (
    Assign,
    Attribute,
    Block,
    Call,
    Do,
    Global,
    If,
    Items,
    Loop,
    Operator,
    Stmt,
    Symbol,
    UserFunction,
    Value,
    While,
    parts,
)
from tl2triton.lir.ops import Trait

_OPERANDS = {
    Assign: ("value",),
    Do: ("value",),
    Loop: ("start", "stop", "step"),
    While: ("condition",),
    If: ("condition",),
}
_BLOCKS = {Loop: ("body",), While: ("body",), If: ("body", "orelse")}

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_ACTING = ("store", "scatter", "atomic_", "debug_barrier", "device_", "assume", "grid_sync", "inline_asm")
_PURE_HELPERS = ("floordiv", "floormod", "ceildiv", "combine_", "pick", "take", "launched")


class Effect(enum.Enum):
    NONE = enum.auto()
    READS = enum.auto()
    """The result depends on memory."""
    ACTS = enum.auto()
    """The call must happen, once and in its place."""


def callee(value: Value) -> str:
    """The last part of the name that a value calls; empty for a user's function and for what is no call."""
    function = value.function if isinstance(value, Call) else None
    if isinstance(function, Global):
        return function.path.rpartition(".")[2]
    return function.name if isinstance(function, Attribute) else ""


def effect_of(value: Value) -> Effect:
    """What a value itself does, apart from the values inside it."""
    if not isinstance(value, Call):
        return Effect.NONE
    name, function = callee(value), value.function
    if name.startswith(_ACTING) or any(keyword == "volatile" for keyword, _ in value.keywords):
        return Effect.ACTS
    if isinstance(function, Global) and function.path.startswith("helpers."):
        return Effect.NONE if name.startswith(_PURE_HELPERS) else Effect.READS
    reads = name.startswith("load") or not name or (name == "gather" and isinstance(function, Attribute))
    return Effect.READS if reads else Effect.NONE


def blocks(stmt: Stmt) -> list[Block]:
    return [getattr(stmt, name) for name in _BLOCKS.get(type(stmt), ())]


def map_blocks(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    changed: dict[str, Any] = {name: change(getattr(stmt, name)) for name in _BLOCKS.get(type(stmt), ())}
    return replace(stmt, **changed) if changed else stmt


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, parents first."""
    for stmt in body:
        yield stmt
        for block in blocks(stmt):
            yield from walk(block)


def assigned(body: Iterable[Stmt]) -> list[Symbol]:
    """The target of every assignment and loop, once for each."""
    stmts = (stmt for stmt in walk(body) if isinstance(stmt, Assign | Loop))
    return [stmt.target if isinstance(stmt, Assign) else stmt.index for stmt in stmts]


def operands(stmt: Stmt) -> list[Value]:
    """A statement's own values; not those of the blocks inside it."""
    options = [value for _, value in stmt.options] if isinstance(stmt, Loop) else []
    return [getattr(stmt, name) for name in _OPERANDS[type(stmt)]] + options


def map_operands(stmt: Stmt, change: Callable[[Any], Value]) -> Stmt:
    changed: dict[str, Any] = {name: change(getattr(stmt, name)) for name in _OPERANDS[type(stmt)]}
    return replace(stmt, **changed)


def values_in(roots: Iterable[Value]) -> Iterator[Value]:
    """Every value in `roots`; an object that they share comes once."""
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            pending += parts(value)


def symbols_in(roots: Iterable[Value]) -> list[Symbol]:
    return [value for value in values_in(roots) if isinstance(value, Symbol)]


def with_parts(value: Value, new: Sequence[Value]) -> Value:
    """`value` with other values in the places that `parts` lists."""
    if isinstance(value, Call):
        split = 1 + len(value.args)
        keywords = zip((name for name, _ in value.keywords), new[split:], strict=True)
        return Call(new[0], tuple(new[1:split]), tuple(keywords))
    if isinstance(value, Operator):
        return Operator(value.spelling, tuple(new))
    if isinstance(value, Items):
        return Items(tuple(new), value.brackets)
    return replace(value, value=new[0]) if new else value  # type: ignore[type-var]


def traits_in(body: Block) -> Trait:
    """The traits of all the operations in a body."""
    maths = {path for row in FUNCTIONS.values() for path in (row.precise, row.fast)}
    traits = Trait(0)
    for value in values_in(value for stmt in walk(body) for value in operands(stmt)):
        if isinstance(value, UserFunction) or (isinstance(value, Global) and value.path in maths):
            traits |= Trait.MATHS
        elif isinstance(value, Global) and value.path == "tl.device_assert":
            traits |= Trait.ASSERTS
    return traits

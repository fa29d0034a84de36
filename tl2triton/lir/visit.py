"""Walking and rewriting lowered IR, and asking the table of operations about its values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.lir.nodes import Assign, Block, Call, Do, If, Items, Loop, Return, Stmt, Symbol, Value, While, parts
from tl2triton.lir.ops import Effect, Form, Trait, row

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_OPERANDS = {
    Assign: ("value",),
    Do: ("value",),
    Return: ("value",),
    Loop: ("start", "stop", "step"),
    While: ("condition",),
    If: ("condition",),
}
_BLOCKS = {Loop: ("body",), While: ("body",), If: ("body", "orelse")}


def op_of(value: Value) -> str | None:
    return value.op if isinstance(value, Call) else None


def unconverted(value: Value) -> Value:
    """The operand of a conversion that has no keyword, such as `bitcast`. Any other value is given back."""
    return value.args[0] if isinstance(value, Call) and value.op in ("to", "cast") and not value.keywords else value


def is_widening(value: Value) -> bool:
    """Whether a value is a conversion from int32 to int64."""
    return op_of(value) in ("to", "cast") and value.type.dtype is INT64 and parts(value)[0].type.dtype is INT32


def form_of(value: Value) -> Form | None:
    return row(value.op).form if isinstance(value, Call) else None


def effect_of(value: Value) -> Effect:
    """What a value itself does, apart from the values inside it."""
    return row(value.op).effect if isinstance(value, Call) else Effect.NONE


def has_trait(value: Value, trait: Trait) -> bool:
    return isinstance(value, Call) and trait in row(value.op).traits


def traits_in(body: Block) -> Trait:
    """The traits of all the operations in a body."""
    traits = Trait.NONE
    for name in {value.op for value in all_values(body) if isinstance(value, Call)}:
        traits |= row(name).traits
    return traits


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


def all_values(body: Block) -> Iterator[Value]:
    return values_in(value for stmt in walk(body) for value in operands(stmt))


def reads_in(body: Block) -> Counter[Symbol]:
    """How many statements read each symbol."""
    return Counter(symbol for stmt in walk(body) for symbol in symbols_in(operands(stmt)))


def post_order(roots: Sequence[Value]) -> Iterator[Value]:
    """Every value in `roots`, left to right and each after its parts; an object that they share comes once."""
    pending, seen = [(root, False) for root in reversed(roots)], set()
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += [(value, True), *((part, False) for part in reversed(parts(value)))]


def fold(
    root: _Item,
    children: Callable[[_Item], Sequence[_Item]],
    known: Callable[[_Item], _Result | None],
    combine: Callable[[_Item, list[_Result]], _Result],
) -> _Result:
    """`known(root)`, or else `combine(root, the fold of each child)`: left to right, and to any depth."""
    results: list[_Result] = []
    pending: list[tuple[_Item, int | None]] = [(root, None)]
    while pending:
        item, start = pending.pop()
        if start is not None:
            results[start:] = [combine(item, results[start:])]
        elif (result := known(item)) is not None:
            results.append(result)
        else:
            pending.append((item, len(results)))
            pending += [(child, None) for child in reversed(children(item))]
    return results[0]


def with_parts(value: Value, new: Sequence[Value]) -> Value:
    """`value` with other values in the places that `parts` lists."""
    if isinstance(value, Call):
        split = len(value.args)
        keywords = zip((name for name, _ in value.keywords), new[split:], strict=True)
        return Call(value.op, value.type, tuple(new[:split]), tuple(keywords))
    if isinstance(value, Items):
        return Items(tuple(new), value.brackets)
    return replace(value, value=new[0]) if new else value  # type: ignore[type-var]

"""Conditional values, whose arms may have effects: atomics, collectives, random numbers and macros.

IR expressions are pure, so such a call emits a statement and gives a variable. Where the variable turns out to be
in an arm of a conditional, the statement moves under the arm's condition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from tl2triton.frontend import values
from tl2triton.frontend.builder import Builder, active, current
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import DType, promote
from tl2triton.ir.expr import Const, Expr, Var
from tl2triton.ir.stmt import Block, If, Let, Stmt, Store


@contextmanager
def effect(name: str, element: DType) -> Iterator[Var]:
    """Gives a variable for the statements emitted inside to bind."""
    builder = current()
    earlier, items = dict(builder.effects), builder.frames[-1].items
    start, result = len(items), builder.variable(name, element)
    yield result
    builder.effects = {**earlier, result: [item for item in items[start:] if isinstance(item, Stmt)]}


def kept(value: Any) -> Any:
    """A scalar that is computed once, however often it is used."""
    node = values.expr(value)
    if isinstance(node, Const | Var):
        return values.Value(node)
    with effect("value", node.dtype) as result:
        current().emit(Let(result, node))
    return values.Value(result)


def _needed(builder: Builder, value: Any) -> set[Var]:
    """The pending results that a value depends on."""
    wanted = set().union(*(part.variables for part in values.parts_of(value)))
    for result, statements in reversed(builder.effects.items()):
        if result in wanted:
            wanted |= visit.variables(statements)
    return wanted & builder.effects.keys()


def _withdrawn(builder: Builder, results: set[Var]) -> Block:
    moved = [stmt for result in list(builder.effects) if result in results for stmt in builder.effects.pop(result)]
    if moved:
        items = builder.frames[-1].items
        items[:] = [item for item in items if item not in moved]
    return tuple(dict.fromkeys(moved))


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    """A conditional value whose arms have been evaluated already."""
    builder = active()
    if builder is None or not builder.effects:
        return values.elementwise(build.select, condition, then, otherwise)
    always, first, second = (_needed(builder, value) for value in (condition, then, otherwise))
    body, orelse = _withdrawn(builder, first - second - always), _withdrawn(builder, second - first - always)
    return _joined(condition, (body, then), (orelse, otherwise))


def choose(condition: Expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> tuple[Block, Any, Block, Any]:
    """Evaluates the two arms of a run-time conditional, and gives the statements and the value of each."""
    builder = current()
    earlier, found = dict(builder.effects), []
    for arm, when in ((then, condition), (otherwise, build.unary("not", condition))):
        frame = builder.open("branch", when=when)
        value = arm()
        value = value if type(value) is float else values.wrap(values.parts_of(value))
        found += [builder.take(frame), value]
    builder.effects = earlier
    return tuple(found)  # type: ignore[return-value]


def conditional(condition: Expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()` at run time."""
    body, first, orelse, second = choose(condition, then, otherwise)
    return _joined(condition, (body, first), (orelse, second))


def logical(name: str, left: Expr, right: Callable[[], Any]) -> Any:
    """`and` or `or` with a run-time left side."""
    runs = left if name == "and" else build.unary("not", left)
    body, value, _, _ = choose(runs, lambda: values.truth(right()), lambda: False)
    if body:
        return _joined(runs, (body, value), ((), name == "or"))
    return values.Value(build.binary(name, left, values.expr(value)))


def _joined(condition: Any, *arms: tuple[Block, Any]) -> Any:
    if not any(body for body, _ in arms):
        return values.elementwise(build.select, condition, *(value for _, value in arms))
    builder, test = current(), values.truth(condition)
    element = reduce(promote, (values.expr(value).dtype for _, value in arms))
    chosen, loc = build.load(builder.local("chosen", element), ()), builder.here()
    body, orelse = ((*body, Store(chosen, *values.converted(value, element), loc=loc)) for body, value in arms)
    with effect("chosen", element) as result:
        if isinstance(test, Const):
            builder.frames[-1].items.extend(body if test.value else orelse)
        else:
            builder.emit(If(test, body, orelse))
        builder.emit(Let(result, chosen))
    return values.Value(result)

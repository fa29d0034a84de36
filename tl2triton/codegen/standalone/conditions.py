"""Expressions that tell configurations apart. A configuration is a row of values, by the constant's name."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tl2triton.codegen.standalone import trees
from tl2triton.codegen.standalone.trees import constant, literal

Row = Mapping[str, Any]
_OPPOSITES = {ast.Lt: ast.GtE, ast.GtE: ast.Lt, ast.Gt: ast.LtE, ast.LtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
_EITHER = ["(False,)", "(True,)"]
_MOST_NAMES = 3
"""Past this many, a condition names every constant, rather than search for the fewest."""


def projected(rows: Iterable[Row], names: Sequence[str]) -> list[tuple[Any, ...]]:
    """The distinct values that these constants take together."""
    return list(dict.fromkeys(tuple(row[name] for name in names) for row in rows))


def _joined(operator: Any, parts: Sequence[ast.expr]) -> ast.expr:
    flat = [x for part in parts for x in (part.values if isinstance(getattr(part, "op", 0), operator) else [part])]  # type: ignore[attr-defined]
    return flat[0] if len(flat) == 1 else ast.BoolOp(operator(), flat)


def _equals(name: str, value: Any, is_flag: bool) -> ast.expr:
    if is_flag:
        return constant(name) if value else negated(constant(name))
    return ast.Compare(constant(name), [ast.Is() if value is None else ast.Eq()], [literal(value)])


def negated(test: ast.expr) -> ast.expr:
    """Of a test in which no number is NaN."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.Compare(left, [operator], right) if type(operator) in _OPPOSITES:
            return ast.Compare(left, [_OPPOSITES[type(operator)]()], right)
        case ast.BoolOp(operator, values):
            return ast.BoolOp(ast.And() if isinstance(operator, ast.Or) else ast.Or(), list(map(negated, values)))
    return ast.UnaryOp(ast.Not(), test)


def _any_of(rows: Sequence[Row], names: Sequence[str], others: Sequence[Row] = ()) -> ast.expr:
    flags = [all(isinstance(row[name], bool) for row in (*rows, *others)) for name in names]
    return _joined(
        ast.Or, [_joined(ast.And, list(map(_equals, names, values, flags))) for values in projected(rows, names)]
    )


def separating(rows: Sequence[Row], others: Sequence[Row], names: Sequence[str]) -> ast.expr:
    """A short condition that holds in `rows` and not in `others`."""
    few = (chosen for count in range(1, _MOST_NAMES + 1) for chosen in itertools.combinations(names, count))
    chosen = next((x for x in few if set(projected(rows, x)).isdisjoint(projected(others, x))), names)
    return _any_of(rows, chosen, others)


def shorten(body: Sequence[ast.stmt], rows: Sequence[Row], names: Sequence[str]) -> None:
    """Gives each branch on these constants a shorter test, if one says the same in every row."""
    for node in (node for stmt in body for node in ast.walk(stmt) if isinstance(node, ast.If | ast.IfExp)):
        if isinstance(node.test, ast.BoolOp) and trees.names_in(node.test) <= {constant(name).id for name in names}:
            holding = [row for row in rows if trees.evaluated(node.test, row)]
            others = [row for row in rows if not trees.evaluated(node.test, row)]
            if holding and others:
                tests = node.test, separating(holding, others, names), negated(separating(others, holding, names))
                node.test = min(tests, key=lambda test: len(ast.unparse(test)))


def choice(rows: Sequence[Row], nodes: Sequence[ast.expr], names: Sequence[str]) -> ast.expr:
    """An expression that is `nodes[i]` in `rows[i]`."""
    groups = grouped(range(len(rows)), lambda at: ast.dump(nodes[at]))
    result, later = nodes[groups[-1][0]], [rows[at] for at in groups[-1]]
    for group in reversed(groups[:-1]):
        own = [rows[at] for at in group]
        result = ast.IfExp(separating(own, later, names), nodes[group[0]], result)
        later += own
    return result


def independent(rows: Sequence[Row], names: Sequence[str]) -> list[list[str]]:
    """Splits the constants into sets, such that every mix of the sets' values is among the rows."""
    sets, rest = [], list(names)
    for name in names:
        others = [other for other in rest if other != name]
        if len(projected(rows, [name])) * len(projected(rows, others)) == len(projected(rows, rest)):
            sets.append([name])
            rest = others
    return sets + [rest] * bool(rest)


def only(rows: Sequence[Row], names: Sequence[str]) -> ast.expr | None:
    """A condition that holds for just the values that these constants have in some row. None if any will do."""
    parts = (part for part in independent(rows, names) if sorted(map(repr, projected(rows, part))) != _EITHER)
    tests = [_any_of(rows, part) for part in parts]
    return _joined(ast.And, tests) if tests else None


def either(first: ast.expr, second: ast.expr) -> ast.expr:
    return _joined(ast.Or, [first, second])


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())

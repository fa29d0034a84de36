"""Looking at, and changing, the syntax trees of generated functions.

A *constant* is a name whose value is known before a kernel is compiled. Until the last step its identifier starts with
`$`, so that it meets no variable. Statements carry the `loc` that they came from.
"""

from __future__ import annotations

import ast
import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton

from tl2triton import syntax
from tl2triton.errors import Location

_MARK = "$"
_BLOCKS = ("body", "orelse")
_ARITHMETIC = ("float", "tl.cdiv", "triton.cdiv", "triton.next_power_of_2")
_DTYPE = re.compile(r"bool|(u?int|b?float)\d\w*")


def constant(name: str) -> ast.Name:
    return ast.Name(_MARK + name, ast.Load())


def constant_name(node: ast.AST) -> str | None:
    return node.id[1:] if isinstance(node, ast.Name) and node.id.startswith(_MARK) else None


def constants_in(*nodes: ast.AST) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for part in ast.walk(node) if (name := constant_name(part))))


def filled(template: str, **parts: ast.expr) -> Any:
    """The statement or expression that `template` spells, with `parts` in place of those names."""
    node = syntax.parse(template).body[0]
    node = replaced(node, lambda part: copied(parts.get(part.id)) if isinstance(part, ast.Name) else None)
    return node.value if isinstance(node, ast.Expr) else node


def literal(value: Any) -> ast.expr:
    if isinstance(value, tuple):
        return ast.Tuple(list(map(literal, value)), ast.Load())
    is_infinite = isinstance(value, float) and math.isinf(value)
    return syntax.parse(f"float('{value}')" if is_infinite else repr(value), mode="eval").body


def copied(node: Any) -> Any:
    return copy.deepcopy(node)


def replaced(node: Any, change: Callable[[Any], ast.AST | None]) -> Any:
    """Puts what `change` gives in place of the outermost nodes for which it gives one."""
    if (new := change(node)) is not None:
        return new
    for field, value in ast.iter_fields(node):
        if isinstance(value, list):
            value[:] = [replaced(item, change) if isinstance(item, ast.AST) else item for item in value]
        elif isinstance(value, ast.AST):
            setattr(node, field, replaced(value, change))
    return node


def evaluated(node: ast.expr, values: Mapping[str, Any]) -> Any:
    """The value of an expression of constants."""
    tree = ast.fix_missing_locations(ast.Expression(copy.deepcopy(node)))
    names = {_MARK + name: value for name, value in values.items()}
    return eval(compile(tree, "<formula>", "eval"), {"triton": triton, "tl": triton, **names})


# Statements


def loc_of(stmt: ast.AST) -> Location | None:
    return getattr(stmt, "loc", None)


def located_at(stmt: Any, loc: Location | None) -> Any:
    stmt.loc = loc
    return stmt


def blocks(stmt: ast.AST) -> list[list[ast.stmt]]:
    return [getattr(stmt, field) for field in _BLOCKS if isinstance(stmt, ast.stmt) and hasattr(stmt, field)]


def statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """In the order in which they are written, those inside others included."""
    for stmt in body:
        yield stmt
        for block in blocks(stmt):
            yield from statements(block)


def all_blocks(body: list[ast.stmt]) -> list[list[ast.stmt]]:
    return [body, *(block for stmt in statements(body) for block in blocks(stmt))]


def head(stmt: ast.AST) -> Iterator[ast.AST]:
    """A statement's nodes, without the statements inside it."""
    for child in ast.iter_child_nodes(stmt):
        if not isinstance(child, ast.stmt):
            yield from ast.walk(child)


def is_static(stmt: ast.AST) -> bool:
    """Whether a statement is a branch on constants, of which Triton compiles only one side."""
    return isinstance(stmt, ast.If) and getattr(stmt, "is_static", False)


def targets(stmt: ast.AST) -> list[str]:
    """The variables that a statement itself sets."""
    parts = [*getattr(stmt, "targets", ()), *filter(None, [getattr(stmt, "target", None)])]
    return [node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]


def assigned(body: Iterable[ast.stmt]) -> list[str]:
    return list(dict.fromkeys(name for stmt in statements(body) for name in targets(stmt)))


def own_variables(function: ast.FunctionDef) -> list[str]:
    """Those that a function assigns, but for its parameters."""
    params = {arg.arg for arg in function.args.args}
    return [name for name in assigned(function.body) if name not in params]


def names_in(node: ast.AST) -> set[str]:
    parts = list(ast.walk(node))
    return {x.id for x in parts if isinstance(x, ast.Name)} | {x.arg for x in parts if isinstance(x, ast.arg)}


def is_gluon(function: ast.FunctionDef) -> bool:
    return ast.unparse(function.decorator_list[0]) == "gluon.jit"


def is_call(node: Any, function: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == function


# Literals, and what is left without them


def is_literal(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return getattr(node.value, "id", None) in ("tl", "torch") and bool(_DTYPE.fullmatch(node.attr))
    return isinstance(node, ast.Constant) and node.value is not None


@dataclass(frozen=True, eq=False)
class Slot:
    """The place of a literal: a number, a string, a truth value or a dtype."""

    parent: Any
    field: str
    index: int | None

    @property
    def node(self) -> Any:
        held = getattr(self.parent, self.field)
        return held if self.index is None else held[self.index]

    @property
    def value(self) -> Any:
        return self.node.value if isinstance(self.node, ast.Constant) else ast.unparse(self.node)

    def put(self, node: ast.expr) -> None:
        if self.index is None:
            setattr(self.parent, self.field, node)
        else:
            getattr(self.parent, self.field)[self.index] = node


def is_fixed(node: ast.AST) -> bool:
    """Whether an expression is made of literals and constants alone."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in _ARITHMETIC and all(map(is_fixed, node.args))
    if isinstance(node, ast.BinOp | ast.IfExp | ast.Compare | ast.BoolOp):
        return all(is_fixed(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
    return is_literal(node) or constant_name(node) is not None


def slots(node: ast.AST, is_slot: Callable[[ast.AST], bool] = is_literal) -> Iterator[Slot]:
    """Those of a statement's head, in order."""
    for field, value in ast.iter_fields(node):
        for index, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(child, ast.AST) and is_slot(child):
                yield Slot(node, field, index)
            elif isinstance(child, ast.AST) and not isinstance(child, ast.stmt):
                yield from slots(child, is_slot)


def shape(node: Any, rename: Callable[[str], Any] = str, is_slot: Callable[[ast.AST], bool] | None = is_literal) -> Any:
    """Equal for the heads of two statements that differ only in their slots, and in names that `rename` joins."""
    if isinstance(node, list):
        return tuple(shape(item, rename, is_slot) for item in node if not isinstance(item, ast.stmt))
    if not isinstance(node, ast.AST):
        return repr(node)
    if is_slot and is_slot(node):
        return "slot"
    if isinstance(node, ast.Name):
        return "name", rename(node.id)
    return type(node), *(shape(getattr(node, field, None), rename, is_slot) for field in _fields(node))


def _fields(node: ast.AST) -> list[str]:
    skipped = ("ctx", *_BLOCKS) if isinstance(node, ast.stmt) else ("ctx",)
    return [field for field in node._fields if field not in skipped]


def block_shape(body: Sequence[ast.stmt], rename: Callable[[str], Any] = str, is_slot: Any = is_literal) -> Any:
    return tuple(
        (shape(stmt, rename, is_slot), *(block_shape(block, rename, is_slot) for block in blocks(stmt)))
        for stmt in body
    )


def numbering(names: Iterable[str]) -> Callable[[str], Any]:
    """A `rename` under which it does not matter what these variables are called."""
    numbers = {name: number for number, name in enumerate(names)}
    return lambda name: numbers.get(name, name)

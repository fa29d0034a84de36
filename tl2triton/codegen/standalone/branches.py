"""Makes one body of two. What they share is written once, and the rest stands under a branch on constants."""

from __future__ import annotations

import ast
import contextlib
import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tl2triton.codegen.standalone import trees
from tl2triton.codegen.standalone.conditions import Row, either, negated


def is_launch(stmt: ast.AST) -> bool:
    return isinstance(stmt, ast.Expr) and isinstance(getattr(stmt.value, "func", None), ast.Subscript)


def aligned(first: Sequence[Any], second: Sequence[Any]) -> list[tuple[bool, slice, slice]]:
    """Runs of two lists of keys, each with whether they are equal."""
    if first == second:
        return [(True, slice(None), slice(None))]
    runs = difflib.SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    return [(kind == "equal", slice(i, j), slice(k, m)) for kind, i, j, k, m in runs]


def alike(first: Sequence[ast.stmt], second: Sequence[ast.stmt], is_host: bool = False) -> Iterator[tuple[Any, Any]]:
    """Pairs statements, inner ones too, that came from one line and differ only in literals and variables."""

    def keys(body: Sequence[ast.stmt]) -> list[Any]:
        own = () if is_host else set(trees.assigned(body))
        return [
            (trees.loc_of(stmt), trees.shape(stmt, lambda name: "" if name in own else name))
            for stmt in trees.statements(body)
        ]

    ours, theirs = list(trees.statements(first)), list(trees.statements(second))
    for is_equal, left, right in aligned(keys(first), keys(second)):
        yield from zip(ours[left], theirs[right], strict=True) if is_equal else ()


def rename_like(first: ast.FunctionDef, second: ast.FunctionDef) -> None:
    """Gives the variables of `first` the names of their likes in `second`. No two get one name."""
    own = trees.own_variables(first)
    fixed, names = trees.names_in(first).difference(own), dict[str, str]()
    for a, b in alike(first.body, second.body):
        for old, new in zip(trees.targets(a), trees.targets(b), strict=True):
            if old in own and old not in names and new not in (*fixed, *names.values()):
                names[old] = new
    taken = {*trees.names_in(first), *trees.names_in(second)}
    for old in [name for name in own if name not in names and name in names.values()]:
        stem = old.rstrip("0123456789").rstrip("_")
        names[old] = next(name for count in itertools.count(2) if (name := f"{stem}_{count}") not in taken)
        taken.add(names[old])
    for node in ast.walk(first):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)


@dataclass(frozen=True)
class Fork:
    """`test` holds in the configurations `first`, and not in `second`. For a flag of each call, there are none."""

    test: ast.expr
    first: Sequence[Row] = ()
    second: Sequence[Row] = ()

    def merged(self, first: list[ast.stmt], second: list[ast.stmt], is_host: bool = False) -> list[ast.stmt]:
        """Statements that do just what `first` does where the test holds, and else just what `second` does."""

        def key(stmt: Any) -> Any:
            if is_host and is_launch(stmt):
                return trees.shape(stmt.value.func), tuple(keyword.arg for keyword in stmt.value.keywords)
            if is_host and _sets_one(stmt):
                return stmt.targets[0].id
            if not is_host and _is_counted(stmt):
                return (
                    stmt.target.id,
                    trees.shape([stmt.iter.func, *stmt.iter.keywords], is_slot=trees.is_fixed),
                    len(stmt.iter.args),
                )
            return trees.shape(stmt, is_slot=None if trees.is_static(stmt) else trees.is_fixed)

        result: list[ast.stmt] = []
        for is_equal, left, right in aligned(list(map(key, first)), list(map(key, second))):
            if is_equal:
                result += [self._one(a, b, is_host) for a, b in zip(first[left], second[right], strict=True)]
            else:
                result += self._branch(first[left], second[right])
        return result

    def _one(self, first: Any, second: Any, is_host: bool) -> ast.stmt:
        if is_host and (is_launch(first) or _sets_one(first)):
            for a, b in zip(*(x.value.keywords if is_launch(x) else [x] for x in (first, second)), strict=True):
                b.value = self._expression(a.value, b.value)
            return second
        if not is_host and _is_counted(first):
            second.iter.args = list(map(self._expression, first.iter.args, second.iter.args))
            for a, b in zip(first.iter.keywords, second.iter.keywords, strict=True):
                self._fill(a, b)
        else:
            self._fill(first, second)
        for a, b in zip(trees.blocks(first), trees.blocks(second), strict=True):
            b[:] = self.merged(a, b, is_host)
        return second

    def _expression(self, first: ast.expr, second: ast.expr) -> ast.expr:
        if trees.shape(first, is_slot=trees.is_fixed) != trees.shape(second, is_slot=trees.is_fixed):
            return self._either(first, second)
        self._fill(ast.Expr(first), holder := ast.Expr(second))
        return holder.value

    def _fill(self, first: ast.AST, second: ast.AST) -> None:
        for a, b in list(zip(trees.slots(first, trees.is_fixed), trees.slots(second, trees.is_fixed), strict=True)):
            if ast.unparse(a.node) == ast.unparse(b.node) or _agree(a.node, b.node, self.first):
                continue
            b.put(a.node if _agree(a.node, b.node, self.second) else self._either(a.node, b.node))

    def _either(self, first: ast.expr, second: ast.expr) -> ast.expr:
        test = trees.copied(self.test)
        if (
            isinstance(second, ast.IfExp)
            and trees.constants_in(second.test)
            and ast.dump(second.body) == ast.dump(first)
        ):
            return ast.IfExp(either(test, second.test), first, second.orelse)
        return ast.IfExp(test, first, second)

    def _branch(self, first: list[ast.stmt], second: list[ast.stmt]) -> Iterator[ast.stmt]:
        first, second = ([stmt for stmt in side if not isinstance(stmt, ast.Pass)] for side in (first, second))
        test = trees.copied(self.test)
        if first and len(second) == 1 and trees.is_static(earlier := cast(ast.If, second[0])):
            if _same(first, earlier.orelse):
                earlier.test, earlier.body, earlier.orelse = negated(earlier.test), earlier.orelse, earlier.body
            if _same(first, earlier.body):
                earlier.test = either(test, earlier.test)
                yield earlier
                return
        if not first or (second and isinstance(test, ast.UnaryOp)):
            first, second, test = second, first, negated(test)
        if first:
            branch = trees.located_at(ast.If(test, first, second), trees.loc_of(first[0]))
            branch.is_static = True
            yield branch


def _is_counted(stmt: ast.stmt) -> bool:
    """Two such loops can share a body, whatever their bounds."""
    return isinstance(stmt, ast.For) and isinstance(stmt.iter, ast.Call)


def _same(first: Sequence[ast.stmt], second: Sequence[ast.stmt]) -> bool:
    return trees.block_shape(first, is_slot=None) == trees.block_shape(second, is_slot=None)


def _sets_one(stmt: ast.stmt) -> bool:
    return isinstance(stmt, ast.Assign) and isinstance(stmt.targets[0], ast.Name)


def _agree(first: ast.expr, second: ast.expr, rows: Sequence[Row]) -> bool:
    """A dtype, or a flag of each call, has no value here."""
    with contextlib.suppress(NameError, AttributeError, ArithmeticError, TypeError):
        return bool(rows) and all(
            repr(trees.evaluated(first, row)) == repr(trees.evaluated(second, row)) for row in rows
        )
    return False

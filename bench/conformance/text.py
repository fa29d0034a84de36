"""Rewrites a test module without the statements that inspect generated text or TVM's IR.

A statement that compares results is never dropped, nor is anything that a kept statement reads.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

MARK = "__compared__"
"""The function that the rewritten module calls after each comparison of results."""

_TEXT = re.compile(
    r"\b(get_)?(kernel|host)_source\(|\.(kernel|host)_source$|\.(inspect_source|script|_get_ptx|_get_sass)\("
    r"|\b(tilelang|tl|engine)\.lower\(|\.transform\.\w+\(|post_order_visit\(|structural_equal\("
    r"|\barith\.\w+\(|\.(device_mod|host_mod|body)$|^(capfd|capsys|caplog)\."
)
_RESULT = re.compile(
    r"(assert_close|allclose|\.equal|array_equal|assert_equal|calc_diff|torch\.(all|any|isnan|count_nonzero))\($"
    r"|\.(item|tolist|cpu|all|any|max|sum)\($"
)
_COMPARISON = re.compile(r"assert_(close|allclose|equal|array_equal)$")
_COMPILERS = ("tilelang.compile", "tl.compile")
"""These give a kernel, whatever they are given."""
_MUTATORS = ("append", "extend", "add", "update")


def _heads(node: ast.AST) -> Iterator[str]:
    """How each attribute is spelled, and each call up to its bracket."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call | ast.Attribute):
            yield f"{ast.unparse(part.func)}(" if isinstance(part, ast.Call) else ast.unparse(part)


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def _changed(node: ast.AST) -> set[str]:
    """The names that are bound, or whose containers are added to."""
    holders = [part.value for part in ast.walk(node) if isinstance(part, ast.Subscript) and type(part.ctx) is ast.Store]
    holders += [part.value for part in ast.walk(node) if isinstance(part, ast.Attribute) and part.attr in _MUTATORS]
    inner = [_names(part.target, ast.Store) for part in ast.walk(node) if isinstance(part, ast.comprehension)]
    bound = _names(node, ast.Store).difference(*inner)
    return bound | {holder.id for holder in holders if isinstance(holder, ast.Name)}


def _subject(node: ast.AST) -> ast.AST | None:
    """What a simple statement computes, or what steers a compound one."""
    field = next((name for name in ("test", "iter", "value") if hasattr(node, name)), None)
    return getattr(node, field) if field and isinstance(node, ast.stmt) else None


def _is_element(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)


def _is_program(node: ast.AST) -> bool:
    """An inner function with a decorator is a kernel or a macro, whose names are its own."""
    return isinstance(node, ast.FunctionDef) and bool(node.decorator_list)


def _host_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not _is_program(child):
            yield child
            yield from _host_nodes(child)


class _Flow:
    """The names that hold what some sources give, in each function of a module."""

    def __init__(self, functions: dict[str, ast.FunctionDef], sources: re.Pattern[str]) -> None:
        self.functions, self.sources = functions, sources
        self.held: dict[str, set[str]] = {name: set() for name in functions}
        self.returned: dict[str, set[int | None]] = {name: set() for name in functions}
        """Which items of its tuple a function gives from the sources. None is the whole value."""
        self._direct: dict[ast.AST, tuple[bool, set[str]]] = {}
        known = None
        while known != (known := sum(map(len, [*self.held.values(), *self.returned.values()]))):
            for name, function in functions.items():
                for node in _host_nodes(function):
                    self._follow(node, name)

    def reaches(self, node: ast.AST, scope: str) -> bool:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _COMPILERS:
            return False
        if node not in self._direct:
            self._direct[node] = any(map(self.sources.search, _heads(node))), _names(node, ast.Load)
        direct, names = self._direct[node]
        return direct or any(name in self.held[scope] or None in self.returned.get(name, ()) for name in names)

    def _items(self, value: ast.AST, scope: str) -> set[int | None]:
        if isinstance(value, ast.Tuple):
            return {n for n, item in enumerate(value.elts) if self.reaches(item, scope)}
        called = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
        return {None} if self.reaches(value, scope) else self.returned.get(called, set())

    def _follow(self, node: ast.AST, scope: str) -> None:
        if isinstance(node, ast.Call) and (callee := self.functions.get(getattr(node.func, "id", ""))):
            given = zip(callee.args.args, node.args, strict=False)
            self.held[callee.name] |= {param.arg for param, arg in given if self.reaches(arg, scope)}
        elif (subject := _subject(node)) and (items := self._items(subject, scope)):
            if isinstance(node, ast.Return):
                self.returned[scope] |= items
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple) and None not in items:
                self.held[scope].update(*(_changed(t) for n, t in enumerate(node.targets[0].elts) if n in items))
            elif not isinstance(node, ast.Assert):
                self.held[scope].update(_changed(node), *map(_changed, self._callbacks(subject, scope)))

    def _callbacks(self, node: ast.AST, scope: str) -> list[ast.AST]:
        """The inner functions that a call is handed, as a walk over IR is."""
        given = {getattr(arg, "id", None) for arg in node.args} if isinstance(node, ast.Call) else set()
        inner = (part for part in self.functions[scope].body if isinstance(part, ast.FunctionDef))
        return [part for part in inner if part.name in given and not _is_program(part)]


class _Rewriter:
    def __init__(self, tree: ast.Module) -> None:
        self.functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self.text, self.results = _Flow(self.functions, _TEXT), _Flow(self.functions, _RESULT)
        self.comparing: set[str] = set()
        while more := {n for n, f in self.functions.items() if n not in self.comparing and self._leads_to_check(f, n)}:
            self.comparing |= more

    def _compares(self, node: ast.AST, scope: str) -> bool:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return bool(_COMPARISON.search(ast.unparse(node.value.func)))
        if isinstance(node, ast.Assert) and any(map(_is_element, ast.walk(node.test))):
            return self.results.reaches(node.test, scope) or not self.text.reaches(node.test, scope)
        raises = isinstance(node, ast.If) and any(isinstance(part, ast.Raise) for part in node.body)
        return (raises or isinstance(node, ast.Assert)) and self.results.reaches(node.test, scope)

    def _leads_to_check(self, node: ast.AST, scope: str) -> bool:
        return bool(_names(node, ast.Load) & self.comparing) or any(self._compares(n, scope) for n in ast.walk(node))

    def _inspects(self, node: ast.AST, scope: str) -> bool:
        if isinstance(node, ast.With):
            return all(self._inspects(part, scope) for part in node.body)
        subject = None if isinstance(node, ast.Return) else _subject(node)
        return bool(subject) and self.text.reaches(subject, scope) and not self._leads_to_check(node, scope)

    def _block(self, block: list[ast.stmt], scope: str, needed: set[str]) -> list[ast.stmt]:
        """New statements in place of a block's. Those that give a needed name its value stay."""
        made: list[ast.stmt] = []
        for node in block:
            if isinstance(node, ast.Assert) and isinstance(getattr(node.test, "op", None), ast.And):
                parts = [ast.copy_location(ast.Assert(test), node) for test in node.test.values]
                if self.text.reaches(node.test, scope):
                    made += self._block(parts, scope, needed)
                    continue
            if self._inspects(node, scope) and (isinstance(node, ast.Assert) or not _changed(node) & needed):
                continue
            made.append(node if _is_program(node) else self._within(node, scope, needed))
            if self._compares(node, scope):
                made.append(ast.copy_location(ast.Expr(ast.Call(ast.Name(MARK, ast.Load()), [], [])), node))
        return made

    def _within(self, node: ast.stmt, scope: str, needed: set[str]) -> ast.stmt:
        fields = dict(ast.iter_fields(node))
        for name in ("body", "orelse", "finalbody"):
            if fields.get(name):
                fields[name] = self._block(fields[name], scope, needed) or [ast.Pass()]
        return ast.copy_location(type(node)(**fields), node)

    def function(self, node: ast.FunctionDef) -> ast.stmt:
        needed: set[str] = set()
        while not (read := _names(made := self._within(node, node.name, needed), ast.Load)) <= needed:
            needed |= read
        return made


def set_aside(tree: ast.Module) -> ast.Module:
    rewriter = _Rewriter(tree)
    body = [rewriter.function(node) if node in rewriter.functions.values() else node for node in tree.body]
    return ast.fix_missing_locations(ast.Module(body, []))

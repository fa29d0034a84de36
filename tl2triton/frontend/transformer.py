"""Rewrites a function's syntax so that its bindings and control flow call `frontend.hooks`."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from typing import Any

from tl2triton.errors import UnsupportedError

HOOKS = "__tl_hooks"
MACRO = "__tl_macro"
_LONGEST_CONDITION = 32
"""The hooks recurse over the terms of an `and` or `or`, so one with more is split in two."""


def _name(name: str, store: bool = False) -> ast.Name:
    return ast.Name(name, ast.Store() if store else ast.Load())


def _method(owner: str, method: str, *args: Any) -> ast.Call:
    operands = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), operands, [])


def _hook(hook: str, *args: Any) -> ast.Call:
    return _method(HOOKS, hook, *args)


def _lambda(body: ast.expr, *params: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(param) for param in params], None, [], [], None, []), body)


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([_name(name, store=True)], value)


def _placed(node: Any, origin: ast.AST) -> Any:
    """Gives the nodes that were made up the first line of `origin`."""
    pending = [node]
    while pending:
        made = pending.pop()
        if not hasattr(made, "lineno"):
            made.lineno = made.end_lineno = origin.lineno  # type: ignore[attr-defined]
            made.col_offset = made.end_col_offset = origin.col_offset  # type: ignore[attr-defined]
            pending.extend(ast.iter_child_nodes(made))
    return node


def _rebound(function: ast.FunctionDef) -> set[str]:
    """The names that a function may bind more than once."""
    nodes = list(ast.walk(function))
    places = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    places.update(node.arg for node in nodes if isinstance(node, ast.arg))
    places.update(name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names)
    return {name for name, count in places.items() if count > 1}


class Transformer(ast.NodeTransformer):
    """Rewrites the body of one function, in place."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._parameters = {arg.arg for arg in ast.walk(function.args) if isinstance(arg, ast.arg)}
        self._rebound = _rebound(function)
        self._numbers = itertools.count()
        self._loops: list[str] = []

    def visit(self, node: ast.AST) -> Any:
        changed = super().visit(node)
        if changed is node:
            return node
        return [_placed(item, node) for item in changed] if isinstance(changed, list) else _placed(changed, node)

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(stmt) for stmt in body)
        return [stmt for item in visited for stmt in (item if isinstance(item, list) else [item])]

    def _temporary(self) -> str:
        return f"__tl_{next(self._numbers)}"

    # Bindings

    def _binding(self, target: ast.expr, value: ast.expr) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [_assign(target.id, _hook("assign", target.id, value, _lambda(_name(target.id))))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.visit(target)], value)]
        pattern: list[ast.expr] = []
        bindings = []
        for element in target.elts:
            temporary = _name(self._temporary(), store=True)
            starred = element.value if isinstance(element, ast.Starred) else None
            pattern.append(ast.Starred(temporary, ast.Store()) if starred else temporary)
            bindings += self._binding(starred or element, _name(temporary.id))
        return [ast.Assign([ast.Tuple(pattern, ast.Store())], _hook("hold", value)), *bindings]

    def _rebinding(self, target: ast.expr | None) -> list[ast.stmt]:
        """Names what a `for` or `with` has bound."""
        nodes = ast.walk(target) if target else ()
        names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        return [_assign(name, _hook("target", name, _lambda(_name(name)))) for name in names]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value = self.visit(node.value)
        if len(node.targets) == 1:
            return self._binding(node.targets[0], value)
        shared = self._temporary()
        bindings = [stmt for target in node.targets for stmt in self._binding(target, _name(shared))]
        return [_assign(shared, _hook("hold", value)), *bindings]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        result = self._temporary()
        update = ast.AugAssign(_name(result, store=True), node.op, self.visit(node.value))
        old = _hook("updated", self.visit_Name(_name(node.target.id)))
        return [_assign(result, old), update, *self._binding(node.target, _name(result))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is not None:
            return self._binding(node.target, self.visit(node.value))
        if not isinstance(node.target, ast.Name) or node.target.id not in self._parameters:
            return ast.Pass()
        name = node.target.id
        return _assign(name, _hook("declare", name, _name(name), self.visit(node.annotation)))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        name = node.target.id
        node.value = _placed(_hook("assign", name, self.visit(node.value), _lambda(_name(name))), node)
        return node

    # Statements

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self._temporary()
        start = _assign(branch, _hook("Branch", self.visit(node.test)))
        arms = (("then", node.body), ("otherwise", node.orelse))
        tests = [ast.If(_method(branch, arm), self.block(body), []) for arm, body in arms if body]
        return [start, *tests, ast.Expr(_method(branch, "end", bool(node.orelse)))]

    def _loop(self, node: ast.For | ast.While, state: ast.expr, target: ast.expr | None) -> list[ast.stmt]:
        loop = self._temporary()
        self._loops.append(loop)
        body = self._rebinding(target) + self.block(node.body)
        self._loops.pop()
        target = target or _name(self._temporary(), store=True)
        repeated = ast.For(target, _name(loop), body, self.block(node.orelse))
        return [_assign(loop, state), repeated, ast.Expr(_method(loop, "end"))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        iterable = self.visit(node.iter)
        if isinstance(node.iter, ast.Call):
            iterable.func = _placed(_hook("iterable", iterable.func), iterable)
        return self._loop(node, _hook("Looping", iterable, bool(node.orelse)), node.target)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        return self._loop(node, _hook("Repeating", _lambda(self.visit(node.test)), endless, bool(node.orelse)), None)

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.If(_method(self._loops[-1], "jump", "break"), [node], [])

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.If(_method(self._loops[-1], "jump", "continue"), [node], [])

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        node.value = node.value and self.visit(node.value)
        return ast.If(_hook("leaves", node.value is not None), [node], [])

    def visit_With(self, node: ast.With) -> ast.stmt:
        names = [stmt for item in node.items for stmt in self._rebinding(item.optional_vars)]
        body = ast.If(_hook("is_traced"), names + self.block(node.body), [])
        return ast.With([self.generic_visit(item) for item in node.items], [body])  # type: ignore[misc]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        if isinstance(node.msg, ast.Constant):
            return ast.Assert(_hook("holds", self.visit(node.test), str(node.msg.value)), node.msg)
        text, message = ast.unparse(node.test), node.msg and self.visit(node.msg)
        return ast.Assert(_hook("holds", self.visit(node.test), text, message and _lambda(message)), message)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        """A function defined inside is a macro, unless its decorators make it something else."""
        return (
            node if node.decorator_list else [node, _assign(node.name, ast.Call(_name(MACRO), [_name(node.name)], []))]
        )

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        node.guard, node.body = node.guard and self.visit(node.guard), self.block(node.body)
        return node

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> ast.expr:
        raise UnsupportedError("a kernel or macro cannot be a generator")

    visit_YieldFrom = visit_Yield

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _hook("mention", node, *((node.id, _lambda(_name(node.id))) if node.id in self._rebound else ()))

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """A comprehension whose value is dropped is a loop like any other."""
        if isinstance(node.value, ast.ListComp):
            for clause in node.value.generators:
                self.generic_visit(clause)
            node.value.elt = self.visit(node.value.elt)
            return node
        return self.generic_visit(node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        origin = node.iter
        self.generic_visit(node)
        node.iter = _placed(_hook("collected", node.iter), origin)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _hook("either", self.visit(node.test), _lambda(self.visit(node.body)), _lambda(self.visit(node.orelse)))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """A long sum leans to the left, and is followed without recursion."""
        spine = [node]
        while isinstance(spine[-1].left, ast.BinOp):
            spine.append(spine[-1].left)
        spine[-1].left = self.visit(spine[-1].left)
        for link in reversed(spine):
            link.right = self.visit(link.right)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if len(node.values) > _LONGEST_CONDITION:
            halves = node.values[: len(node.values) // 2], node.values[len(node.values) // 2 :]
            node.values = [ast.copy_location(ast.BoolOp(node.op, half), half[0]) for half in halves]
        first, *rest = map(self.visit, node.values)
        return _hook("logical", "and" if isinstance(node.op, ast.And) else "or", first, *map(_lambda, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _hook("negate", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        left, rights = self.visit(node.left), [self.visit(right) for right in node.comparators]
        if len(rights) == 1:
            return _compared(left, node.ops[0], rights[0])
        comparisons = (_lambda(_compared(_name("a"), op, _name("b")), "a", "b") for op in node.ops)
        return _hook("chain", left, *itertools.chain(*zip(comparisons, map(_lambda, rights), strict=True)))


def _compared(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if not isinstance(op, ast.In | ast.NotIn):
        return ast.Compare(left, [op], [right])
    found = _hook("contains", left, right)
    return found if isinstance(op, ast.In) else _hook("negate", found)

"""Small changes to a kernel's statements, so that its forms line up before they are merged, and read well after."""

from __future__ import annotations

import ast
import copy
import itertools
import re
from collections import Counter
from typing import Any

from tl2triton.codegen.names import Names
from tl2triton.codegen.standalone import trees
from tl2triton.codegen.standalone.conditions import grouped

_HARMLESS = re.compile(r"tl\.(?!atomic|store|inline_asm|device_)\w+|.*\.to|float", re.S)
_FEW = 2
"""A vector that is used no more often is written out where it is used."""


def inline_ranges(function: ast.FunctionDef) -> None:
    """Writes each `tl.arange` where it is used. One vector may serve axes whose lengths have different names."""
    counts = [name for stmt in trees.statements(function.body) for name in trees.targets(stmt)]
    ranges = {}
    for stmt in list(function.body):
        if isinstance(stmt, ast.Assign) and trees.is_call(stmt.value, "tl.arange"):
            name = trees.targets(stmt)[0]
            if counts.count(name) == 1 and len(function.body) > 1:
                stmt.value.hint, ranges[name] = name, stmt.value  # type: ignore[attr-defined]
                function.body.remove(stmt)
    trees.replaced(function, lambda x: copy.deepcopy(ranges.get(x.id)) if isinstance(x, ast.Name) else None)


def inline_strides(function: ast.FunctionDef) -> None:
    """`offs = rows * 4096` may serve tensors whose strides have different names, so each use does the product."""
    stmts = list(trees.statements(function.body))
    counts = Counter(name for stmt in stmts for name in trees.targets(stmt))
    counts.update(arg.arg for arg in function.args.args)
    products: dict[str, Any] = {}
    for stmt in stmts:
        match stmt:
            case ast.Assign([ast.Name(name)], ast.BinOp(ast.BinOp() as rows, ast.Mult(), ast.Constant(int(stride)))):
                loc = trees.loc_of(stmt)
                if counts[name] == 1 and name.startswith("offs") and not (loc and name in loc.text):
                    stmt.value, products[name] = rows, stride

    def product(node: ast.AST) -> ast.expr | None:
        is_use = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in products
        return ast.BinOp(node, ast.Mult(), ast.Constant(products[node.id])) if is_use else None  # type: ignore[arg-type,attr-defined]

    trees.replaced(function, product)


def one_quotient(node: ast.AST) -> ast.expr | None:
    """`cdiv(cdiv(n, 64), 2)`, which merged tiles leave, is `cdiv(n, 128)`."""
    match node:
        case ast.Call(
            ast.Attribute(_, "cdiv") as outer,
            [ast.Call(ast.Attribute(_, "cdiv"), [top, ast.Constant(int(first))]), ast.Constant(int(second))],
        ):
            joined = ast.Call(outer, [top, ast.Constant(first * second)], [])
            return one_quotient(joined) or joined
    return None


def drop_repeated_barriers(function: ast.FunctionDef) -> None:
    """Of three barriers with nothing but loads and arithmetic between them, the middle one orders nothing."""

    def is_barrier(stmt: ast.stmt) -> bool:
        return trees.is_call(getattr(stmt, "value", None), "tl.debug_barrier")

    def only_reads(stmt: ast.stmt) -> bool:
        called = (ast.unparse(node.func) for node in ast.walk(stmt) if isinstance(node, ast.Call))
        return isinstance(stmt, ast.Assign | ast.AugAssign) and all(map(_HARMLESS.fullmatch, called))

    for block in trees.all_blocks(function.body):
        runs = itertools.groupby(list(block), lambda stmt: is_barrier(stmt) or only_reads(stmt))
        for stmt in [x for _, run in runs for x in list(filter(is_barrier, run))[1:-1]]:
            block.remove(stmt)


def staged_ranges(function: ast.FunctionDef, has_one_stage: bool) -> None:
    """Says that a plain loop has one stage, so that it lines up with the same loop where that is pipelined."""
    for stmt in trees.statements(function.body) if has_one_stage else ():
        loop: Any = getattr(stmt, "iter", None)
        if trees.is_call(loop, "range"):
            loop.func, loop.keywords = trees.filled("tl.range"), [ast.keyword("num_stages", ast.Constant(1))]


def plain_ranges(function: ast.FunctionDef, has_one_stage: bool) -> None:
    """`has_one_stage` is whether that is what its launches give a loop which names no number."""
    for stmt in trees.statements(function.body) if has_one_stage else ():
        loop: Any = getattr(stmt, "iter", None)
        if trees.is_call(loop, "tl.range") and list(map(ast.unparse, loop.keywords)) == ["num_stages=1"]:
            loop.func, loop.keywords = trees.filled("range"), []


def _certain(body: list[ast.stmt]) -> set[int]:
    """The nodes that every configuration compiles."""
    found: set[int] = set()
    for stmt in (stmt for stmt in body if not trees.is_static(stmt)):
        found.update(map(id, trees.head(stmt)), *map(_certain, trees.blocks(stmt)))
    return found


def share_ranges(function: ast.FunctionDef) -> None:
    """Names each `tl.arange` that is used often after its length, as `offs_dim`."""
    certain, taken = _certain(function.body), trees.names_in(function)
    taken |= set(trees.constants_in(function))
    shared, lines = dict[int, str](), list[ast.stmt]()
    for uses in grouped((node for node in ast.walk(function) if hasattr(node, "hint")), ast.dump):
        is_long = any(isinstance(arg, ast.Call) for arg in uses[0].args)
        if len(uses) > (1 if is_long else _FEW) and not certain.isdisjoint(map(id, uses)):
            words = [re.sub(r"(?i)^(block|blk|tile)_?(?=.)", "", x).lower() for x in trees.constants_in(uses[0])]
            wishes = [f"{prefix}_{'_'.join(words)}" for prefix in ("offs", "tile")] * (0 < len(words) < 3)
            wishes += [uses[0].hint, *(uses[0].hint + "_" * count for count in range(1, len(taken) + 1))]
            name = next(x for x in (Names().fresh(wish, jit=True) for wish in wishes) if x not in taken)
            taken.add(name)
            lines.append(trees.filled(f"{name} = x", x=uses[0]))
            shared |= dict.fromkeys(map(id, uses), name)
    trees.replaced(function, lambda node: trees.filled(shared[id(node)]) if id(node) in shared else None)
    function.body[:0] = lines

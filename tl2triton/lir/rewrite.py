"""Rewriting every value, or every statement, of lowered IR; and rewrites that several passes make."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from tl2triton.lir.nodes import Assign, Block, Stmt, Symbol, Value, While, parts
from tl2triton.lir.visit import map_blocks, map_operands, post_order, with_parts


def map_statements(body: Block, change: Callable[[Stmt, Stmt], Iterable[Stmt]]) -> Block:
    """Inner statements first. `change` is given each one as it was, and with its blocks rewritten."""
    return tuple(new for old in body for new in change(old, map_blocks(old, lambda b: map_statements(b, change))))


def map_values(body: Block, change: Callable[[Value, Value], Value]) -> Block:
    """Inner values first. `change` is given each one as it was, and with its parts rewritten."""
    return map_statements(body, lambda _, stmt: [map_operands(stmt, lambda root: rewritten(root, change))])


def rewritten(root: Value, change: Callable[[Value, Value], Value]) -> Value:
    done: dict[int, Value] = {}
    for old in post_order([root]):
        done[id(old)] = change(old, with_parts(old, [done[id(part)] for part in parts(old)]))
    return done[id(root)]


def with_flag(loop: While) -> list[Stmt]:
    """`while condition: body` as `more = condition; while more: body; more = condition`."""
    test = Assign(Symbol("more", loop.condition.type), loop.condition, loc=loop.loc)
    return [test, replace(loop, condition=test.target, body=(*loop.body, replace(test)))]

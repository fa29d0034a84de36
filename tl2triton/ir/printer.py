"""Tile IR as text, for people and for tests."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tl2triton.ir import visit
from tl2triton.ir.expr import Apply, Buffer, Const, Expr, Load, Op, Var
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import Block, For, If, Let, Parallel, Stmt, Store, Tile, While

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"},
}


def show(item: Any) -> str:
    """An expression, tile, statement, block, kernel or program."""
    if isinstance(item, Expr):
        text = _expression(item)
        return text[1:-1] if isinstance(item, Op) and item.name in _INFIX else text
    if isinstance(item, Tile):
        return f"[{show(item.element)} for {_ranges(item.axes, item.extents)}]"
    if isinstance(item, Buffer):
        return f"{item.name}: {item.dtype}[{', '.join(map(show, item.shape))}]"
    if isinstance(item, Program):
        return "\n".join([f"program {item.name}({', '.join(map(show, item.params))})", *map(show, item.kernels)])
    if isinstance(item, Kernel):
        head = f"kernel {item.name} for {_ranges((*item.blocks, item.thread), (*item.grid, item.threads))}:"
        return "\n".join([head, *_lines(item.body, 1)])
    if isinstance(item, Stmt):
        return show((item,))
    if isinstance(item, tuple):
        return "\n".join(_lines(item, 0)) if item and isinstance(item[0], Stmt) else f"({', '.join(map(show, item))})"
    return str(getattr(item, "__name__", item))


def _expression(node: Expr) -> str:
    if isinstance(node, Const):
        return str(node.value)
    if isinstance(node, Var):
        return node.name
    operands = ", ".join(map(show, node.operands))
    if isinstance(node, Load):
        return f"{node.buffer.name}[{operands}]" if operands else node.buffer.name
    if isinstance(node, Apply):
        return f"{show(node.function)}({operands})"
    assert isinstance(node, Op)
    if node.name in _INFIX:
        return f"({_expression(node.args[0])} {_INFIX[node.name]} {_expression(node.args[1])})"
    return f"{({'cast': node.dtype, 'reinterpret': f'as_{node.dtype}'}).get(node.name, node.name)}({operands})"


def _ranges(axes: tuple[Var, ...], extents: tuple[Any, ...]) -> str:
    return ", ".join(f"{axis.name} < {show(extent)}" for axis, extent in zip(axes, extents, strict=True))


def _head(stmt: Stmt) -> str:
    if isinstance(stmt, Let):
        return f"let {stmt.var.name} = {show(stmt.value)}"
    if isinstance(stmt, Store):
        return f"{show(stmt.target)} = {show(stmt.value)}"
    if isinstance(stmt, For):
        return f"for {stmt.var.name} in {stmt.kind}{show((stmt.start, stmt.stop, stmt.step))}:"
    if isinstance(stmt, Parallel):
        return f"{'per_thread' if stmt.per_thread else 'parallel'} {_ranges(stmt.axes, stmt.extents)}:"
    if isinstance(stmt, If | While):
        return f"{type(stmt).__name__.lower()} {show(stmt.condition)}:"
    fields = (f"{name}={show(value)}" for name, value in vars(stmt).items() if name != "loc" and value is not None)
    return f"{type(stmt).__name__.lower()}({', '.join(fields)})"


def _lines(body: Block, depth: int) -> Iterator[str]:
    for stmt in body:
        yield "    " * depth + _head(stmt)
        for position, block in enumerate(visit.blocks(stmt)):
            if position and block:
                yield "    " * depth + "else:"
            yield from _lines(block, depth + 1)

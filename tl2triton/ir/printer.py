"""Tile IR as text, for people and for tests. A field is printed wherever it is not at its default."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from tl2triton.ir import visit
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, DType
from tl2triton.ir.expr import Apply, Buffer, Const, Expr, Load, Op, Var
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import BINDING, Block, For, If, Let, Parallel, Stmt, Store, Tile, While

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"},
}
_LARGEST_INLINE = 200
"""A listing names an operand of more nodes than this, so that it grows with the distinct nodes only."""


def show(item: Any) -> str:
    """An expression, tile, buffer, statement or block in the user's names; a kernel or a program as a listing."""
    if isinstance(item, Expr) and item.is_bulky:
        return "(a long expression)"
    return (_Listing() if isinstance(item, Kernel | Program) else _Printer()).text(item)


def brief(item: Expr | Stmt) -> str:
    """One line of bounded length, for a message about the IR itself."""
    listing = _Listing()
    return listing.head(item) if isinstance(item, Stmt) else listing.text(item)


class _Printer:
    def name(self, item: Var | Buffer) -> str:
        return item.name

    def declared(self, var: Var) -> str:
        return self.name(var)

    def text(self, item: Any) -> str:
        if isinstance(item, Expr):
            return self.expression(item)
        if isinstance(item, Tile):
            return f"[{self.text(item.element)} for {self.ranges(item.axes, item.extents)}]"
        if isinstance(item, Buffer):
            return f"{self.name(item)}: {item.dtype}[{self.listed(item.shape)}]"
        if isinstance(item, Stmt):
            return self.text((item,))
        if isinstance(item, tuple):
            return "\n".join(self.lines(item, 0)) if item and isinstance(item[0], Stmt) else f"({self.listed(item)})"
        if dataclasses.is_dataclass(item) and not isinstance(item, DType):
            return f"{type(item).__name__.lower()}({', '.join(self.fields(item))})"
        return str(getattr(item, "__name__", item))

    def listed(self, items: Iterable[Any]) -> str:
        return ", ".join(map(self.text, items))

    def value(self, item: Any) -> str:
        """The value of a field, where a buffer is only referred to."""
        if isinstance(item, Mapping):
            return f"{{{', '.join(f'{self.value(key)}: {self.value(value)}' for key, value in item.items())}}}"
        return self.name(item) if isinstance(item, Buffer) else repr(item) if isinstance(item, str) else self.text(item)

    def fields(self, item: Any, *shown: str) -> Iterator[str]:
        for field in dataclasses.fields(item):
            if field.name not in ("loc", "body", "orelse", *shown):
                value = getattr(item, field.name)
                if value != (field.default_factory() if callable(field.default_factory) else field.default):
                    yield f"{field.name}={self.value(value)}"

    def attributes(self, item: Any, *shown: str) -> str:
        rest = ", ".join(self.fields(item, *shown))
        return f" [{rest}]" if rest else ""

    def expression(self, node: Expr) -> str:
        if isinstance(node, Const):
            return str(node.value)
        if isinstance(node, Var):
            return self.name(node)
        if isinstance(node, Op) and node.name in _INFIX:
            return f" {_INFIX[node.name]} ".join(self.operand(arg, bracket=True) for arg in node.args)
        operands = ", ".join(map(self.operand, node.operands))
        if isinstance(node, Load):
            return f"{self.name(node.buffer)}[{operands}]" if operands else self.name(node.buffer)
        if isinstance(node, Apply):
            return f"{getattr(node.function, '__name__', node.function)}({operands})"
        assert isinstance(node, Op)
        return f"{({'cast': node.dtype, 'reinterpret': f'as_{node.dtype}'}).get(node.name, node.name)}({operands})"

    def operand(self, node: Expr, bracket: bool = False) -> str:
        text = self.expression(node)
        return f"({text})" if bracket and isinstance(node, Op) and node.name in _INFIX else text

    def ranges(self, axes: tuple[Var, ...], extents: tuple[Any, ...]) -> str:
        return ", ".join(
            f"{self.name(axis)} < {self.text(extent)}" for axis, extent in zip(axes, extents, strict=False)
        )

    def head(self, stmt: Stmt) -> str:
        if isinstance(stmt, Let):
            return f"let {self.declared(stmt.var)} = {self.text(stmt.value)}"
        if isinstance(stmt, Store):
            return f"{self.text(stmt.target)} = {self.text(stmt.value)}"
        if isinstance(stmt, For):
            bounds = self.text((stmt.start, stmt.stop, stmt.step))
            rest = self.attributes(stmt, "var", "start", "stop", "step", "kind")
            return f"for {self.declared(stmt.var)} in {stmt.kind}{bounds}{rest}:"
        if isinstance(stmt, Parallel):
            rest = self.attributes(stmt, "axes", "extents", "per_thread")
            return f"{'per_thread' if stmt.per_thread else 'parallel'} {self.ranges(stmt.axes, stmt.extents)}{rest}:"
        if isinstance(stmt, If | While):
            return f"{type(stmt).__name__.lower()} {self.text(stmt.condition)}{self.attributes(stmt, 'condition')}:"
        bound = visit.bound_by(stmt) if isinstance(stmt, BINDING) else ()
        result = f"let {', '.join(map(self.declared, bound))} = " if bound else ""
        call = f"{type(stmt).__name__.lower()}({', '.join(self.fields(stmt, 'result', 'outputs'))})"
        return result + call + ":" * bool(visit.blocks(stmt))

    def lines(self, body: Block, depth: int) -> Iterator[str]:
        for stmt in body:
            yield from self.statement(stmt, depth)

    def statement(self, stmt: Stmt, depth: int) -> Iterator[str]:
        yield from ("    " * depth + line for line in self.own_lines(stmt))
        for position, block in enumerate(visit.blocks(stmt)):
            if position and block:
                yield "    " * depth + "else:"
            yield from self.lines(block, depth + 1)

    def own_lines(self, stmt: Stmt) -> Iterator[str]:
        yield self.head(stmt)


class _Listing(_Printer):
    """Adds declarations, types and source lines. Where things that are in scope share a name, they are numbered."""

    def __init__(self) -> None:
        self.labels: dict[Var | Buffer, str] = {}
        self.in_scope = Counter[str]()
        self.large: dict[Expr, str] = {}
        self.undefined: list[Expr] = []

    def name(self, item: Var | Buffer) -> str:
        return self.labels.get(item, item.name)

    def declared(self, var: Var) -> str:
        return self.name(var) if var.dtype is INT32 else f"{self.name(var)}: {var.dtype}"

    def enter(self, items: Iterable[Var | Buffer]) -> None:
        for item in items:
            if item not in self.labels:
                count = self.in_scope[item.name]
                self.labels[item] = f"{item.name}.{count}" if count else item.name
                self.in_scope[item.name] += 1

    def leave(self, variables: Iterable[Var]) -> None:
        self.in_scope.subtract(var.name for var in variables if self.labels.pop(var, None) is not None)

    def text(self, item: Any) -> str:
        if isinstance(item, Program):
            return "\n".join(self.program(item))
        return "\n".join(self.kernel(item)) if isinstance(item, Kernel) else super().text(item)

    def expression(self, node: Expr) -> str:
        is_unusual = isinstance(node, Const) and node.dtype not in (BOOL, INT32, FLOAT32)
        return f"{node.dtype}({super().expression(node)})" if is_unusual else super().expression(node)

    def operand(self, node: Expr, bracket: bool = False) -> str:
        if node.size <= _LARGEST_INLINE:
            return super().operand(node, bracket)
        if node not in self.large:
            self.large[node] = f"%{len(self.large)}"
            self.undefined.append(node)
        return self.large[node]

    def buffer(self, buffer: Buffer) -> str:
        return f"{buffer.space.value} {self.text(buffer)}{self.attributes(buffer, 'name', 'dtype', 'shape', 'space')}"

    def program(self, program: Program) -> Iterator[str]:
        self.enter((*program.params, *program.sizes, *program.workspaces))
        params = (self.text(p) if isinstance(p, Buffer) else f"{self.name(p)}: {p.dtype}" for p in program.params)
        rest = self.attributes(program, "name", "params", "kernels", "workspaces", "pointers", "checks", "notes")
        yield f"program {program.name}({', '.join(params)}){rest}"
        yield from (f"pointer {self.name(param)}" for param in program.params if param in program.pointers)
        yield from (f"workspace {self.text(workspace)}" for workspace in program.workspaces)
        yield from self.lines(program.checks, 0)
        for kernel in program.kernels:
            yield from self.kernel(kernel)

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        barriers = (getattr(stmt, "barrier", None) for stmt in visit.walk(kernel.body))
        used = (*visit.buffers(kernel.body), *filter(None, barriers))
        buffers = dict.fromkeys(buffer for view in used for buffer in (view.root, view))
        indices = (*kernel.blocks, kernel.thread)
        from_outside = visit.variables(kernel.body).difference(indices, *map(visit.bound_by, visit.walk(kernel.body)))
        self.enter((*buffers, *from_outside, *indices))
        rest = self.attributes(kernel, "name", "grid", "blocks", "threads", "thread")
        yield f"kernel {kernel.name} for {self.ranges(indices, (*kernel.grid, kernel.threads))}{rest}:"
        yield from (f"    {self.buffer(buffer)}" for buffer in buffers)
        yield from self.lines(kernel.body, 1)
        self.leave(indices)

    def lines(self, body: Block, depth: int) -> Iterator[str]:
        yield from super().lines(body, depth)
        self.leave(var for stmt in body for var in visit.bound_by(stmt))

    def statement(self, stmt: Stmt, depth: int) -> Iterator[str]:
        self.enter(visit.bound_by(stmt))
        yield from super().statement(stmt, depth)
        if not isinstance(stmt, BINDING):
            self.leave(visit.bound_by(stmt))

    def own_lines(self, stmt: Stmt) -> Iterator[str]:
        yield self.head(stmt) + (f"  # {PurePath(stmt.loc.file).name}:{stmt.loc.line}" if stmt.loc else "")
        while self.undefined:
            node = self.undefined.pop()
            yield f"  where {self.large[node]} = {self.expression(node)}"

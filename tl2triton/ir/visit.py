"""Walking and rewriting tile IR."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

from tl2triton.ir import build
from tl2triton.ir.expr import Buffer, Expr, Load, Var, post_order
from tl2triton.ir.intrinsics import CFunction
from tl2triton.ir.stmt import (
    Atomic,
    Block,
    Collective,
    For,
    Gemm,
    Intrinsic,
    Let,
    Parallel,
    Reduce,
    Scan,
    Stmt,
    Store,
    Tile,
    TileCall,
)

S = TypeVar("S", bound=Stmt)
Answer = TypeVar("Answer")
Rewrite = Callable[[Expr], Expr]

_BLOCK_FIELDS = ("body", "orelse")
_BINDING_FIELDS = ("var", "result", "axes", "outputs")
_NOT_EXPRESSIONS = frozenset((*_BLOCK_FIELDS, *_BINDING_FIELDS, "loc", "former"))


def _remembered(question: Callable[[Stmt], Answer]) -> Callable[[Stmt], Answer]:
    """For questions about one statement, which never changes, and which every pass asks again.

    An answer lives as long as its statement, so it must not hold that statement.
    """
    answers: weakref.WeakKeyDictionary[Stmt, Answer] = weakref.WeakKeyDictionary()

    @wraps(question)
    def ask(stmt: Stmt) -> Answer:
        try:
            return answers[stmt]
        except KeyError:
            answers[stmt] = answer = question(stmt)
            return answer

    return ask


def blocks(stmt: Stmt) -> list[Block]:
    """The blocks directly inside a statement."""
    return [getattr(stmt, name) for name in _BLOCK_FIELDS if hasattr(stmt, name)] if hasattr(stmt, "body") else []


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, parents first."""
    for stmt in body:
        yield stmt
        if hasattr(stmt, "body"):
            yield from _descendants(stmt)


@_remembered
def _descendants(stmt: Stmt) -> tuple[Stmt, ...]:
    return tuple(inner for block in blocks(stmt) for inner in walk(block))


def map_blocks(stmt: S, change: Callable[[Block], Iterable[Stmt]]) -> S:
    if not hasattr(stmt, "body"):
        return stmt
    changed: dict[str, Any] = {n: tuple(change(getattr(stmt, n))) for n in _BLOCK_FIELDS if hasattr(stmt, n)}
    return stmt if list(changed.values()) == blocks(stmt) else replace(stmt, **changed)


def transform(body: Block, change: Callable[[Stmt], Stmt | Iterable[Stmt]]) -> Block:
    """Replaces each statement, children first, by the statement or statements that `change` gives."""
    out: list[Stmt] = []
    for stmt in body:
        changed = change(map_blocks(stmt, lambda block: transform(block, change)))
        out.extend((changed,) if isinstance(changed, Stmt) else changed)
    return tuple(out)


def _parts(stmt: Stmt) -> Iterator[tuple[str, Any]]:
    for name, value in vars(stmt).items():
        if name not in _NOT_EXPRESSIONS:
            for part in value if isinstance(value, tuple) else (value,):
                yield name, part


@_remembered
def tiles(stmt: Stmt) -> tuple[Tile, ...]:
    return tuple(part for _, part in _parts(stmt) if isinstance(part, Tile))


@_remembered
def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """A statement's own expressions, its target included; not those of the blocks inside it."""
    parts = (part.element if isinstance(part, Tile) else part for _, part in _parts(stmt))
    return tuple(part for part in parts if isinstance(part, Expr))


def map_expressions(stmt: S, change: Rewrite, change_tile: Callable[[Tile], Tile] | None = None) -> S:
    """Applies `change` to each of a statement's own expressions. A target must stay a `Load`."""

    def mapped(part: Any) -> Any:
        if isinstance(part, Expr):
            return change(part)
        if isinstance(part, Tile):
            if change_tile:
                return change_tile(part)
            element = change(part.element)
            return part if element is part.element else replace(part, element=element)
        return tuple(map(mapped, part)) if isinstance(part, tuple) else part

    changed = {name: mapped(value) for name, value in vars(stmt).items() if name not in _NOT_EXPRESSIONS}
    return stmt if all(value == getattr(stmt, name) for name, value in changed.items()) else replace(stmt, **changed)


def bottom_up(change: Rewrite) -> Rewrite:
    """A rewrite that applies `change` to every node, operands first, and to each distinct node once."""
    done: dict[Expr, Expr] = {}

    def rewrite(root: Expr) -> Expr:
        for node in () if root in done else post_order(root, skip=done.__contains__):
            operands = node.operands
            done[node] = change(build.rebuild(node, [done[operand] for operand in operands]) if operands else node)
        return done[root]

    return rewrite


def rewrite_block(body: Block, change: Rewrite) -> Block:
    """Applies `change` to every node of every expression in a block."""
    rewrite = bottom_up(change)
    return transform(body, lambda stmt: map_expressions(stmt, rewrite))


def substitute(node: Expr, values: Mapping[Var, Expr]) -> Expr:
    if not any(var in values for var in node.variables):
        return node
    return bottom_up(lambda part: values.get(part, part) if isinstance(part, Var) else part)(node)


def bound_by(stmt: Stmt) -> tuple[Var, ...]:
    """The variables that a statement binds, for its body or for the statements after it."""
    if isinstance(stmt, Let | For):
        return (stmt.var,)
    if isinstance(stmt, Atomic | Collective):
        return (stmt.result,) if stmt.result else ()
    if isinstance(stmt, Intrinsic):
        return stmt.outputs
    return stmt.axes if isinstance(stmt, Parallel) else tuple(axis for tile in tiles(stmt) for axis in tile.axes)


def clone(body: Block, values: Mapping[Var, Expr] | None = None) -> Block:
    """A copy of a block that binds fresh variables, with `values` put in place of some free ones."""
    fresh = {var: Var(var.name, var.dtype) for stmt in walk(body) for var in bound_by(stmt)}
    renamed = {**fresh, **(values or {})}
    rewrite = bottom_up(lambda node: renamed.get(node, node) if isinstance(node, Var) else node)

    def copy_tile(tile: Tile) -> Tile:
        return Tile(tuple(fresh[axis] for axis in tile.axes), tile.extents, rewrite(tile.element))

    def copy(stmt: Stmt) -> Stmt:
        held = {name: getattr(stmt, name) for name in _BINDING_FIELDS if getattr(stmt, name, None)}
        new: Any = {n: fresh[x] if isinstance(x, Var) else tuple(map(fresh.get, x)) for n, x in held.items()}
        return replace(map_expressions(stmt, rewrite, copy_tile), **new)

    return transform(body, copy)


@_remembered
def target_of(stmt: Stmt) -> Load | None:
    """The element, or tile element, that a statement itself writes."""
    if isinstance(stmt, Store | Atomic):
        return stmt.target
    if isinstance(stmt, Gemm):
        return stmt.c.target
    return stmt.target.target if isinstance(stmt, Reduce | Scan | TileCall) else None


@_remembered
def targets_of(stmt: Stmt) -> tuple[Load, ...]:
    """Its target, or an element of each buffer that an intrinsic may write."""
    if isinstance(stmt, Intrinsic):
        return tuple(node.loads[-1] for node in stmt.writes)
    return (target,) if (target := target_of(stmt)) else ()


@_remembered
def loads_of(stmt: Stmt) -> tuple[Load, ...]:
    """What a statement itself reads; its target is among them if it reads the old value."""
    overwrites = (
        isinstance(stmt, Store | Scan | TileCall)
        or (isinstance(stmt, Reduce) and stmt.clear)
        or (isinstance(stmt, Gemm) and stmt.clear is build.TRUE)
    )
    found: dict[Load, None] = {}
    for name, part in _parts(stmt):
        node = part.element if isinstance(part, Tile) else part
        if isinstance(node, Expr):
            found.update(dict.fromkeys(node.loads[:-1] if overwrites and name in ("target", "c") else node.loads))
    return tuple(found)


def written(body: Iterable[Stmt]) -> set[Buffer]:
    """The root buffers that a block may write."""
    return {target.buffer.root for stmt in walk(body) for target in targets_of(stmt)}


def read(body: Iterable[Stmt]) -> set[Buffer]:
    """The root buffers that a block may read."""
    return {load.buffer.root for stmt in walk(body) for load in loads_of(stmt)}


def buffers(body: Iterable[Stmt]) -> list[Buffer]:
    """Every buffer or view that a block touches, in order of first use."""
    loads = (load for stmt in walk(body) for node in expressions(stmt) for load in node.loads)
    return list(dict.fromkeys(load.buffer for load in loads))


def variables(body: Iterable[Stmt]) -> set[Var]:
    """Every variable that a block's expressions use."""
    return {var for stmt in walk(body) for node in expressions(stmt) for var in node.variables}


def c_calls(body: Iterable[Stmt]) -> list[Intrinsic]:
    return [stmt for stmt in walk(body) if isinstance(stmt, Intrinsic) and isinstance(stmt.op, CFunction)]


def takes_addresses(stmt: Stmt) -> bool:
    """Whether a statement is a call into C that may touch any element of some buffers."""
    return isinstance(stmt, Intrinsic) and bool(stmt.reads)


def is_collective(stmt: Stmt) -> bool:
    """Whether the threads that reach a statement exchange values in it."""
    return isinstance(stmt, Collective) or (isinstance(stmt, Intrinsic) and stmt.op.is_collective)


def is_tile_operation(stmt: Stmt) -> bool:
    return isinstance(stmt, Gemm | Reduce | Scan | TileCall) or (isinstance(stmt, Parallel) and not stmt.per_thread)

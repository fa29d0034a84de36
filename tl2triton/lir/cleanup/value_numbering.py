"""Value numbering for lowered code: two places hold the same `Node` only if they compute the same thing.

Each assignment gives its variable a new node, as each effect does for memory. On the way, a value that a variable
already holds is replaced by that variable.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tl2triton.lir.nodes import (
    Assign,
    Block,
    Call,
    Do,
    Expand,
    If,
    Item,
    Items,
    Literal,
    Loop,
    Lowered,
    Return,
    Stmt,
    Symbol,
    Value,
    While,
    parts,
)
from tl2triton.lir.ops import Effect, Form, Trait
from tl2triton.lir.visit import (
    assigned,
    effect_of,
    fold,
    form_of,
    has_trait,
    map_blocks,
    map_operands,
    walk,
    with_parts,
)

_MAX_SIZE = 1000


@dataclass(eq=False)
class Node(Value):
    """A value with its operands numbered. `serial` is larger than that of every node inside."""

    value: Value
    children: tuple[Node, ...]
    serial: int
    size: int = 1
    is_tensor: bool = True
    """False for what Triton needs as a constant, which an assignment would turn into a tensor."""
    pinned: bool = False
    """Whether it must be computed just where it stands."""
    scope: list[bool] | None = None
    """For a value that may not be computed ahead of its block: whether that block is still open."""
    source: Node | None = None
    """For a variable, what was assigned to it."""


def number(body: Block, params: Collection[Symbol]) -> Block:
    """The same statements with a `Node` for each of their operands."""
    return _Numbering(body, params).block(body)


def reuse_variables(lowered: Lowered) -> Lowered:
    """Reads a variable in place of computing again what it holds."""
    return replace(lowered, body=_restored(number(lowered.body, lowered.params)))


def _restored(body: Block) -> Block:
    return tuple(map_blocks(map_operands(stmt, plain), _restored) for stmt in body)


def own_size(value: Value) -> int:
    """What a value adds to the size of its parts. A function's or a method's name counts too."""
    return 2 if form_of(value) in (Form.FUNCTION, Form.METHOD) else 1


def children_of(node: Node) -> tuple[Node, ...]:
    return node.children


def plain(root: Node) -> Value:
    done: dict[Node, Value] = {}

    def finish(node: Node, inner: list[Value]) -> Value:
        done[node] = with_parts(node.value, inner)
        return done[node]

    return fold(root, children_of, done.get, finish)


class _Numbering:
    def __init__(self, body: Block, params: Collection[Symbol]) -> None:
        self._writes = Counter([*params, *assigned(body)])
        self._numbers = {*params, *(stmt.index for stmt in walk(body) if isinstance(stmt, Loop))}
        """What the interpreter may keep as a Python number, where an assignment would make it a tensor."""
        self._current: dict[Symbol, Node] = {}
        self._table: dict[Any, Node] = {}
        self._holders: dict[Node, Node] = {}
        self._memo: dict[int, Node] = {}
        self._serial = 0
        self._memory = 0
        self._acted = False
        self._open = [True]

    def block(self, body: Block) -> Block:
        outer, self._open = self._open, [True]
        stmts = tuple(numbered for stmt in body if (numbered := self._stmt(stmt)))
        self._open[0], self._open = False, outer
        return stmts

    def _stmt(self, stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Assign):
            return self._assign(stmt)
        if isinstance(stmt, Do | Return):
            stmt = self._operands(stmt)
            self._memory += 1
            return stmt
        changed = assigned([stmt])
        if isinstance(stmt, If):
            before = {symbol: self._variable(symbol) for symbol in changed}

            def arm(block: Block) -> Block:
                self._current.update(before)
                return self.block(block)

            stmt = map_blocks(self._operands(stmt), arm)
        else:
            if isinstance(stmt, Loop):
                stmt = self._operands(stmt)
            self._forget(changed)
            self._memory += 1
            if isinstance(stmt, While):
                stmt = self._operands(stmt, acted=True)
            stmt = map_blocks(stmt, self.block)
            self._memory += 1
        self._forget(changed)
        return stmt

    def _assign(self, stmt: Assign) -> Stmt | None:
        self._memo, self._acted = {}, False
        node = self._node(stmt.value)
        if node is self._current.get(stmt.target):
            return None
        self._forget([stmt.target])
        variable = self._variable(stmt.target)
        variable.source = node
        holds = node.is_tensor and not node.pinned and not has_trait(node.value, Trait.FILLS)
        if holds and node.children and self._writes[stmt.target] == 1:
            self._holders[node] = variable
        return replace(stmt, value=node)

    def _operands(self, stmt: Stmt, acted: bool = False) -> Stmt:
        self._memo, self._acted = {}, acted
        return map_operands(stmt, self._node)

    def _forget(self, symbols: Iterable[Symbol]) -> None:
        for symbol in symbols:
            self._current.pop(symbol, None)

    def _new(self, value: Value, children: tuple[Node, ...] = ()) -> Node:
        self._serial += 1
        return Node(value, children, self._serial)

    def _variable(self, symbol: Symbol) -> Node:
        if symbol not in self._current:
            self._current[symbol] = self._new(symbol)
        return self._current[symbol]

    def _is_current(self, node: Node | None) -> bool:
        return node is not None and isinstance(node.value, Symbol) and self._current.get(node.value) is node

    def _node(self, value: Value) -> Node:
        return fold(value, parts, self._known, self._numbered)

    def _known(self, value: Value) -> Node | None:
        if not isinstance(value, Symbol):
            return self._memo.get(id(value))
        variable = self._variable(value)
        origin = variable.source
        copied = origin and self._writes[value] == 1 and self._is_current(origin)
        return origin if origin and copied and origin.value not in self._numbers else variable

    def _numbered(self, value: Value, children: list[Node]) -> Node:
        node = self._computed(value, tuple(children))
        if node.pinned:
            return node
        holder = self._holders.get(node)
        self._memo[id(value)] = holder if holder and self._is_current(holder) else node
        return self._memo[id(value)]

    def _computed(self, value: Value, children: tuple[Node, ...]) -> Node:
        effect = effect_of(value)
        pinned = effect is Effect.ACTS or (effect is Effect.READS and self._acted)
        key = (head_of(value), children, self._memory if effect is Effect.READS else None)
        node = None if pinned else self._table.get(key)
        if node is None or (node.scope and not node.scope[0]):
            node = self._new(value, children)
            node.size = min(_MAX_SIZE, own_size(value) + sum(child.size for child in children))
            node.is_tensor = _is_tensor(value, children)
            node.pinned = pinned or any(child.pinned for child in children)
            node.scope = self._open if effect is Effect.READS or _may_fail(value) else None
            if not pinned:
                self._table[key] = node
        if effect is Effect.ACTS:
            self._memo, self._acted = {}, True
            self._memory += 1
        return node


def head_of(value: Value) -> Any:
    """What tells a value from another that has the same parts."""
    if isinstance(value, Call):
        return value.op, tuple(name for name, _ in value.keywords)
    if isinstance(value, Items):
        return Items, value.brackets
    if isinstance(value, Expand):
        return Expand, value.kept
    return (Item, value.index) if isinstance(value, Item) else value


def _is_tensor(value: Value, children: tuple[Node, ...]) -> bool:
    derived = isinstance(value, Call | Expand) and form_of(value) is not Form.ATTRIBUTE
    return has_trait(value, Trait.MAKES_TENSOR) or (derived and any(child.is_tensor for child in children))


def _may_fail(value: Value) -> bool:
    """Whether a branch or an empty loop may be what keeps the value from going wrong."""
    return has_trait(value, Trait.DIVIDES) and not isinstance(parts(value)[-1], Literal)

"""Gives names to the values that code repeats, and to the parts of its longest calls."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from tl2triton.errors import Location
from tl2triton.lir.cleanup.name_hints import Roles
from tl2triton.lir.cleanup.value_numbering import Node, children_of, number, own_size, plain
from tl2triton.lir.nodes import Assign, Block, Call, Lowered, Stmt, Symbol, Value, While
from tl2triton.lir.ops import Effect, Form, Trait
from tl2triton.lir.visit import (
    blocks,
    effect_of,
    fold,
    form_of,
    has_trait,
    map_blocks,
    map_operands,
    operands,
    with_parts,
)

_WORTH_A_NAME = 4
"""How many nodes a name must save."""
_SHORT = 3
"""A value of this many nodes, such as `offs * 64`, is clearer than any name for it."""
_LONG_CALL = 31
_LONG_OPERATION = 49
_LONG_ARGUMENT = 10
_LONG_RECEIVER = 200
"""`(...).to(dtype)` reads well at almost any length, but a chain of methods has to end somewhere."""

Path = tuple[int, ...]
"""A statement's position in the top block, then for each level inwards the block's number and the position in it."""


@dataclass
class _Uses:
    count: int
    first: Path
    """The statement that holds the first use, in the innermost block that holds them all."""

    def add(self, count: int, place: Path) -> None:
        self.count += count
        depth = 1
        while depth < min(len(place), len(self.first)) and place[: depth + 1] == self.first[: depth + 1]:
            depth += 2
        self.first = min(place[:depth], self.first[:depth])


def name_repeated_values(lowered: Lowered) -> Lowered:
    body = number(lowered.body, lowered.params)
    return replace(lowered, body=_Naming(body, lowered.params).block(body, ()))


class _Naming:
    def __init__(self, body: Block, params: Collection[Symbol]) -> None:
        self._roles = Roles(params)
        self._uses: dict[Node, _Uses] = {}
        self._queue: list[tuple[int, Node]] = []
        self._given: dict[Node, str] = {}
        self._spelled: dict[Node, tuple[Value, int]] = {}
        self._before: dict[Path, list[Node]] = defaultdict(list)
        self._count(body, ())
        self._choose()

    def _count(self, body: Block, prefix: Path) -> None:
        for position, stmt in enumerate(body):
            # A while loop's condition runs again and again, so it stays whole.
            for node in () if isinstance(stmt, While) else operands(stmt):
                if isinstance(node, Node):
                    self._use(node, 1, (*prefix, position))
                    if isinstance(stmt, Assign):
                        self._roles.assign(stmt.target, node)
                        self._given.setdefault(node, stmt.target.hint)
            for arm, block in enumerate(blocks(stmt)):
                self._count(block, (*prefix, position, arm))

    def _use(self, node: Node, count: int, place: Path) -> None:
        if node in self._uses:
            self._uses[node].add(count, place)
        elif node.children:
            self._uses[node] = _Uses(count, place)
            heapq.heappush(self._queue, (-node.serial, node))

    def _choose(self) -> None:
        """Outer values first: once one has a name, what is inside it is written only once."""
        while self._queue:
            _, node = heapq.heappop(self._queue)
            uses = self._uses[node]
            saving = (node.size - 1) * (uses.count - 1) if node.size > _SHORT or _is_comparison(node) else 0
            rereads = uses.count > 1 and effect_of(node.value) is Effect.READS
            worthy = (saving >= _WORTH_A_NAME or rereads) and not has_trait(node.value, Trait.FILLS)
            named = worthy and _can_be_named(node)
            if named:
                self._before[uses.first].append(node)
            for child in node.children:
                self._use(child, 1 if named else uses.count, uses.first)

    def block(self, body: Block, prefix: Path) -> Block:
        out: list[Stmt] = []
        for position, stmt in enumerate(body):
            self._stmt(stmt, (*prefix, position), out)
        return tuple(out)

    def _stmt(self, stmt: Stmt, place: Path, out: list[Stmt]) -> None:
        for node in reversed(self._before.get(place, ())):
            value, size = self._refer(node, out, stmt.loc)
            if size > _SHORT or form_of(value) is not Form.OPERATOR or _is_comparison(node):
                value, size = self._assigned(node, value, out, stmt.loc)
            self._spelled[node] = value, size
        if isinstance(stmt, While):
            stmt = map_operands(stmt, plain)
        else:
            loc = stmt.loc
            stmt = map_operands(stmt, lambda node: self._refer(node, out, loc)[0])
        numbers = iter(range(2))
        out.append(map_blocks(stmt, lambda block: self.block(block, (*place, next(numbers)))))

    def _refer(self, node: Node, out: list[Stmt], loc: Location | None) -> tuple[Value, int]:
        """A node as a value, and that value's size."""
        return fold(node, children_of, self._spelled.get, partial(self._spell, out=out, loc=loc))

    def _assigned(self, node: Node, value: Value, out: list[Stmt], loc: Location | None) -> tuple[Value, int]:
        symbol = Symbol(self._given.get(node) or self._roles.hint(node), value.type)
        out.append(Assign(symbol, value, loc=loc))
        return symbol, 1

    def _spell(
        self, node: Node, spelled: list[tuple[Value, int]], out: list[Stmt], loc: Location | None
    ) -> tuple[Value, int]:
        """A long node's long operands are assigned in `out`."""
        if _is_long(node, own_size(node.value) + sum(size for _, size in spelled)):
            for position, (child, (value, size)) in enumerate(zip(node.children, spelled, strict=True)):
                is_receiver = position == 0 and form_of(node.value) is Form.METHOD
                if size > (_LONG_RECEIVER if is_receiver else _LONG_ARGUMENT) and _can_be_named(child):
                    spelled[position] = self._assigned(child, value, out, loc)
        whole = with_parts(node.value, [value for value, _ in spelled])
        return whole, own_size(whole) + sum(size for _, size in spelled)


def _is_comparison(node: Node) -> bool:
    return has_trait(node.value, Trait.COMPARES)


def _is_long(node: Node, size: int) -> bool:
    limit = _LONG_OPERATION if form_of(node.value) is Form.OPERATOR else _LONG_CALL
    return size > limit and isinstance(node.value, Call)


def _can_be_named(node: Node) -> bool:
    return node.is_tensor and not node.pinned and isinstance(node.value, Call)

"""Gives names to the values that code repeats, and to the parts of its longest calls."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

from tl2triton.errors import Location
from tl2triton.ir.dtypes import INT64
from tl2triton.lir.cleanup.value_numbering import Node, children_of, number, plain
from tl2triton.lir.nodes import Assign, Block, Call, Expand, Literal, Lowered, Stmt, Symbol, Value, While, parts
from tl2triton.lir.ops import Effect, Form, Trait, row
from tl2triton.lir.visit import (
    blocks,
    effect_of,
    fold,
    form_of,
    has_trait,
    map_blocks,
    map_operands,
    op_of,
    operands,
    with_parts,
)

_WORTH_A_NAME = 4
"""How many nodes a name must save."""
_SHORT = 3
"""A value of this many nodes, such as `offs * 64`, is clearer than any name for it."""
_LINE = 100
"""The characters that a line has left, beside its indentation and its variable."""
_CONVERSION = len(".to(tl.float32)")
_SHORT_OPERAND = 24
_NAME = 7
_NUMBER = 4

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
    return replace(lowered, body=_Naming(body).block(body, ()))


class _Naming:
    def __init__(self, body: Block) -> None:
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
                    if isinstance(stmt, Assign) and stmt.target.hint:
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
            named = (worthy or (self._is_offsets(node) and node not in self._given)) and _can_be_named(node)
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
            value, width = self._refer(node, out, stmt.loc)
            if self._is_offsets(node) or not _is_plain(value):
                value, width = self._assigned(node, value, out, stmt.loc)
            self._spelled[node] = value, width
        if isinstance(stmt, While):
            stmt = map_operands(stmt, plain)
        else:
            loc = stmt.loc
            stmt = map_operands(stmt, lambda node: self._refer(node, out, loc)[0])
        numbers = iter(range(2))
        out.append(map_blocks(stmt, lambda block: self.block(block, (*place, next(numbers)))))

    def _refer(self, node: Node, out: list[Stmt], loc: Location | None) -> tuple[Value, int]:
        """A node as a value, and about how many characters that takes."""
        return fold(node, children_of, self._spelled.get, partial(self._spell, out=out, loc=loc))

    def _assigned(self, node: Node, value: Value, out: list[Stmt], loc: Location | None) -> tuple[Value, int]:
        symbol = Symbol(self._given.get(node, ""), value.type)
        out.append(Assign(symbol, value, loc=loc))
        return symbol, _own_width(symbol)

    def _spell(
        self, node: Node, spelled: list[tuple[Value, int]], out: list[Stmt], loc: Location | None
    ) -> tuple[Value, int]:
        """The longest operands of a node that does not fit a line are assigned in `out`."""
        width = _own_width(node.value) + sum(width for _, width in spelled)
        room = _LINE - _CONVERSION * has_trait(node.value, Trait.LOADS)
        if width > room and isinstance(node.value, Call):
            chosen = []
            for position in sorted(range(len(spelled)), key=lambda n: -spelled[n][1]):
                child = node.children[position]
                inner = child.children[0] if isinstance(spelled[position][0], Expand) else child
                if width > room and spelled[position][1] > _SHORT_OPERAND and _can_be_named(inner):
                    chosen.append((position, inner))
                    width -= spelled[position][1] - _NAME
            for position, inner in sorted(chosen, key=lambda pair: pair[0]):
                value = spelled[position][0]
                if isinstance(value, Expand):
                    symbol, own = self._assigned(inner, value.value, out, loc)
                    spelled[position] = Expand(symbol, value.kept), own + _own_width(value)
                else:
                    spelled[position] = self._assigned(inner, value, out, loc)
        whole = with_parts(node.value, [value for value, _ in spelled])
        return whole, _own_width(whole) + sum(width for _, width in spelled)

    def _is_offsets(self, node: Node) -> bool:
        """Whether a node is `start + tl.arange(...)`, which people name even for one use."""
        if op_of(node.value) != "+" or not node.value.type.dtype.is_integer:
            return False
        start, steps = node.children
        is_range = steps.source is not None and op_of(steps.source.value) == "arange"
        return is_range and start.is_tensor and not start.value.type.shape and not isinstance(start.value, Literal)


def _is_comparison(node: Node) -> bool:
    return has_trait(node.value, Trait.COMPARES)


def _is_plain(value: Value) -> bool:
    """Whether a value, such as `rows[:, None] * 64`, is clearer than any name for it."""
    if form_of(value) is Form.OPERATOR:
        return not has_trait(value, Trait.COMPARES) and all(map(_is_a_word, parts(value)))
    return _is_a_word(value)


def _is_a_word(value: Value) -> bool:
    value = value.value if isinstance(value, Expand) else value
    if op_of(value) in ("to", "cast") and value.type.dtype is INT64:
        value = parts(value)[0]
    return isinstance(value, Symbol | Literal)


def _own_width(value: Value) -> int:
    """Every number counts the same, so that the statements do not depend on sizes."""
    if isinstance(value, Call):
        keywords = sum(len(name) + 1 for name, _ in value.keywords)
        marks = 2 if form_of(value) is Form.OPERATOR else 2 * len(parts(value))
        return len(row(value.op).spelling.removeprefix("helpers.")) + marks + keywords
    if isinstance(value, Symbol):
        return len(value.hint) or _NAME
    if isinstance(value, Literal):
        return _NUMBER if isinstance(value.value, int | float) else len(str(value.value)) + 3
    return 5 * len(value.kept) - 1 if isinstance(value, Expand) else 2 * len(parts(value))


def _can_be_named(node: Node) -> bool:
    return node.is_tensor and not node.pinned and isinstance(node.value, Call)

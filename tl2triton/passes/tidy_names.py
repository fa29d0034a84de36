"""Gives names to the values that numbered code repeats, and to the parts of its longest calls."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from tl2triton.errors import Location
from tl2triton.ir.lowered import Assign, Attribute, Call, Expand, Operator, Repeat, Step, Steps, Symbol, Value
from tl2triton.passes.tidy_steps import (
    Effect,
    blocks,
    callee,
    effect_of,
    map_blocks,
    map_operands,
    operands,
    with_parts,
)
from tl2triton.passes.tidy_values import CONSTANT_TILES, Node, plain

_WORTH_A_NAME = 4
"""How many nodes a name must save."""
_LONG_CALL = 30
_LONG_ARGUMENT = 10
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

Path = tuple[int, ...]
"""A step's position in the top block, then for each level inwards the block's number and the position in it."""


@dataclass
class _Uses:
    count: int
    first: Path
    """The step that holds the first use, in the innermost block that holds them all."""

    def add(self, count: int, place: Path) -> None:
        self.count += count
        depth = 1
        while depth < min(len(place), len(self.first)) and place[: depth + 1] == self.first[: depth + 1]:
            depth += 2
        self.first = min(place[:depth], self.first[:depth])


def name_repeats(body: Steps, pointers: Collection[Symbol]) -> Steps:
    """Plain steps from numbered ones."""
    return _Naming(body, pointers).block(body, ())


class _Naming:
    def __init__(self, body: Steps, pointers: Collection[Symbol]) -> None:
        self._pointers = pointers
        self._uses: dict[Node, _Uses] = {}
        self._queue: list[tuple[int, Node]] = []
        self._given: dict[Node, str] = {}
        self._symbols: dict[Node, Symbol] = {}
        self._before: dict[Path, list[Node]] = defaultdict(list)
        self._subjects: dict[Node, tuple[str, str]] = {}
        self._count(body, ())
        self._choose()

    def _count(self, body: Steps, prefix: Path) -> None:
        for position, step in enumerate(body):
            # A while loop's condition runs again and again, so it stays whole.
            for node in () if isinstance(step, Repeat) else operands(step):
                if isinstance(node, Node):
                    self._use(node, 1, (*prefix, position))
                    # In program order, so that no long chain of variables is followed at once.
                    self._subject(node)
                    if isinstance(step, Assign):
                        self._given.setdefault(node, step.target.hint)
            for number, block in enumerate(blocks(step)):
                self._count(block, (*prefix, position, number))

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
            saving = (node.size - 1) * (uses.count - 1) if node.size > 3 else 0
            rereads = uses.count > 1 and effect_of(node.value) is Effect.READS
            if (
                _can_be_named(node)
                and callee(node.value) not in CONSTANT_TILES
                and (saving >= _WORTH_A_NAME or rereads)
            ):
                self._symbols[node] = Symbol(self._hint(node))
                self._before[uses.first].append(node)
            for child in node.children:
                self._use(child, 1 if node in self._symbols else uses.count, uses.first)

    def block(self, body: Steps, prefix: Path) -> Steps:
        out: list[Step] = []
        for position, step in enumerate(body):
            self._step(step, (*prefix, position), out)
        return tuple(out)

    def _step(self, step: Step, place: Path, out: list[Step]) -> None:
        for node in reversed(self._before.get(place, ())):
            value, _ = self._spell(node, out, step.loc)
            out.append(Assign(self._symbols[node], value, loc=step.loc))
        if isinstance(step, Repeat):
            step = map_operands(step, plain)
        else:
            loc = step.loc
            step = map_operands(step, lambda node: self._refer(node, out, loc)[0])
        numbers = iter(range(2))
        out.append(map_blocks(step, lambda block: self.block(block, (*place, next(numbers)))))

    def _refer(self, node: Node, out: list[Step], loc: Location | None) -> tuple[Value, int]:
        return (self._symbols[node], 1) if node in self._symbols else self._spell(node, out, loc)

    def _spell(self, node: Node, out: list[Step], loc: Location | None) -> tuple[Value, int]:
        """A node as a value, and that value's size. A long call's long arguments are assigned in `out`."""
        spelled = [self._refer(child, out, loc) for child in node.children]
        if isinstance(node.value, Call) and sum(size for _, size in spelled) > _LONG_CALL:
            for position, (child, (value, size)) in enumerate(zip(node.children, spelled, strict=True)):
                if size > _LONG_ARGUMENT and _can_be_named(child):
                    symbol = Symbol(self._hint(child))
                    out.append(Assign(symbol, value, loc=loc))
                    spelled[position] = (symbol, 1)
        return with_parts(node.value, [value for value, _ in spelled]), 1 + sum(size for _, size in spelled)

    def _hint(self, node: Node) -> str:
        if node in self._given:
            return self._given[node]
        kind, subject = self._subject(node)
        patterns = {"pointer": "{}_ptrs", "loaded": "{}_value", "axis": "offs_{}", "mask": "mask_{}"}
        if subject and kind in patterns:
            return patterns[kind].format(subject.removeprefix("offs_"))
        return {"axis": "offs", "mask": "mask", "scalar": "index"}.get(kind, "value")

    def _subject(self, node: Node) -> tuple[str, str]:
        """What sort of thing a node is, and the name of the tensor or axis that it is about."""
        if node not in self._subjects:
            self._subjects[node] = self._find_subject(node)
        return self._subjects[node]

    def _find_subject(self, node: Node) -> tuple[str, str]:
        value = node.value
        if isinstance(value, Symbol):
            if value in self._pointers:
                return "pointer", value.hint.removesuffix("_ptr")
            kind, subject = self._subjects.get(node.source, ("", "")) if node.source else ("scalar", "")
            return kind or "data", subject or value.hint
        found = [self._subject(child) for child in node.children]
        if callee(value) == "arange":
            return "axis", ""
        if callee(value) == "load":
            return "loaded", next((subject for kind, subject in found if kind == "pointer"), "")
        kinds = {kind for kind, _ in found}
        axes = {subject for kind, subject in found if kind in ("axis", "mask")}
        axis = axes.pop() if len(axes) == 1 else ""
        if isinstance(value, Operator) and value.spelling in _COMPARISONS:
            return "mask", axis
        if isinstance(value, Attribute | Expand) or callee(value) == "to":
            return found[0]
        if "pointer" in kinds:
            return next(pair for pair in found if pair[0] == "pointer")
        if "mask" in kinds and isinstance(value, Operator):
            return "mask", axis
        if kinds & {"data", "loaded", "mask"}:
            return "data", ""
        return ("axis", axis) if "axis" in kinds else ("scalar", "")


def _can_be_named(node: Node) -> bool:
    return node.is_tensor and not node.pinned and isinstance(node.value, Call | Operator)

"""Splits a bulky expression into small ones that are bound to variables.

A plain Python function can build an expression that is thousands of operations deep, or that uses each value twice
and so doubles with every step. Every later stage may recurse over an expression and treat it as a tree.

The arms of a `select`, and the right side of a bool `and` or `or`, read memory only where they are chosen. A piece
that is taken out of one keeps that condition.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Expr, Load, Op, Var, post_order

_PIECE_DEPTH = 16
_PIECE_SIZE = 128
_VISITS_PER_NODE = 8

Binding = tuple[Var, Expr]
_Walk = Generator[Any, Expr, Expr]
"""Yields the walks that it depends on, and is sent their results."""


def split(
    root: Expr, is_pinned: Callable[[Expr], bool], is_harmless: Callable[[Load], bool]
) -> tuple[list[Binding], Expr]:
    """The variables to bind, in order, and an expression of them that equals `root`.

    A piece stays in its place if it holds a pinned node. Where keeping every condition would repeat too much, the
    harmless loads are made whatever their conditions.
    """
    for is_eager in (lambda load: False, is_harmless):
        splitter = _Splitter(root, is_pinned, is_eager)
        if result := splitter.run():
            return splitter.bindings, result
    hint = "bind the shared values to names, in the kernel or in a @T.macro"
    raise UnsupportedError("this expression shares unchecked reads among too many conditional arms", hint=hint)


def _conditional_operands(node: Expr) -> tuple[bool, ...]:
    """For each operand after the first, the value of the first under which it is evaluated."""
    if isinstance(node, Op) and node.name == "select":
        return True, False
    return (node.name == "and",) if isinstance(node, Op) and node.dtype is BOOL and node.name in ("and", "or") else ()


class _Splitter:
    def __init__(self, root: Expr, is_pinned: Callable[[Expr], bool], is_eager: Callable[[Load], bool]) -> None:
        self.bindings: list[Binding] = []
        self._root, self._is_eager = root, is_eager
        self._uses = Counter(operand for node in post_order(root) for operand in node.operands)
        self._pinned = _holders(root, is_pinned)
        self._lazy = _holders(root, lambda node: isinstance(node, Load) and not is_eager(node))
        self._addressed = {node.args[0] for node in post_order(root) if isinstance(node, Op) and node.name == "address"}
        self._done: dict[Expr, Expr] = {}
        self._guard: Expr = build.TRUE
        self._guarded: list[Expr] = []
        """The nodes in `_done` that hold only under the guard."""

    def run(self) -> Expr | None:
        """None if the work is out of proportion."""
        visits = _VISITS_PER_NODE * (self._uses.total() + 1)
        walks, result = [self._walk(self._root)], None
        while walks and visits:
            try:
                walks.append(walks[-1].send(result))  # type: ignore[arg-type]
                visits, result = visits - 1, None
            except StopIteration as finished:
                walks.pop()
                result = finished.value
        return None if walks else result

    def _walk(self, node: Expr) -> _Walk:
        if node in self._done or not node.operands:
            return self._done.get(node, node)
        operands = [(yield self._walk(node.operands[0]))]
        sides = _conditional_operands(node)
        if sides and not self._lazy.isdisjoint(node.operands[1:]):
            if node.operands[0] in self._pinned:
                return node
            test = operands[0] = self._bound(operands[0], node.operands[0] in self._lazy)
            for side, arm in zip(sides, node.operands[1:], strict=True):
                operands.append((yield from self._walk_under(test if side else build.unary("not", test), arm)))
        else:
            for operand in node.operands[1:]:
                operands.append((yield self._walk(operand)))
        piece = build.rebuild(node, operands)
        is_large = self._uses[node] > 1 or piece.depth >= _PIECE_DEPTH or piece.size >= _PIECE_SIZE
        is_large |= piece.indirection > 1
        if is_large and node is not self._root and node not in self._pinned and node not in self._addressed:
            piece = self._bound(piece, node in self._lazy)
        self._done[node] = piece
        if node in self._lazy:
            self._guarded.append(node)
        return piece

    def _walk_under(self, condition: Expr, arm: Expr) -> _Walk:
        if arm in self._done or arm not in self._lazy:
            return (yield self._walk(arm))
        outer = self._guard, self._guarded
        self._guard, self._guarded = self._bound(build.binary("and", self._guard, condition), False), []
        piece = yield self._walk(arm)
        for node in self._guarded:
            del self._done[node]
        self._guard, self._guarded = outer
        return piece

    def _bound(self, piece: Expr, is_lazy: bool) -> Expr:
        if not piece.operands and not piece.loads:
            return piece
        if is_lazy and not all(map(self._is_eager, piece.loads)):
            piece = build.select(self._guard, piece, build.const(0, piece.dtype))
        self.bindings.append((Var("part", piece.dtype), piece))
        return self.bindings[-1][0]


def _holders(root: Expr, is_wanted: Callable[[Expr], bool]) -> set[Expr]:
    """The nodes that are wanted, or have such a node inside."""
    found: set[Expr] = set()
    for node in post_order(root):
        if is_wanted(node) or not found.isdisjoint(node.operands):
            found.add(node)
    return found

"""Writes the lanes of a vector as one loop where they follow a pattern, so that they become one wide access."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.expr import Const, Expr, Load, Op, Var
from tl2triton.ir.stmt import For, Stmt


def _pattern(nodes: tuple[Expr, ...], lane: Var, known: dict[tuple[Expr, ...], Expr | None]) -> Expr | None:
    """An expression that is `nodes[lane]`, if they differ only in integers that step evenly."""
    first = nodes[0]
    if nodes in known or all(node is first for node in nodes):
        return known.get(nodes, first)
    known[nodes] = None
    if any(node.dtype is not first.dtype or node.is_bulky for node in nodes):
        return None
    if first.dtype.is_integer and first.dtype.bits >= 32:
        offsets = [_offset(node, first) for node in nodes]
        if offsets[1] is not None and offsets == [n * offsets[1] for n in range(len(nodes))]:
            known[nodes] = build.add(first, build.cast(build.mul(lane, offsets[1]), first.dtype))
            return known[nodes]
    if len({_shape(node) for node in nodes}) == 1 and first.operands:
        operands = [_pattern(column, lane, known) for column in zip(*(node.operands for node in nodes), strict=True)]
        found = [operand for operand in operands if operand is not None]
        known[nodes] = build.rebuild(first, found) if len(found) == len(operands) else None
    return known[nodes]


def _offset(node: Expr, first: Expr) -> int | None:
    """The constant that was added to `first`, or to the same thing as in `first`."""
    (base, amount), (start, skipped) = _split(node), _split(first)
    return amount - skipped if base is start else None


def _split(node: Expr) -> tuple[Expr | None, int]:
    if isinstance(node, Const):
        return None, int(node.value)
    if isinstance(node, Op) and node.name in ("add", "sub") and (amount := build.as_int(node.args[1])) is not None:
        base, inner = _split(node.args[0])
        return base, inner + (amount if node.name == "add" else -amount)
    return node, 0


def _shape(node: Expr) -> object:
    return node.buffer if isinstance(node, Load) else node.name if isinstance(node, Op) else node


def emit_lanes(make: Callable[[Load, Expr], Stmt], targets: Sequence[Load], parts: Sequence[Expr]) -> None:
    """Emits `make(target, part)` for each lane, in order."""
    builder, lane = current(), Var("lane")
    target, part = (_pattern(tuple(nodes), lane, {}) for nodes in (targets, parts))
    if len(targets) == 1 or not isinstance(target, Load) or part is None:
        for pair in zip(targets, parts, strict=True):
            builder.emit(make(*pair))
        return
    with builder.nested():
        start, stop, step = map(build.const, (0, len(targets), 1))
        builder.open_statement("loop", For(lane, start, stop, step, (), "vectorized"))
        builder.emit(make(target, part))


def is_regular(parts: Sequence[Expr]) -> bool:
    """Whether the lanes read memory in a pattern that one loop can follow."""
    found = _pattern(tuple(parts), lane := Var("lane"), {})
    return found is not None and any(lane in load.variables for load in found.loads)

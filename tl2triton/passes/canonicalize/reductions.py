"""Finds the stores through which many iterations of a parallel loop combine into one element."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, ops, visit
from tl2triton.ir.expr import Expr, Load, Op, Space
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, If, Parallel, Stmt, Store
from tl2triton.passes.analysis.uniformity import Axes, Uniformity, axes_inside
from tl2triton.passes.context import Context


def as_accumulation(stmt: Stmt) -> Atomic | None:
    """`x = x + v`, with any combiner, as an atomic update."""
    if isinstance(stmt, Store) and isinstance(stmt.value, Op) and stmt.value.name in ops.COMBINERS:
        for old, update in (stmt.value.args, stmt.value.args[::-1]):
            if old is stmt.target and all(load.buffer is not stmt.target.buffer for load in update.loads):
                return Atomic(stmt.value.name, stmt.target, update, loc=stmt.loc)
    return None


def _folds(node: Expr, target: Load, combiner: str) -> bool:
    """Whether `node` combines `target`, once, with values that do not depend on its buffer."""
    if not isinstance(node, Op):
        return node is target
    inner = [arg for arg in node.args if any(load.buffer is target.buffer for load in arg.loads)]
    if node.name == "select":
        return inner == list(node.args[1:]) and all(_folds(arm, target, combiner) for arm in inner)
    subtracts = (node.name, combiner) == ("sub", "add") and inner == [node.args[0]]
    return len(inner) == 1 and (node.name in (combiner, "cast") or subtracts) and _folds(inner[0], target, combiner)


def _as_update(store: Store) -> Atomic | None:
    """Like `as_accumulation`, through conversions, subtractions, selections and several terms."""
    target = store.target
    combiner = next((name for name in ops.COMBINERS if _folds(store.value, target, name)), None)
    if combiner is None:
        return None
    neutral = build.identity(combiner, target.dtype)
    update = visit.bottom_up(lambda node: neutral if node is target else node)(store.value)
    return as_accumulation(store) or Atomic(combiner, target, update, loc=store.loc)


def find_reductions(kernel: Kernel, context: Context) -> Kernel:
    """In a parallel loop, `x[i] += f(i, j)` on a shared or fragment buffer sums over j."""
    varies = Uniformity(kernel)

    def change(store: Store, axes: Axes, control: Axes) -> Stmt:
        target = store.target
        parts = [index for index in target.indices if isinstance(index, Op) and index.name in ("floordiv", "floormod")]
        named = frozenset().union(*(varies(i) for i in target.indices if i not in parts or len(parts) > 1))
        if axes <= named:
            return store
        if update := _as_update(store):
            return update
        if (axes & varies(store.value)) - varies(target) - control:
            message = f"several iterations of T.Parallel change {show(target)}, in an order that shows"
            raise UnsupportedError(message, store.loc, "use a T.reduce function, or T.serial for the other index")
        return store

    def block(body: Block, axes: Axes, control: Axes) -> Block:
        out: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Store) and stmt.target in stmt.value.loads:
                is_tile = stmt.target.buffer.space in (Space.SHARED, Space.FRAGMENT)
                stmt = change(stmt, axes, control) if is_tile else stmt
            own = axes_inside(stmt, {}) if isinstance(stmt, Parallel) else {}
            inside = axes.union(axis for axis, extent in own.items() if extent > 1)
            guard = control | varies(stmt.condition) if isinstance(stmt, If) else control
            out.append(visit.map_blocks(stmt, lambda inner: block(inner, inside, guard)))  # noqa: B023
        return tuple(out)

    return replace(kernel, body=block(kernel.body, frozenset(), frozenset()))

"""Keeps masks off the tensor cores' path: applies them after a product, and only in the steps that need them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tl2triton.ir import build, ops, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.expr import Const, Expr, Load, Op, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, If, Let, Parallel, Stmt, Store, Tile
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import inlined
from tl2triton.passes.analysis.uniformity import axes_inside
from tl2triton.passes.context import Context

_MIN_CONFINED_ELEMENTS = 2048
"""On a smaller tile, a branch costs as much as the mask."""


@dataclass(frozen=True)
class _Fill:
    """A parallel loop that sets every element of a fragment to `value`."""

    loop: Parallel
    target: Load
    value: Expr

    @staticmethod
    def of(stmt: Stmt) -> _Fill | None:
        if not isinstance(stmt, Parallel) or stmt.per_thread or (store := _as_store(stmt.body)) is None:
            return None
        axes = axes_inside(stmt, {})
        whole = _is_whole(Tile(tuple(axes), tuple(axes.values()), store.target))
        return _Fill(stmt, store.target, store.value) if whole else None

    def with_value(self, value: Expr) -> Stmt:
        return visit.clone((replace(self.loop, body=(Store(self.target, value, loc=self.loop.loc),)),))[0]


def _as_store(body: Block) -> Store | None:
    """A block that comes to one store, with its branches as selections."""
    if len(body) > 1 and isinstance(first := body[0], Let) and not first.value.loads:
        store = _as_store(body[1:])
        return store and visit.map_expressions(store, lambda node: visit.substitute(node, {first.var: first.value}))
    if len(body) != 1 or not isinstance(stmt := body[0], If):
        return body[0] if len(body) == 1 and isinstance(body[0], Store) else None
    then = _as_store(stmt.body)
    other = _as_store(stmt.orelse) if stmt.orelse else then and Store(then.target, then.target)
    if then is None or other is None or then.target is not other.target:
        return None
    return replace(then, value=build.select(stmt.condition, then.value, other.value))


def _is_whole(tile: Tile) -> bool:
    element, extents = tile.target, dict(zip(tile.axes, tile.extents, strict=True))
    if element.buffer.space is not Space.FRAGMENT or len(set(element.indices)) != len(tile.axes):
        return False
    return tuple(extents.get(index) for index in element.indices) == element.buffer.dims  # type: ignore[call-overload]


def _is_zero(node: Expr) -> bool:
    return isinstance(node, Const) and node.value == 0


def fold_accumulators(kernel: Kernel, context: Context) -> Kernel:
    """A product into a fragment that holds only zeros, or a mask, starts from nothing and is masked afterwards."""

    def block(body: Block) -> Block:
        out = [visit.map_blocks(stmt, block) for stmt in body]
        for position in reversed(range(len(out))):
            if (fill := _Fill.of(out[position])) and (rest := _folded(fill, out[position + 1 :])):
                out[position:] = rest
        return tuple(out)

    return replace(kernel, body=block(kernel.body)) if has_product(kernel.body) else kernel


def _folded(fill: _Fill, rest: list[Stmt]) -> list[Stmt] | None:
    value, buffer = fill.value, fill.target.buffer
    is_mask = isinstance(value, Op) and value.name == "select" and all(isinstance(a, Const) for a in value.args[1:])
    if not _is_zero(value) and not (is_mask and any(map(_is_zero, value.operands[1:]))):
        return None
    inputs = {load.buffer for load in value.loads}
    products: list[int] = []
    for position, stmt in enumerate(rest):
        if any(written in inputs or not written.on_chip for written in visit.written((stmt,))) and inputs:
            break
        if buffer in visit.buffers((stmt,)):
            adds = isinstance(stmt, Gemm) and stmt.clear is build.FALSE and stmt.c.target.buffer is buffer
            if not (isinstance(stmt, Gemm) and adds and _is_whole(stmt.c)):
                break
            if any(load.buffer is buffer for tile in (stmt.a, stmt.b) for load in tile.element.loads):
                break
            products.append(position)
    if not products or buffer in inputs:
        return None
    rest = [replace(s, clear=build.TRUE) if n == products[0] else s for n, s in enumerate(rest)]  # type: ignore[call-arg]
    if is_mask:
        arms = (fill.target if _is_zero(arm) else build.add(fill.target, arm) for arm in value.operands[1:])
        rest.insert(products[-1] + 1, fill.with_value(build.select(value.operands[0], *arms)))
    return rest


def confine_masks(kernel: Kernel, context: Context) -> Kernel:
    """In a loop with a product, skips a mask in the steps where range analysis shows that it keeps everything."""

    def change(loop: Stmt, scope: Scope) -> Stmt:
        if not isinstance(loop, For) or not any(isinstance(stmt, Gemm) for stmt in loop.body):
            return loop
        body: list[Stmt] = []
        for stmt in loop.body:
            confined = _confined(fill, scope) if (fill := _Fill.of(stmt)) else None
            if confined:
                reason = "range analysis shows that it keeps every element in the others"
                context.note("loop", loop.var.name, "a mask is applied only in some steps", reason, stmt.loc)
            body += confined or (stmt,)
        return replace(loop, body=tuple(body))

    if context.options.schedule == "literal" or not has_product(kernel.body):
        return kernel
    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))


def _confined(fill: _Fill, scope: Scope) -> Block | None:
    value, target = fill.value, fill.target
    if not isinstance(value, Op) or value.name != "select" or math.prod(target.buffer.dims) < _MIN_CONFINED_ELEMENTS:
        return None
    if any(not load.buffer.on_chip or (load.buffer is target.buffer and load is not target) for load in value.loads):
        return None
    keeps, kept, masked = value.args
    if masked is target or (isinstance(kept, Const) and kept is not target):
        keeps, kept, masked = build.unary("not", keeps), masked, kept
    always = everywhere(inlined(keeps, scope), fill.loop, scope)
    if isinstance(always, Const) or (kept is not target and (masked.loads or keeps.loads)):
        return None
    guarded = If(build.unary("not", always), (fill.with_value(build.select(keeps, target, masked)),), loc=fill.loop.loc)
    return (guarded,) if kept is target else (fill.with_value(kept), guarded)


def everywhere(condition: Expr, loop: Parallel, scope: Scope) -> Expr:
    """A condition, free of the loop's axes, under which `condition` holds in every iteration."""
    axes = set(loop.axes)
    if axes.isdisjoint(condition.variables):
        return condition
    if not isinstance(condition, Op):
        return build.FALSE
    if condition.name in ("and", "or"):
        return build.binary(condition.name, *(everywhere(arg, loop, scope) for arg in condition.args))
    if condition.name == "not" and isinstance(inner := condition.args[0], Op) and inner.name in ("and", "or"):
        negated = (everywhere(build.unary("not", arg), loop, scope) for arg in inner.args)
        return build.binary("or" if inner.name == "and" else "and", *negated)
    if condition.name not in ops.COMPARISONS or condition.name in ("eq", "ne") or condition.args[0].dtype.is_float:
        return build.FALSE
    (form,) = scope.inequalities(condition)
    moving, fixed = form.partition(lambda atom: not axes.isdisjoint(atom.variables))
    if any(atom.loads or atom.variables - axes for atom in moving.terms):
        return build.FALSE
    gains, losses = (fixed + scope.range_of(moving)[0]).partition(lambda atom: fixed.terms[atom] > 0)
    return scope.simplify(build.binary("le", (losses * -1).expr(), gains.expr()))

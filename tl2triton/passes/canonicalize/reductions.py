"""Finds the stores through which many iterations of a parallel loop combine into one element."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, ops, visit
from tl2triton.ir.dtypes import BFLOAT16, FLOAT16
from tl2triton.ir.expr import Expr, Load, Op, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, If, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.injectivity import collisions
from tl2triton.passes.analysis.moves import reads_any
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside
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
    """In a parallel loop, `x[g(i, j)] += f(i, j)` adds every iteration's term, unless g is shown to keep them apart."""
    if not any(isinstance(stmt, Parallel) and _reads_its_targets(stmt) for stmt in visit.walk(kernel.body)):
        return kernel
    return replace(kernel, body=_Finder(kernel, context).block(kernel.body, {}, (), {}))


def _reads_its_targets(loop: Parallel) -> bool:
    inner = list(visit.walk(loop.body))
    targets = {stmt.target for stmt in inner if isinstance(stmt, Store)}
    return any(load in targets for stmt in inner for load in visit.loads_of(stmt))


class _Finder:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.varies, self.scope = Uniformity(kernel), whole_scope(kernel, context)
        self.has_one_thread = kernel.threads == 1

    def block(self, body: Block, axes: dict[Var, int], tests: tuple[Expr, ...], before: dict[Var, Expr]) -> Block:
        """`before` has the values of the loop's variables that were read from memory which has not changed since."""
        out: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Store) and axes and stmt.target.buffer.space is not Space.LOCAL:
                olds = {var: value for var, value in before.items() if stmt.target in value.loads}
                spelt_out = replace(stmt, value=visit.substitute(stmt.value, olds))
                stmt = (stmt.target in spelt_out.value.loads and self._update(spelt_out, axes, tests)) or stmt
            written = visit.written((stmt,)) if before else set()
            after = {var: value for var, value in before.items() if not reads_any(value, written)}
            if isinstance(stmt, If):
                opposite = build.unary("not", stmt.condition)
                then, orelse = (
                    self.block(arm, axes, (*tests, test), before)
                    for arm, test in ((stmt.body, stmt.condition), (stmt.orelse, opposite))
                )
                stmt = stmt if (then, orelse) == (stmt.body, stmt.orelse) else replace(stmt, body=then, orelse=orelse)
            elif isinstance(stmt, Let) and axes and (value := visit.substitute(stmt.value, before)).loads:
                after[stmt.var] = value
            else:
                own = axes_inside(stmt, {}) if isinstance(stmt, Parallel) else {}
                inside = axes | {axis: extent for axis, extent in own.items() if extent > 1}
                stmt = visit.map_blocks(stmt, partial(self.block, axes=inside, tests=tests, before=after))
            out.append(stmt)
            before = after
        return tuple(out)

    def _update(self, store: Store, axes: dict[Var, int], tests: tuple[Expr, ...]) -> Atomic | None:
        """A thread runs its iterations in turn, and owns its part of a fragment; iterations of two threads race."""
        target, varies = store.target, self.varies
        leaves_out = frozenset(axes) - varies(target)
        on_chip = target.buffer.on_chip
        verdict = "surely" if on_chip and leaves_out else collisions(target, axes, tests, self.scope, varies)
        has_atomics = target.dtype.bits >= 32 or target.dtype in (FLOAT16, BFLOAT16)
        if verdict == "never" or (verdict == "perhaps" and not (has_atomics and (on_chip or self.has_one_thread))):
            return None
        if update := _as_update(store):
            return update
        differing = varies(store.value) - frozenset().union(*map(varies, tests))
        if (differing & leaves_out) if leaves_out else verdict == "surely":
            message = f"several iterations of T.Parallel change {show(target)}, in an order that shows"
            raise UnsupportedError(message, store.loc, "use a T.reduce function, or T.serial for the other index")
        return None

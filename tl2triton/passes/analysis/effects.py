"""The memory-effects analysis: which accesses to global memory and scratch may touch the same element."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tl2triton.ir import build, ops, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.stmt import Atomic, Block, For, Stmt, While
from tl2triton.passes.analysis.access_maps import Varies
from tl2triton.passes.context import Facts


def may_alias(a: Buffer, b: Buffer, facts: Facts) -> bool:
    if a.root is b.root:
        return True
    return not a.on_chip and not b.on_chip and (facts.overlapping or Space.POINTER in (a.space, b.space))


@dataclass(frozen=True, eq=False)
class Access:
    stmt: Stmt
    load: Load
    scope: Scope
    effect: str
    """"read", "write", or the combiner of an atomic whose order among its like does not show."""
    earlier_in: For | While | None = None
    """The loop in an earlier iteration of which the access happened."""


def accesses(stmt: Stmt, scope: Scope, scratch: Collection[Buffer]) -> list[Access]:
    """A statement's own accesses to memory: reads first."""
    target = visit.target_of(stmt)
    found = [(load, "read") for load in visit.loads_of(stmt) if not (isinstance(stmt, Atomic) and load is target)]
    commutes = isinstance(stmt, Atomic) and stmt.op in ops.COMBINERS and not stmt.result
    found += [(x, stmt.op if commutes else "write") for x in visit.targets_of(stmt)]  # type: ignore[attr-defined]
    return [Access(stmt, x, scope, effect) for x, effect in found if not x.buffer.on_chip or x.buffer in scratch]


class Conflicts:
    """Calling it tells whether a later access must wait for an earlier one."""

    def __init__(self, body: Block, facts: Facts, varies: Varies) -> None:
        self.facts, self.varies = facts, varies
        self._watched = {s.target.buffer.root for s in visit.walk(body) if isinstance(s, Atomic) and s.result}
        self._bound: dict[Stmt, set[Var]] = {}

    def __call__(self, earlier: Access, later: Access) -> bool:
        pair, a, b = (earlier, later), earlier.load, later.load
        if not a.buffer.on_chip and not b.buffer.on_chip:
            ordered = any(x.effect != "read" and getattr(x.stmt, "order", "relaxed") != "relaxed" for x in pair)
            if ordered or self._signals(later, earlier):
                return True
        if earlier.effect == later.effect != "write" or not may_alias(a.buffer, b.buffer, self.facts):
            return False
        if a.buffer is not b.buffer or a.buffer.space is Space.POINTER:
            return True
        loop = earlier.earlier_in
        if loop and loop not in self._bound:
            self._bound[loop] = {var for stmt in visit.walk((loop,)) for var in visit.bound_by(stmt)}
        changing = self._bound[loop] if loop else set()

        def is_stable(atom: Expr) -> bool:
            return not atom.loads and not self.varies(atom) and changing.isdisjoint(atom.variables)

        pairs = zip(a.indices, b.indices, strict=True)
        loops = (loop, None) if loop else (None,)
        return not any(self._apart(earlier, later, i, j, is_stable, over) for i, j in pairs for over in loops)

    def _signals(self, access: Access, about: Access) -> bool:
        """Whether another block may take a relaxed atomic as a sign that an earlier access is over."""
        stmt = access.stmt
        if not isinstance(stmt, Atomic) or access.effect == "read" or stmt.target.buffer.root not in self._watched:
            return False
        # The thread that takes a ticket has usually just loaded its own operands.
        return about.effect != "read" or (stmt.result is None and about.stmt is not stmt)

    def _apart(
        self, earlier: Access, later: Access, i: Expr, j: Expr, is_stable: Callable[[Expr], bool], loop: Stmt | None
    ) -> bool:
        """Whether two indices on one dimension always differ: by their ranges, or because `loop` moves them on."""
        x, y = earlier.scope.expanded(earlier.scope.linear(i)), later.scope.expanded(later.scope.linear(j))
        advance = 0
        if isinstance(loop, For) and x.terms.get(loop.var, 0) == y.terms.get(loop.var) and not self.varies(loop.var):
            index = Linear({loop.var: x.terms[loop.var]})
            advance = abs(x.terms[loop.var] * (build.as_int(loop.step) or 1))
            x, y = x - index, y - index
        (x_stable, x_rest), (y_stable, y_rest) = x.partition(is_stable), y.partition(is_stable)
        ranges = (
            later.scope.range_of(x_stable - y_stable),
            earlier.scope.range_of(x_rest),
            later.scope.range_of(y_rest * -1),
        )
        low, high = map(sum, zip(*ranges, strict=True))
        return -advance < low and high < advance if advance else low > 0 or high < 0

"""Which loops a thread's code unrolls, and which local arrays stay in registers."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from tl2triton.backends.gluon.divergence import Divergence
from tl2triton.backends.gluon.sites import unrollable, values_at
from tl2triton.backends.gluon.stmts import Acquire, Fill, Plan
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, If, Intrinsic, Let, Parallel, Stmt, Store, While
from tl2triton.passes.analysis.rewriting import inlined, own_loads
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.context import Context

_MAX_SELECTED = 16
"""A longer local array with an index that is known only at run time goes to shared memory, if there is room."""
_MAX_REGISTERS = 1024
_PRIVATE_BYTES = 64 << 10
_MAX_INDEXING_TRIPS = 256
UNBOUNDED = 1 << 20


def _trips(loop: For, divergence: Divergence) -> int:
    low, high = divergence.scope.bounds(loop.var)
    return (high - low) // abs(build.as_int(loop.step) or 1) + 1


def _is_short(loop: For, divergence: Divergence) -> bool:
    """Ranges say little of a bound such as a butterfly's, so it is worked out for each step of a loop round it."""
    if _trips(loop, divergence) <= _MAX_INDEXING_TRIPS:
        return True
    trips = inlined(trip_count(loop), divergence.scope)
    if len(trips.variables) != 1:
        return False
    (outer,) = trips.variables
    low, high = divergence.scope.bounds(outer)
    found = values_at(trips, {outer: np.arange(low, high + 1)}) if high - low < _MAX_INDEXING_TRIPS else None
    return found is not None and bool(np.max(found) <= _MAX_INDEXING_TRIPS)


def _local_accesses(body: Block, loops: tuple[For, ...] = ()) -> list[tuple[Load, tuple[For, ...]]]:
    found = [
        (load, loops) for stmt in body for load in own_loads(stmt) if load.buffer.space is Space.LOCAL and load.indices
    ]
    for stmt in body:
        for block in visit.blocks(stmt):
            found += _local_accesses(block, (*loops, stmt) if isinstance(stmt, For) else loops)
    return found


def place_locals(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Gives each thread a column of a shared buffer for a long array that it indexes at run time."""
    divergence, indexed = Divergence(kernel, context), dict[Buffer, Load]()
    for load, loops in _local_accesses(kernel.body):
        counters = {var for var, loop in unrollable(loops, divergence).items() if _is_short(loop, divergence)}
        is_fixed = len(load.loads) == 1 and inlined(load, divergence.scope).variables <= counters
        if load.buffer.count > (_MAX_REGISTERS if is_fixed else _MAX_SELECTED):
            indexed.setdefault(load.buffer, load)
    homes: dict[Buffer, Buffer] = {}
    room = _PRIVATE_BYTES
    for buffer in sorted(indexed, key=lambda buffer: -buffer.count):
        if (size := buffer.nbytes * kernel.threads) <= room and buffer.strides is None:
            room -= size
            homes[buffer] = replace(buffer, shape=(*buffer.shape, build.const(kernel.threads)), space=Space.SHARED)
            context.note(
                "buffer",
                buffer.name,
                "a column of shared memory for each thread",
                "it is indexed at run time",
                buffer.loc,
            )
    plan.private.update(homes.values())

    def change(node: Expr) -> Expr:
        return (
            Load(homes[node.buffer], (*node.indices, kernel.thread))
            if isinstance(node, Load) and node.buffer in homes
            else node
        )

    return replace(kernel, body=visit.rewrite_block(kernel.body, change)) if homes else kernel


class Unrolling:
    def __init__(self, divergence: Divergence, plan: Plan) -> None:
        self.divergence, self.plan, body = divergence, plan, divergence.kernel.body
        self.needed: set[Var] = {var for registers in plan.registers.values() for var in registers.counters}
        """The indices of the loops that must be unrolled."""
        self.wanted: set[Var] = {var for load, _ in _local_accesses(body) for var in load.variables}
        """Those of the loops that select registers."""
        for stmt in reversed(list(visit.walk(body))):
            for chosen in (self.needed, self.wanted):
                if isinstance(stmt, Let | For) and stmt.var in chosen:
                    chosen.update(*(node.variables for node in visit.expressions(stmt)))
        self._outputs = {var for stmt in visit.walk(body) if isinstance(stmt, Intrinsic) for var in stmt.outputs}
        self.cost = cache(self._cost)
        self.bounds = cache(self._bounds)

    def _bounds(self, loop: For) -> int:
        """The most steps of a loop, if its bounds may turn out to be constant."""
        free = [inlined(node, self.divergence.scope) for node in visit.expressions(loop)]
        counters = {stmt.var for stmt in visit.walk(self.divergence.kernel.body) if isinstance(stmt, For)}
        return (
            _trips(loop, self.divergence) if all(not x.loads and x.variables <= counters for x in free) else UNBOUNDED
        )

    def unrolls(self, loop: For, trips: int) -> bool:
        cost = trips * self.block_cost(loop.body)
        if loop.var in self.needed or (loop.var in self.wanted and trips <= _MAX_INDEXING_TRIPS and cost <= 8192):
            return True
        is_raw = any(isinstance(stmt, Intrinsic) for stmt in visit.walk(loop.body))
        return trips <= 1 or cost <= (2048 if loop.kind in ("unroll", "vectorized") else 1024 if is_raw else 160)

    def factor(self, loop: For) -> int:
        """How many steps of a loop that stays one run together, so that their loads overlap."""
        inner = list(visit.walk(loop.body))
        reads = any(buffer.space not in (Space.LOCAL, Space.FRAGMENT) for buffer in visit.read(inner))
        if not reads or any(
            isinstance(stmt, Gemm | Fill | Acquire) or (isinstance(stmt, For | While) and self.stays(stmt))
            for stmt in inner
        ):
            return 1
        return next((factor for factor in (16, 8, 4, 2) if factor * self.block_cost(loop.body) <= 96), 1)

    def stays(self, loop: For | While) -> bool:
        return isinstance(loop, While) or self.bounds(loop) >= UNBOUNDED or not self.unrolls(loop, self.bounds(loop))

    def block_cost(self, body: Block) -> int:
        return sum(map(self.cost, body))

    def _cost(self, stmt: Stmt) -> int:
        """Roughly, the statements that a thread's code has for one of the tile IR."""
        inner = sum(map(self.block_cost, visit.blocks(stmt)))
        if isinstance(stmt, For):
            return inner + 4 if self.stays(stmt) else inner * self.bounds(stmt)
        if isinstance(stmt, Parallel):
            return inner * self.plan.layouts[stmt.axes[0]].slots
        if isinstance(stmt, Store) and stmt.value in self._outputs and stmt.target.buffer.space is Space.LOCAL:
            return 0
        if isinstance(stmt, Intrinsic):
            return max(len(stmt.outputs) * stmt.outputs[0].dtype.bits // 32, 1) if stmt.outputs else 1
        own = 1 + sum(node.size for node in visit.expressions(stmt) if node.dtype.is_float) // 64
        return 256 if isinstance(stmt, Gemm | Fill) else inner + own * (not isinstance(stmt, If))

"""Turns short serial loops with independent iterations into tile axes.

A thread's `for e in T.vectorized(8)` then becomes one 16-byte access, not eight small ones.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tl2triton.ir import build, ops, visit
from tl2triton.ir.algebra import Scope, padded, scoped
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Atomic, Block, For, If, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.liveness import Locals, exposed, locals_in, renamed, transform_live
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside, sites
from tl2triton.passes.canonicalize.reductions import as_accumulation
from tl2triton.passes.context import Context

_MAX_LANES = 16384
_MAX_LANES_PER_THREAD = 64
_MAX_INDEX_NODES = 48


def widen_loops(kernel: Kernel, context: Context) -> Kernel:
    scope = context.scope(kernel)
    around = {
        stmt.var: axes
        for stmt, _, axes in sites(kernel.body, scope, {kernel.thread: kernel.threads})
        if isinstance(stmt, For) and stmt.kind != "pipelined" and (constant_trips(stmt) or 0) > 1
    }
    if not around:
        return kernel
    varies = Uniformity(kernel)

    def change(loop: Stmt, live: Locals) -> Stmt:
        if not isinstance(loop, For) or loop.var not in around or not _only_element_code(loop.body):
            return loop
        used = frozenset().union(*(varies(node) for s in visit.walk(loop.body) for node in visit.expressions(s)))
        counted = any(isinstance(stmt, Atomic) for stmt in visit.walk(loop.body))
        outer = math.prod(padded(n) for axis, n in around[loop.var].items() if axis in used or counted)
        own = padded(constant_trips(loop) or 0) * _inner_lanes(loop.body)
        if own * outer > _MAX_LANES or own * outer > _MAX_LANES_PER_THREAD * kernel.threads:
            return loop
        body = _Independence(loop, scope, varies, context).body(live, may_reduce=outer > 1)
        if body is None and (plain := _with_indices_written_out(loop)) is not loop:
            body = _Independence(plain, scope, varies, context).body(live, may_reduce=outer > 1)
        if body is None:
            return loop
        lane = Var(loop.var.name, loop.var.dtype)
        index = Let(loop.var, build.add(loop.start, build.mul(lane, loop.step)))
        return Parallel(
            (lane,), (build.const(constant_trips(loop) or 0),), (index, *body), per_thread=True, loc=loop.loc
        )

    return replace(kernel, body=transform_live(kernel.body, frozenset(), change))


def _only_element_code(body: Block) -> bool:
    return all(
        isinstance(stmt, Let | Store | If | For | Assume)
        or (isinstance(stmt, Parallel) and stmt.per_thread)
        or (isinstance(stmt, Atomic) and stmt.op in ops.COMBINERS and not stmt.result and stmt.order == "relaxed")
        for stmt in visit.walk(body)
    )


def _with_indices_written_out(loop: For) -> For:
    """The loop with each name for arithmetic on its index replaced by that arithmetic."""
    values: dict[Var, Expr] = {}
    for stmt in visit.walk(loop.body):
        if isinstance(stmt, Let) and stmt.var.dtype.is_integer and not stmt.value.loads:
            value = visit.substitute(stmt.value, values)
            if loop.var in value.variables and value.size <= _MAX_INDEX_NODES:
                values[stmt.var] = value
    if not values:
        return loop
    body = visit.transform(loop.body, lambda stmt: () if isinstance(stmt, Let) and stmt.var in values else stmt)
    return replace(loop, body=visit.rewrite_block(body, lambda x: values.get(x, x) if isinstance(x, Var) else x))


def _inner_lanes(body: Block) -> int:
    return max(
        (
            math.prod(map(padded, axes_inside(stmt, {}).values()))
            * max(map(_inner_lanes, visit.blocks(stmt)), default=1)
            for stmt in body
        ),
        default=1,
    )


class _Independence:
    """Shows that the iterations of one loop may run side by side."""

    def __init__(self, loop: For, scope: Scope, varies: Uniformity, context: Context) -> None:
        self.loop, self.scope, self.varies, self.context = loop, scope, varies, context
        self.stmts = [stmt for stmt, _ in scoped((loop,), scope)][1:]
        self.inner = {var for stmt in self.stmts for var in visit.bound_by(stmt)}
        self.written = visit.written(loop.body)
        self.accesses: dict[Buffer, dict[Load, None]] = {}
        for load in (load for stmt in self.stmts for node in visit.expressions(stmt) for load in node.loads):
            self.accesses.setdefault(load.buffer.root, {})[load] = None

    def body(self, live: Locals, may_reduce: bool) -> Block | None:
        """The loop's body for running side by side, or None if that would change its meaning or gain nothing."""
        if not any(self.loop.var in load.variables for loads in self.accesses.values() for load in loads):
            return None
        temporaries = locals_in(self.written) - live - exposed(self.loop.body)
        private, reduced = [], set()
        for buffer in self.written:
            if any(other is not buffer and may_alias(buffer, other, self.context.facts) for other in self.accesses):
                return None
            if self.is_spread(buffer):
                continue
            if buffer in temporaries and not any(self.loop.var in load.variables for load in self.accesses[buffer]):
                private.append(buffer)
            elif self.is_reduced(buffer, may_reduce):
                reduced.add(buffer)
            else:
                return None

        def reduce(stmt: Stmt) -> Stmt:
            return (
                (as_accumulation(stmt) or stmt) if isinstance(stmt, Store) and stmt.target.buffer in reduced else stmt
            )

        return renamed(visit.transform(self.loop.body, reduce), private)

    def is_spread(self, buffer: Buffer) -> bool:
        """Whether different iterations touch different elements."""
        loads = list(self.accesses[buffer])
        if len({load.buffer for load in loads}) > 1:
            return False
        other_lanes = buffer.space is not Space.LOCAL and (buffer.on_chip or buffer in visit.read(self.loop.body))
        return any(
            len(set(dim)) == 1 and self.separates(dim[0], other_lanes)
            for dim in zip(*(x.indices for x in loads), strict=True)
        )

    def separates(self, index: Expr, other_lanes: bool) -> bool:
        """Whether an index is a mixed-radix number with the loop's index as a digit."""
        var, form = self.loop.var, self.scope.linear(index)
        if var not in form.terms:
            return False
        digits = []
        for atom, weight in form.terms.items():
            if (atom is not var and var in atom.variables) or any(x.buffer.root in self.written for x in atom.loads):
                return False
            if atom is var or atom.variables & self.inner or (other_lanes and self.varies(atom)):
                low, high = self.scope.bounds(atom)
                step = abs(build.as_int(self.loop.step) or 1) if atom is var else 1
                digits.append((abs(weight) * step, abs(weight) * (high - low)))
        reach = 0
        for weight, span in sorted(digits):
            if weight <= reach:
                return False
            reach += span
        return True

    def is_reduced(self, buffer: Buffer, may_reduce: bool) -> bool:
        """Whether the buffer is only accumulated into, in a way whose order does not matter."""
        combiners = set()
        for stmt in self.stmts:
            if any(load.buffer.root is buffer for node in visit.expressions(stmt) for load in node.loads):
                update = stmt if isinstance(stmt, Atomic) else as_accumulation(stmt)
                if update is None or update.target.buffer.root is not buffer:
                    return False
                if any(x.buffer.root is buffer for node in (update.value, *update.target.indices) for x in node.loads):
                    return False
                if update is not stmt:
                    rounds = update.op == "add" and buffer.dtype.is_float and not self.context.options.fast_math
                    if rounds or not may_reduce or buffer.space is not Space.LOCAL:
                        return False
                combiners.add(update.op)
        return len(combiners) == 1

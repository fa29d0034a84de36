"""Turns reductions, and the parallel loops whose iterations update one element, into partial results and their totals.

Each thread gathers its own terms in a `Partial` fragment. `Combine` then adds up those of the threads that hold the
same element: by shuffles inside a warp, and through shared memory between warps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tl2triton.backends.emit.scalars import working_type
from tl2triton.backends.gluon.divergence import Divergence
from tl2triton.backends.gluon.stmts import Combine, Partial, Plan
from tl2triton.ir import build, ops, visit
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, For, If, Parallel, Reduce, Stmt, Store
from tl2triton.passes.analysis.rewriting import allocate, inlined, own_loads
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import has_events

_MAX_GATHERED = 32
"""The elements of a reduction that a thread gathers side by side, where serial loops choose among them."""


def combined(op: str, a: Expr, b: Expr, propagate_nan: bool = False) -> Expr:
    """One step of a reduction."""
    if a.dtype is BOOL:
        return build.binary({"add": "or", "max": "or", "min": "and", "mul": "and"}.get(op, op), a, b)
    total = build.binary(op, a, b)
    if propagate_nan and op in ("max", "min") and a.dtype.is_float:
        either = build.binary("or", build.unary("isnan", a), build.unary("isnan", b))
        return build.select(either, build.const(float("nan"), a.dtype), total)
    return total


def over(buffer: Buffer, like: Stmt) -> tuple[Parallel, Load]:
    """An empty parallel loop over a buffer, and its element."""
    axes = tuple(Var("ijklmnop"[n % 8]) for n in range(len(buffer.shape)))
    return Parallel(axes, buffer.shape, (), loc=like.loc), Load(buffer, axes)


def split_reductions(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    return replace(kernel, body=tuple(_Splitter(Divergence(kernel, context), plan).block(kernel.body)))


class _Splitter:
    def __init__(self, divergence: Divergence, plan: Plan) -> None:
        self.scope, self.divergence, self.plan = divergence.scope, divergence, plan

    def block(self, body: Block) -> Iterator[Stmt]:
        for stmt in body:
            if isinstance(stmt, Reduce):
                yield from self._reduce(stmt)
                continue
            after: list[Stmt] = []
            for update, loop in self._gathered(stmt):
                start, stmt, finish = self._gather(stmt, update, loop)
                yield start
                after += finish
            yield stmt if isinstance(stmt, Parallel) else visit.map_blocks(stmt, self.block)
            yield from after

    def _partial(self, target: Load, dims: Sequence[int], how: Partial, like: Stmt) -> tuple[Buffer, Stmt]:
        dtype = target.dtype if target.dtype is BOOL else working_type(target.dtype)
        buffer = allocate(f"{target.buffer.name}_part", dtype, dims or [1], Space.FRAGMENT, like)
        self.plan.partials[buffer] = how
        loop, element = over(buffer, like)
        return buffer, replace(loop, body=(Store(element, build.identity(how.op, dtype), loc=like.loc),))

    def _reduce(self, stmt: Reduce) -> Iterator[Stmt]:
        source, target, loc = stmt.source, stmt.target, stmt.loc
        kept = [
            (axis, n) for axis, n in zip(source.axes, source.extents, strict=True) if axis is not source.axes[stmt.axis]
        ]
        how = Partial(stmt.op, stmt.propagate_nan)
        buffer, start = self._partial(target.target, [n for _, n in kept], how, stmt)
        part = build.load(buffer, [axis for axis, _ in kept] or [0])
        update = Atomic(stmt.op, part, build.cast(source.element, buffer.dtype), loc=loc)
        loop, total = over(buffer, stmt)
        long = [axis for axis, n in zip(loop.axes, buffer.dims, strict=True) if n > 1]
        places = {
            axis: long.pop(0) if n > 1 else build.const(0) for axis, n in zip(target.axes, target.extents, strict=True)
        }
        element = visit.substitute(target.element, places)
        value: Expr = total
        assert isinstance(element, Load)
        if stmt.start is not build.identity(stmt.op, element.dtype):
            value = combined(stmt.op, value, build.cast(stmt.start, buffer.dtype), stmt.propagate_nan)
        if not stmt.clear:
            value = combined(stmt.op, build.cast(element, buffer.dtype), value, stmt.propagate_nan)
        yield from (start, Parallel(source.axes, tuple(map(build.const, source.extents)), (update,), loc=loc))
        yield Combine(buffer, loc=loc)
        yield replace(loop, body=(Store(element, build.cast(value, element.dtype), loc=loc),))

    def _gathered(self, stmt: Stmt) -> Iterator[tuple[Atomic, Parallel]]:
        """The updates that can be gathered over the whole of a statement, and the loops that make them."""
        if not isinstance(stmt, Parallel | For) or has_events(stmt) or (isinstance(stmt, For) and self._diverges(stmt)):
            return
        inner = list(visit.walk((stmt,)))
        changing = {var for part in inner for var in visit.bound_by(part)}
        for loop in (part for part in inner if isinstance(part, Parallel)):
            own = {
                var for part in visit.walk((loop,)) if isinstance(part, For | Parallel) for var in visit.bound_by(part)
            }
            short = {part.var for part in inner if isinstance(part, For) and constant_trips(part)}
            for update in (part for part in visit.walk(loop.body) if self._is_update(part)):
                assert isinstance(update, Atomic)
                buffer = update.target.buffer
                users = (part for part in inner if any(load.buffer is buffer for load in own_loads(part)))
                alike = all(self._is_update(part) and _only_updates(part, update) for part in users)
                indices = [inlined(index, self.scope) for index in update.target.indices]
                free = own | short if buffer.count <= _MAX_GATHERED else own
                if alike and all(
                    not x.loads and (x.variables <= free or changing.isdisjoint(x.variables)) for x in indices
                ):
                    yield update, loop

    def _diverges(self, loop: For) -> bool:
        tests = (part for part in visit.walk((loop,)) if isinstance(part, For | If) and self._has_loops(part))
        return any(self.divergence(node) for part in tests for node in visit.expressions(part))

    @staticmethod
    def _has_loops(stmt: Stmt) -> bool:
        return any(isinstance(part, Parallel) for part in visit.walk((stmt,)))

    def _is_update(self, stmt: Stmt) -> bool:
        if not isinstance(stmt, Atomic) or stmt.is_ordered or stmt.op not in ops.COMBINERS:
            return False
        buffer = stmt.target.buffer
        return buffer.space in (Space.FRAGMENT, Space.SHARED) and buffer not in self.plan.partials

    def _gather(self, stmt: Stmt, update: Atomic, loop: Parallel) -> tuple[Stmt, Stmt, Block]:
        target, changing = update.target, {var for part in visit.walk((stmt,)) for var in visit.bound_by(part)}
        indices = [inlined(index, self.scope) for index in target.indices]
        moving = [n for n, index in enumerate(indices) if not changing.isdisjoint(index.variables)]
        buffer, start = self._partial(target, [target.buffer.dims[n] for n in moving], Partial(update.op), update)
        part = build.load(buffer, [indices[n] for n in moving] or [0])
        gathering = replace(update, target=part, value=build.cast(update.value, buffer.dtype))
        (stmt,) = visit.transform((stmt,), lambda inner: gathering if inner is update else inner)
        finish, total = over(buffer, update)
        for n, axis in zip(moving, finish.axes, strict=False):
            indices[n] = axis
        element = build.load(target.buffer, indices)
        if target.buffer.space is Space.SHARED:
            last: Stmt = Atomic(update.op, element, build.cast(total, element.dtype), loc=update.loc)
        else:
            value = combined(update.op, build.cast(element, buffer.dtype), total)
            last = Store(element, build.cast(value, element.dtype), loc=update.loc)
        fixed = ((x, n) for x, n in zip(indices, target.buffer.dims, strict=True) if x not in finish.axes)
        inside = build.all_of(build.all_of((build.binary("ge", x, 0), build.binary("lt", x, n))) for x, n in fixed)
        body = (last,) if self.scope.proves(inside) else (If(inside, (last,), loc=update.loc),)
        return start, stmt, (Combine(buffer, loc=update.loc), replace(finish, body=body))


def _only_updates(stmt: Stmt, like: Atomic) -> bool:
    loads = [load for load in own_loads(stmt) if load.buffer is like.target.buffer]
    return isinstance(stmt, Atomic) and stmt.op == like.op and loads == [stmt.target]

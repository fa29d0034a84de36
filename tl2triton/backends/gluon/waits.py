"""Leaves each wgmma running until something needs it over, so that the statements between run beside it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tl2triton.backends.gluon.products import WARP_GROUP, accumulator_type
from tl2triton.backends.gluon.stmts import Acquire, Barrier, Combine, Finish, Plan, Release
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import AsyncWait
from tl2triton.ir.stmt import Arrive, Block, For, Gemm, If, Let, Parallel, Stmt, Sync, While
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context

_STAGES_TO_LAG = 3
_MOST_UNROLLED = 8


@dataclass(eq=False)
class _Running:
    """A product, and the slots that are handed back once it is over."""

    product: Gemm
    is_users: bool
    """Whether the program itself waits for it later, and so answers for its own barriers."""
    releases: list[Release] = field(default_factory=list)
    later: int = 0
    """The products that the program has started since."""

    @property
    def result(self) -> Buffer:
        return self.product.c.target.buffer.root

    @property
    def operands(self) -> set[Buffer]:
        return {load.buffer.root for tile in (self.product.a, self.product.b) for load in tile.element.loads}


def _is_users_wait(stmt: Stmt) -> bool:
    return isinstance(stmt, AsyncWait) and stmt.queue == "wgmma"


def unroll_running(kernel: Kernel, context: Context) -> Kernel:
    """Writes out a short loop that leaves its products running, since none would run past the end of a step."""

    def change(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For) or not 0 < (trips := constant_trips(loop) or 0) <= _MOST_UNROLLED:
            return loop
        products = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
        if not products or any(x.pending is not None for x in products) or any(map(_is_users_wait, loop.body)):
            return loop
        steps = (build.add(loop.start, build.mul(loop.step, trip)) for trip in range(trips))
        return tuple(x for step in steps for x in visit.clone(loop.body, {loop.var: build.cast(step, loop.var.dtype)}))

    if not any(map(_is_users_wait, visit.walk(kernel.body))):
        return kernel
    return replace(kernel, body=visit.transform(kernel.body, change))


def defer_waits(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    return replace(kernel, body=_Deferrer(kernel, plan).block(kernel.body, None))


class _Deferrer:
    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self.plan, self.written, self.channels = plan, visit.written(kernel.body), plan.channels
        self.is_alone = kernel.threads * plan.resident_blocks == WARP_GROUP and plan.has_spare_warps
        """Whether no other group keeps the tensor cores busy while this one waits."""

    def can_run_on(self, stmt: Gemm) -> bool:
        """Whether its sums go straight into the registers of all the threads that reach it."""
        product, result = self.plan.products[stmt.c.axes[0]], stmt.c.target
        layout = self.plan.layouts[stmt.c.axes[0]]
        is_held = result.buffer.space is Space.FRAGMENT and result.dtype is accumulator_type(stmt)
        is_whole = layout.present.sum() == product.team.count and layout.valid[layout.present].all()
        return product.instruction == "wgmma" and is_held and is_whole

    def block(self, body: Block, loop: For | While | None) -> Block:
        out: list[Stmt] = []
        running: list[_Running] = []
        held: list[Release] = []

        def finish(count: int, like: Stmt) -> None:
            if done := running[:count]:
                del running[:count]
                results = dict.fromkeys(x.result for x in done if all(x.result is not y.result for y in running))
                products = frozenset(x.product.c.axes[0] for x in done)
                out.append(Finish(len(running), products, tuple(results), loc=like.loc))
                out.extend(release for x in done for release in x.releases)

        for position, stmt in enumerate(body):
            if isinstance(stmt, Release):
                readers = [x for x in running if not x.operands.isdisjoint(stmt.channel.buffers)]
                (readers[-1].releases if readers else held if self._can_wait(stmt) else out).append(stmt)  # type: ignore[arg-type]
                continue
            if any(isinstance(x, Acquire | For | While) for x in visit.walk((stmt,))):
                due = [x for x in held if visit.blocks(stmt) or x.channel is getattr(stmt, "channel", None)]
                out, held = out + due, [x for x in held if x not in due]
            finish(max((n for n, x in enumerate(running, 1) if self._needs(stmt, x, loop)), default=0), stmt)
            if _is_users_wait(stmt):
                continue
            if isinstance(stmt, Gemm):
                for other in running:
                    other.later += 1
                if can_run_on := self.can_run_on(stmt):
                    running.append(_Running(stmt, stmt.pending is None and any(map(_is_users_wait, body[position:]))))
                out.append(replace(stmt, pending=None if can_run_on else 0))
            elif isinstance(stmt, For) and (lagged := self._lagged(stmt)):
                out.append(lagged)
            elif isinstance(stmt, Parallel):
                out.append(stmt)
            else:
                inner = stmt if isinstance(stmt, For | While) else loop
                out.append(visit.map_blocks(stmt, lambda block: self.block(block, inner)))  # noqa: B023
        if body:
            finish(len(running), body[-1])
        return (*out, *held)

    def _can_wait(self, release: Release) -> bool:
        """A slot that threads have read needs a fence, which costs least at the end of a step."""
        return self.plan.stages[release.channel] >= _STAGES_TO_LAG and not release.channel.by_threads

    def _needs(self, stmt: Stmt, running: _Running, loop: For | While | None) -> bool:
        """Whether a product must be over before a statement starts."""
        if isinstance(stmt, AsyncWait) and stmt.queue == "wgmma":
            return running.later >= (build.as_int(stmt.pending) or 0)
        if isinstance(stmt, Gemm):
            is_read = any(x.buffer.root is running.result for tile in (stmt.a, stmt.b) for x in tile.element.loads)
            result = stmt.c.target.buffer.root
            if result is running.result:
                return is_read or not self._continues(stmt, running.product)
            is_waited_for = self.plan.products[stmt.c.axes[0]].instruction == "wgmma" and not self.can_run_on(stmt)
            return is_read or is_waited_for or result in running.operands
        inner = list(visit.walk((stmt,)))
        touched = {x.root for x in visit.buffers(inner)} | {x.buffer for x in inner if isinstance(x, Combine)}
        if running.result in touched or not running.operands.isdisjoint(visit.written(inner)):
            return True
        for part in inner:
            if isinstance(part, Gemm | Release) or _is_users_wait(part):
                return True
            if isinstance(part, Acquire) and not running.operands.isdisjoint(part.channel.buffers):
                return True
            if isinstance(part, Barrier) and not all(self._is_stable(x, loop) for x in running.operands):
                return True
            if isinstance(part, Arrive | Sync) and (not running.is_users or getattr(part, "after", None)):
                return True
        return False

    def _continues(self, stmt: Gemm, earlier: Gemm) -> bool:
        """wgmma keeps the order of sums into the same registers by instructions of one shape."""
        a, b = (self.plan.products[x.c.axes[0]] for x in (stmt, earlier))
        is_whole = all(
            x.c.extents == x.c.target.buffer.dims and x.c.target.indices == x.c.axes for x in (stmt, earlier)
        )
        is_alike = a == b and stmt.a.element.dtype is earlier.a.element.dtype
        return is_whole and is_alike and stmt.clear is build.FALSE and self.can_run_on(stmt)

    def _is_stable(self, buffer: Buffer, loop: For | While | None) -> bool:
        """Whether no barrier in a loop can be there to keep a write from the reads of an operand."""
        if buffer.space is not Space.SHARED:
            return True
        place = self.plan.storage[buffer]
        written = visit.written(loop.body) if loop and self.channels else self.written
        return bool(self.channels) and not any(
            x in self.plan.storage and self.plan.storage[x].overlaps(place) for x in written
        )

    def _lagged(self, loop: For) -> Stmt | None:
        """A loop of nothing but products leaves each step's running into the next, and hands its slots back then."""
        products = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
        releases = [stmt for stmt in loop.body if isinstance(stmt, Release)]
        work = [stmt for stmt in loop.body if not isinstance(stmt, Release)]
        acquired = [stmt.channel for stmt in work if isinstance(stmt, Acquire)]
        if (
            not (products and releases)
            or not all(isinstance(x, Gemm | Acquire | Let) for x in work)
            or not self.is_alone
        ):
            return None
        if build.as_int(loop.step) != 1 or sorted(map(id, acquired)) != sorted(id(x.channel) for x in releases):
            return None
        order = [x for x in loop.body if isinstance(x, Acquire | Release)]
        is_paired = all([type(x) for x in order if x.channel is channel] == [Acquire, Release] for channel in acquired)
        if not is_paired or any(self.plan.stages[channel] < _STAGES_TO_LAG for channel in acquired):
            return None
        # ptxas may reuse the registers of an operand that is still being read in the next step.
        plans = (self.plan.products[x.c.axes[0]] for x in products)
        lets = visit.read(x for x in work if isinstance(x, Let))
        if any(not x.describes_left or x.sparsity for x in plans) or any(
            x.space in (Space.FRAGMENT, Space.SHARED) for x in lets
        ):
            return None
        same = ((x, y) for x in products for y in products if x.c.target.buffer.root is y.c.target.buffer.root)
        if not all(self._continues(x, y) for x, y in same) or loop.start.loads or loop.stop.loads:
            return None
        loc, results = loop.loc, tuple(dict.fromkeys(x.c.target.buffer.root for x in products))
        steps = (replace(x, pending=None) if isinstance(x, Gemm) else x for x in work)
        late = If(build.binary("gt", loop.var, loop.start), tuple(replace(x, lag=1) for x in releases), loc=loc)
        body = replace(loop, body=(*steps, Finish(len(products), loc=loc), late))
        runs = build.binary("lt", loop.start, loop.stop)
        return If(runs, (body, Finish(0, results=results, loc=loc), *releases), loc=loc)

"""Writes the program of one thread: parallel loops become its slots, and fragments and local arrays its registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial, reduce, singledispatchmethod

import numpy as np

from tl2triton.backends.emit import printf
from tl2triton.backends.gluon import atomics, clusters, externs, hopper, mma, ptx, rings, ssa, tensor_cores, tma, warps
from tl2triton.backends.gluon.assembly import numbered
from tl2triton.backends.gluon.builder import ALL_LANES, Register
from tl2triton.backends.gluon.divergence import BETWEEN_WARPS, WARP, Region, Team
from tl2triton.backends.gluon.matrices import by_matrices
from tl2triton.backends.gluon.memory import SHARED, Memory, index_type
from tl2triton.backends.gluon.products import described_operands
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Acquire, Barrier, Combine, Exit, Fill, Finish, Plan, Release
from tl2triton.backends.gluon.unrolling import Unrolling
from tl2triton.errors import located
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import BOOL, FLOAT64, INT32, INT64, UINT32
from tl2triton.ir.expr import Buffer, Const, Expr, Space, Var
from tl2triton.ir.printing import Line
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import AsyncWait, Commit, Copy, Expect, Prefetch, SetRegisters
from tl2triton.ir.stmt import (
    Arrive,
    Assert,
    Assume,
    Atomic,
    Block,
    ClusterSync,
    Collective,
    For,
    Gemm,
    If,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
    Sync,
    Wait,
    While,
)
from tl2triton.lir.nodes import Assembly
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.canonicalize.intrinsics import expanded
from tl2triton.passes.context import Context

ARRIVALS = Buffer("arrivals", INT32, (build.const(1),), Space.GLOBAL)
"""Counts the blocks that have come to barriers across the grid."""
_BARRIERS = 16
_GUARDED_COST = 64
"""The most that a thread runs under a guard, where it could have branched round it."""
_UNGUARDED = (
    Commit | AsyncWait | Sync | Gemm | Arrive | Wait | Expect | SetRegisters | Exit | Fill | Acquire | Release | Finish
)
_NO_INSTRUCTION = "the device lacks it, or a row is not known to be 16 aligned bytes of shared memory"


def _uses_lanes(stmt: Stmt) -> bool:
    return isinstance(stmt, Combine | Gemm | Barrier | Sync) or visit.is_collective(stmt)


def _is_unguarded(stmt: Stmt) -> bool:
    """Whether only a real branch can keep it from a thread."""
    if isinstance(stmt, Intrinsic):
        return stmt.op.is_collective
    return isinstance(stmt, _UNGUARDED | ClusterSync) or getattr(stmt, "unit", "") == "tma"


class Scalarizer(Memory):
    def __init__(self, kernel: Kernel, context: Context, plan: Plan, scope: Scope) -> None:
        super().__init__(kernel, context, plan, scope)
        self.unrolling, self.whole = Unrolling(self.divergence, plan), Team(0, kernel.threads)
        self.is_fetching = self.in_parallel = False
        self.team_barriers: dict[Team, int] = {}
        stmts = list(visit.walk(kernel.body))
        names = (stmt.name for stmt in stmts if isinstance(stmt, Sync) and stmt.name is not None)
        calls = (stmt.op for stmt in stmts if isinstance(stmt, Intrinsic) and isinstance(stmt.op, externs.Inline))
        self.named_barriers = [*map(self.divergence.scope.bounds, names), *(x for op in calls for x in op.barriers)]
        """The bounds of the numbers that the program may use."""
        self.counting: Expr | None = None
        """The barrier of the slot that is being filled."""
        self.fenced: list[ssa.Node] | None = None
        """The block in which wgmma has been shown what other roles wrote, if there has been no wait since."""
        self.has_warp_code = any(map(_uses_lanes, stmts))
        if rest := kernel.threads % WARP:
            is_last = build.binary("ge", kernel.thread, kernel.threads - rest)
            self.lanes = build.select(self.compared(is_last), build.const((1 << rest) - 1, UINT32), ALL_LANES)  # type: ignore[arg-type]

    def block(self, body: Block) -> None:
        for stmt in body:
            self.loc = stmt.loc or self.loc
            with located(self.loc):
                self.statement(stmt)

    def bind(self, var: Var, value: Expr) -> None:
        self.values[var] = self.named(value, var.name)

    @singledispatchmethod
    def statement(self, stmt: Stmt) -> None:
        raise Inexpressible(f"it has no form for {type(stmt).__name__}", stmt.loc)

    @statement.register
    def _let(self, stmt: Let) -> None:
        self.bind(stmt.var, self.evaluate(stmt.value))

    @statement.register
    def _store(self, stmt: Store) -> None:
        if not (self.is_fetching and self.fetch(stmt.target, stmt.value)):
            self.write(stmt.target, self.evaluate(stmt.value))

    @statement.register
    def _atomic(self, stmt: Atomic) -> None:
        old = atomics.atomic(self, stmt)
        if stmt.result:
            self.bind(stmt.result, old)

    @statement.register
    def _collective(self, stmt: Collective) -> None:
        self.bind(stmt.result, warps.collective(self, stmt))

    @statement.register
    def _intrinsic(self, stmt: Intrinsic) -> None:
        values = (externs.call if isinstance(stmt.op, externs.Inline) else tensor_cores.instruction)(self, stmt)
        if values is None:
            self.context.note("annotation", "a tensor core's instruction", "shuffles", _NO_INSTRUCTION, stmt.loc)
            return self.block(expanded(stmt, self.kernel.thread))
        for var, value in zip(stmt.outputs, values, strict=True):
            self.bind(var, value)

    @statement.register
    def _prefetch(self, stmt: Prefetch) -> None:
        guard = [build.all_of(self.guard)] * bool(self.guard)
        self.run(ptx.prefetch(stmt.level, bool(guard)), self.evaluate(stmt.address), *guard)

    @statement.register
    def _combine(self, stmt: Combine) -> None:
        warps.combine(self, stmt)

    @statement.register
    def _gemm(self, stmt: Gemm) -> None:
        operands = (load.buffer for load in described_operands(stmt, self.plan.products[stmt.c.axes[0]]))
        if self.has_roles and self.fenced is not self.nodes and not self.handed_over.isdisjoint(operands):
            self.run(ptx.PROXY_FENCE)
            self.fenced = self.nodes
        mma.multiply(self, stmt)

    @statement.register
    def _finish(self, stmt: Finish) -> None:
        mma.finish(self, stmt)

    @statement.register
    def _assume(self, stmt: Assume) -> None:
        if not self.guard and not self.in_parallel:
            self.scope = self.scope.assuming(self.evaluate(stmt.condition))

    @statement.register
    def _assert(self, stmt: Assert) -> None:
        holds = build.binary("or", build.unary("not", build.all_of(self.guard)), self.evaluate(stmt.condition))
        self.add(
            ssa.Call(
                "assert", (holds, (stmt.text or "assertion failed").encode("unicode_escape").decode()), loc=self.loc
            )
        )

    @statement.register
    def _print(self, stmt: Line) -> None:
        values = map(self.evaluate, stmt.values)
        words = [build.reinterpret(build.cast(x, FLOAT64), INT64) if x.dtype.is_float else x for x in values]
        params = (*numbered("field", len(words), INT64).items(), ("guard", BOOL))
        call = Assembly("print_line", printf.assembly(stmt, f"${len(params)}"), params, ())
        self.run(call, *words, build.all_of((*self.guard, self.writer)))

    # Copies and barriers

    @statement.register
    def _copy(self, stmt: Copy) -> None:
        if stmt.unit != "tma":
            self.is_fetching = True
            self.block(stmt.body)
            self.is_fetching = False
            return
        (loop,) = stmt.body
        assert isinstance(loop, Parallel)
        if self.counting:
            self.in_first_warp(partial(tma.copy, self, loop, self.counting))
        else:
            barrier = self._mbarrier(stmt.barrier, stmt.index) if stmt.barrier and stmt.index else None
            tma.copy_in_place(self, loop, barrier)

    @statement.register
    def _fill(self, stmt: Fill) -> None:
        def copy(barrier: Expr) -> None:
            self.counting = barrier
            self.block(stmt.body)

        rings.fill(self, stmt, copy)

    @statement.register
    def _acquire(self, stmt: Acquire) -> None:
        rings.acquire(self, stmt)

    @statement.register
    def _release(self, stmt: Release) -> None:
        rings.release(self, stmt)

    @statement.register
    def _commit(self, stmt: Commit) -> None:
        self.run(ptx.COMMIT)

    @statement.register
    def _wait(self, stmt: AsyncWait) -> None:
        self.run(ptx.wait_copies(max(self.scope.bounds(self.evaluate(stmt.pending))[0], 0)))
        self.recent = {}

    @statement.register
    def _barrier(self, stmt: Barrier) -> None:
        self.recent, team = {}, stmt.team
        if stmt.fences:
            self.run(ptx.PROXY_FENCE)
        if stmt.drains:
            self.run(hopper.DRAIN_STORES)
        if team is None or (team.is_in_one_warp and not stmt.spans_grid):
            self.run(ptx.SYNC_WARP, self.lanes)
        elif team == self.whole and not self.plan.has_spare_warps:
            self.add(ssa.Call("barrier", loc=self.loc))
            if stmt.spans_grid:
                blocks, is_first = reduce(build.mul, self.kernel.grid), build.binary("eq", self.kernel.thread, 0)
                self.run(ptx.MEET_BLOCKS, self.start(ARRIVALS), blocks, is_first)
                self.add(ssa.Call("barrier", loc=self.loc))
        else:
            self.run(ptx.named_barrier(True), self._number_of(team), team.count)

    def _number_of(self, team: Team) -> int:
        if team not in self.team_barriers:
            taken = {
                0,
                *self.team_barriers.values(),
                *(n for low, high in self.named_barriers for n in range(_BARRIERS) if low <= n <= high),
            }
            if len(taken) == _BARRIERS:
                raise Inexpressible("no named barrier is left for these warps", self.loc)
            self.team_barriers[team] = min(set(range(_BARRIERS)) - taken)
        return self.team_barriers[team]

    @statement.register
    def _named_barrier(self, stmt: Sync) -> None:
        assert stmt.name is not None
        count, (low, high) = stmt.count or self.kernel.threads, self.divergence.scope.bounds(stmt.name)
        if self.guard or self.lanes is not ALL_LANES or count % WARP or not 0 < low <= high < _BARRIERS:
            raise Inexpressible("a named barrier needs whole warps, and a number from 1 to 15", self.loc)
        self.run(ptx.named_barrier(stmt.wait), self.evaluate(stmt.name), count)
        self.recent, self.fenced = {}, None

    def initialize(self, mbarriers: list[Buffer]) -> None:
        is_first = build.binary("eq", self.kernel.thread, 0)
        for buffer in mbarriers:
            for index, count in enumerate(buffer.arrive_counts):
                self.run(ptx.INIT_MBARRIER, self._mbarrier(buffer, build.const(index)), count, is_first)
        if mbarriers and (self.plan.boxes or self.plan.is_as_written):
            self.run(hopper.SHOW_BARRIERS)
        self.block((Barrier(self.whole),) * bool(mbarriers))

    def _mbarrier(self, buffer: Buffer, index: Expr) -> Expr:
        return build.add(build.add(SHARED, build.mul(self.evaluate(index), 8)), self.plan.storage[buffer].offset)

    @statement.register(Arrive)
    @statement.register(Expect)
    def _arrive(self, stmt: Arrive | Expect) -> None:
        if isinstance(stmt, Arrive) and stmt.block is not None:
            own, rank = self._mbarrier(stmt.barrier, stmt.index), self.evaluate(stmt.block)
            self.run(clusters.ARRIVE, *self.run(clusters.IN_BLOCK, own, rank, hint="theirs", acts=False))
        elif isinstance(stmt, Arrive):
            self.run(ptx.ARRIVE, self._mbarrier(stmt.barrier, stmt.index))
        elif stmt.bytes is None:
            self.run(ptx.TRACK_COPIES, self._mbarrier(stmt.barrier, stmt.index))

    @statement.register
    def _wait_for_phase(self, stmt: Wait) -> None:
        assembly = ptx.wait_mbarrier(stmt.loc in self.plan.may_hang, self.kernel.is_clustered)
        self.run(assembly, self._mbarrier(stmt.barrier, stmt.index), self.evaluate(stmt.parity))
        self.recent, self.fenced = {}, None

    @statement.register
    def _cluster_barrier(self, stmt: ClusterSync) -> None:
        self.run(clusters.barrier(stmt.arrives, stmt.waits, stmt.relaxed))
        self.recent, self.fenced = {}, None

    @statement.register
    def _set_registers(self, stmt: SetRegisters) -> None:
        if stmt.count and stmt.count != self.plan.launch_registers:
            self.run(ptx.set_registers(stmt.count, stmt.increase))

    @statement.register
    def _exit(self, stmt: Exit) -> None:
        tma.drain(self)
        self.run(ptx.EXIT, build.TRUE)

    # Control

    @statement.register
    def _parallel(self, stmt: Parallel) -> None:
        layout = self.plan.layouts[stmt.axes[0]]

        def run(slots: range) -> None:
            for _, valid in self.slots(stmt.axes, layout, slots, independent=True):
                self._either(valid, partial(self.block, stmt.body), None, self._has_loops(stmt.body), False)

        def iterate() -> None:
            if not by_matrices(self, stmt, run):
                run(range(layout.slots))

        self.in_parallel, busy = True, np.asarray(layout.valid.any(1))
        idle_warps = any(
            not busy[n : n + WARP].any() and self.active[n : n + WARP].any() for n in range(0, len(busy), WARP)
        )
        if idle_warps and self.unrolling.cost(stmt) > 16:
            self._either(self.among(busy), iterate, None, True, False)
        else:
            iterate()
        self.in_parallel = False

    def _has_loops(self, body: Block) -> bool:
        return any(isinstance(stmt, For | While) and self.unrolling.stays(stmt) for stmt in visit.walk(body))

    @statement.register
    def _if(self, stmt: If) -> None:
        condition, arms = self.evaluate(stmt.condition), (*stmt.body, *stmt.orelse)
        if condition in self.holding or isinstance(condition, Const):
            return self.block(stmt.orelse if condition is build.FALSE else stmt.body)
        inner, cuts = list(visit.walk(arms)), self.divergence(stmt.condition) & self._cuts()
        cost, has_loops = self.unrolling.block_cost(arms), self._has_loops(arms)
        teams = [part.team for part in inner if isinstance(part, Barrier) and part.team]
        uses_lanes, counts = any(map(_uses_lanes, inner)), any(map(_is_unguarded, inner))
        if any(cuts & team.cuts for team in teams) or (teams and self.guard):
            if has_loops or counts:
                raise Inexpressible("all threads must meet inside a branch that only some take", stmt.loc)
            branches = False
        elif has_loops or counts or teams:
            branches = True
        elif self.in_parallel or (cuts & ~BETWEEN_WARPS and uses_lanes):
            branches = cost > 8 * _GUARDED_COST
        else:
            loads = any(buffer.space is Space.GLOBAL for buffer in visit.read(arms))
            branches = cost > (_GUARDED_COST if loads or cuts & ~BETWEEN_WARPS else _GUARDED_COST // 4)
        orelse = partial(self.block, stmt.orelse) if stmt.orelse else None
        self._either(
            condition, partial(self.block, stmt.body), orelse, branches, uses_lanes and bool(cuts & ~BETWEEN_WARPS)
        )

    def _cuts(self) -> int:
        """Those between the threads that are really here."""
        return self.whole.cuts if self.guard else Region(self.active).span.cuts

    def _either(
        self,
        test: Expr,
        then: Callable[[], None],
        orelse: Callable[[], None] | None,
        branches: bool,
        splits_warps: bool,
    ) -> None:
        if test is build.TRUE or not branches:
            return self.predicate(test, then, orelse)
        guard, self.guard = self.guard, ()
        if guard:
            # What the test is made of means nothing where the guard fails.
            test, then, orelse = (
                build.all_of(guard),
                partial(self._either, test, then, orelse, True, splits_warps),
                None,
            )
        self.branch(test, then, orelse, splits_warps or (bool(guard) and self.has_warp_code), opaque=self.has_warp_code)
        self.guard = guard

    def _carried(self, body: Block) -> list[Register]:
        combined = (stmt.buffer for stmt in visit.walk(body) if isinstance(stmt, Combine))
        written = (target.buffer.root for stmt in visit.walk(body) if (target := visit.target_of(stmt)))
        held = (
            x for x in dict.fromkeys(itertools.chain(written, combined)) if x.space in (Space.LOCAL, Space.FRAGMENT)
        )
        return [*(key for buffer in held for key in self.registers_of(buffer)), *self._ring_registers(body)]

    @staticmethod
    def _ring_registers(body: Block) -> list[Register]:
        channels = dict.fromkeys(stmt.channel for stmt in visit.walk(body) if isinstance(stmt, Fill | Acquire))
        return [(buffer, 0) for channel in channels for buffer in (channel.slot, channel.phase)]

    def _splits_warps(self, loop: For | While) -> bool:
        if self.guard and any(
            isinstance(x, Gemm) or (isinstance(x, Barrier) and x.team) for x in visit.walk(loop.body)
        ):
            raise Inexpressible("all threads must meet inside a loop that only some enter", loop.loc)
        cuts = any(self.divergence(node) & self._cuts() & ~BETWEEN_WARPS for node in visit.expressions(loop))
        return (cuts or bool(self.guard)) and any(
            _uses_lanes(x) and not isinstance(x, Gemm) for x in visit.walk(loop.body)
        )

    @statement.register
    def _while(self, stmt: While) -> None:
        self.repeat_while(
            partial(self.evaluate, stmt.condition),
            self._carried(stmt.body),
            partial(self.block, stmt.body),
            self._splits_warps(stmt),
        )

    @statement.register
    def _for(self, stmt: For) -> None:
        dtype = index_type(stmt.var.dtype)
        start, stop, step = (self.named(self.evaluate(x), stmt.var.name) for x in (stmt.start, stmt.stop, stmt.step))
        start, stop, step = (build.cast(x, dtype) for x in (start, stop, step))
        trips = self.scope.simplify(trip_count(For(Var("trip", dtype), start, stop, step, ())))

        def run(trip: build.Operand) -> None:
            self.spend()
            index = build.add(start, build.mul(build.cast(trip, dtype), step))
            self.values[stmt.var] = build.cast(index, stmt.var.dtype)
            self.block(stmt.body)

        count = build.as_int(trips)
        if count is not None and self.unrolling.unrolls(stmt, count) and stmt.var is not self.plan.block_loop:
            for trip in range(count):
                run(trip)
            return
        if stmt.var in self.unrolling.needed:
            raise Inexpressible("this loop selects a fragment's registers, and its bounds are not constant", stmt.loc)
        # Each block starts with fresh registers.
        carried = (self._ring_registers if stmt.var is self.plan.block_loop else self._carried)(stmt.body)
        trips = self.named(trips, "trips")
        if self._splits_warps(stmt):
            counter = (Buffer(stmt.var.name, dtype, (), Space.LOCAL), 0)

            def counting() -> None:
                run(self.register(counter))
                self.registers[counter] = build.add(self.register(counter), build.const(1, dtype))

            return self.repeat_while(
                lambda: build.binary("lt", self.register(counter), trips), (*carried, counter), counting, True
            )
        if self.guard:
            trips = self.named(build.select(build.all_of(self.guard), trips, build.const(0, dtype)), "trips")
        factor = self.unrolling.factor(stmt)
        while factor > 1 and factor > self.scope.bounds(trips)[1]:
            factor //= 2
        self._in_runs(stmt.var.name, trips, factor, carried, run)

    def _in_runs(
        self, hint: str, trips: Expr, factor: int, carried: list[Register], run: Callable[[Expr], None]
    ) -> None:
        """A loop of `factor` steps at a time, and then the rest in runs of a quarter as many."""
        done: Expr = build.const(0, trips.dtype)
        trips = trips if factor == 1 or self.scope.bounds(trips)[0] >= 0 else build.binary("max", trips, done)
        left = trips
        while build.as_int(left) != 0 and factor:

            def steps(index: Var, done: Expr = done, factor: int = factor) -> None:
                self.guard = ()
                for n in range(factor):
                    run(build.add(build.add(done, build.mul(index, factor)), n))

            count = build.binary("floordiv", left, factor)
            if build.as_int(count) == 1:
                guard = self.guard
                steps(build.const(0, trips.dtype))  # type: ignore[arg-type]
                self.guard = guard
            elif build.as_int(count) != 0:
                self.repeat(count, hint, carried, steps)
            done, left = (
                build.mul(build.binary("floordiv", trips, factor), factor),
                build.binary("floormod", trips, factor),
            )
            factor = factor // 4 or factor // 2

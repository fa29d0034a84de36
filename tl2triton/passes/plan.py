"""Plans a kernel for the device: warps, pipeline stages, and which accesses go through TMA."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tl2triton.ir import visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Var
from tl2triton.ir.program import Kernel, Program, Swizzle
from tl2triton.ir.stmt import Atomic, Block, Fence, For, Gemm, Stmt, Store, Sync
from tl2triton.passes.context import Context, Facts, Options
from tl2triton.passes.loops import constant_trips
from tl2triton.passes.storage import tile_shape
from tl2triton.passes.variation import Variation, sites

PLAN_STEPS = 3
"""Each step down asks less of the device: one stage fewer; two stages without TMA; the basic, unpipelined form."""

_ACCUMULATOR_REGISTERS = 168
"""Of a thread's 255 registers, how many the accumulators may fill before the rest spills."""
_RESERVED_SHARED_BYTES = 1024


@dataclass
class Plan:
    num_warps: int = 4
    num_stages: int = 1
    scratch: Collection[Buffer] = ()
    ordered: Collection[Buffer] = ()
    """Buffers whose accesses need barriers, which do not order TMA."""
    loop_options: dict[Var, dict[str, int | bool]] = field(default_factory=dict)
    product_traffic: Collection[Load] = ()
    """Global accesses that fill a product's operands or take its results."""
    through_tma: Collection[Load] = ()
    orders: Mapping[Load, tuple[int, ...]] = field(default_factory=dict)
    swizzle: Swizzle | None = None
    persistent: bool = False
    cooperative: bool = False
    programs_per_sm: int = 1
    max_registers: int | None = None


def candidates(program: Program, facts: Facts, options: Options) -> list[Options]:
    """The schedules worth measuring for a program, the planner's own first."""
    stmts = [stmt for kernel in program.kernels for stmt in visit.walk(kernel.body)]
    if any(isinstance(stmt, Gemm) for stmt in stmts):
        changes: list[dict[str, object]] = [{"num_warps": w, "num_stages": s} for w in (4, 8) for s in (2, 3, 4)]
        changes += [
            {"fuse_steps": 1},
            {"fuse_steps": 2},
            {"persistent": True},
            {"persistent": False},
            {"access": "pointers"},
        ]
    else:
        changes = [{"num_warps": warps} for warps in (1, 2, 4, 8, 16)]
    free = [change for change in changes if all(getattr(options, name) is None for name in change)]
    return [options, *(replace(options, **change) for change in free)]  # type: ignore[arg-type]


def make_plan(kernel: Kernel, context: Context, scratch: Collection[Buffer], ordered: Collection[Buffer]) -> Plan:
    return _Planner(kernel, context, scratch, ordered).plan()


def _elements(buffer: Buffer) -> int:
    return math.prod(tile_shape(buffer))


def _is_copy(value: Expr) -> bool:
    return isinstance(value, Load) and not value.buffer.on_chip


class _Planner:
    def __init__(
        self, kernel: Kernel, context: Context, scratch: Collection[Buffer], ordered: Collection[Buffer]
    ) -> None:
        self.kernel, self.context, self.scratch, self.ordered = kernel, context, scratch, ordered
        self.options, self.target = context.options, context.facts.target
        self.stmts = list(visit.walk(kernel.body))
        self.gemms = [stmt for stmt in self.stmts if isinstance(stmt, Gemm)]
        self.operands = {load.buffer for g in self.gemms for tile in (g.a, g.b) for load in tile.element.loads}
        varies = Variation(kernel)
        self.lanes: dict[tuple[Stmt, Load], int] = {}
        for stmt, _, axes in sites(kernel.body, context.scope(kernel), {kernel.thread: kernel.threads}):
            for load in (load for node in visit.expressions(stmt) for load in node.loads):
                self.lanes[stmt, load] = math.prod(padded(axes.get(axis, 1)) for axis in varies(load))

    def plan(self) -> Plan:
        cooperative = any(isinstance(stmt, Sync) for stmt in self.stmts)
        plan = Plan(self.warps(), scratch=self.scratch, ordered=self.ordered, cooperative=cooperative)
        plan.swizzle = self.kernel.swizzle
        plan.product_traffic = set(self.product_traffic())
        allowed = self.target.has_tma and self.options.step_down < 2 and not cooperative and self.options.access is None
        plan.through_tma = set(plan.product_traffic) - self.unsafe_for_tma(plan.num_warps) if allowed else set()
        plan.orders = {
            stmt.value: self.kernel.orders[stmt.target.buffer]
            for stmt in self.stmts
            if isinstance(stmt, Store) and isinstance(stmt.value, Load) and stmt.target.buffer in self.kernel.orders
        }
        for loop in self.stmts:
            if isinstance(loop, For) and (stages := self.stages(loop, plan)) > 1:
                plan.loop_options[loop.var] = {"num_stages": stages}
        plan.persistent = (
            bool(self.options.persistent) and not cooperative and not self.ordered and not self.options.step_down
        )
        if plan.persistent:
            plan.num_stages = max((int(options["num_stages"]) for options in plan.loop_options.values()), default=1)
        plan.programs_per_sm = 1 if plan.persistent else max(1, min(8, 32 // plan.num_warps))
        self.context.note("launch", self.kernel.name, f"{plan.num_warps} warps", self.warps_reason, self.kernel.loc)
        return plan

    def warps(self) -> int:
        written = max(padded(self.kernel.threads) // 32, 1)
        most = 1024 // self.target.warp_size
        if self.options.num_warps or self.options.schedule == "literal":
            self.warps_reason = "as asked"
            return self.options.num_warps or min(written, most)
        if self.gemms:
            self.warps_reason = "the fewest that keep the accumulators in registers"
            words = sum(_elements(c) * c.dtype.bits // 32 for c in {gemm.c.target.buffer for gemm in self.gemms})
            return min(max(padded(math.ceil(words / (32 * _ACCUMULATOR_REGISTERS))), 4), 16)
        if self.kernel.thread in visit.variables(self.kernel.body):
            self.warps_reason = "one lane for each thread"
            return min(written, most)
        self.warps_reason = "by the size of the largest tile"
        largest = max(self.lanes.values(), default=1)
        return min(max(min(written, largest // 32), largest // (32 * 32), 1), 16)

    def product_traffic(self) -> Iterator[Load]:
        results = {gemm.c.target.buffer for gemm in self.gemms}
        yield from (
            operand for operand in (t.element for g in self.gemms for t in (g.a, g.b)) if isinstance(operand, Load)
        )
        for stmt in self.stmts:
            if isinstance(stmt, Store | Atomic):
                sources = {load.buffer for load in stmt.value.loads}
                if stmt.target.buffer in self.operands and isinstance(stmt.value, Load) and _is_copy(stmt.value):
                    yield stmt.value
                elif sources & results and stmt.target.buffer.on_chip:
                    results.add(stmt.target.buffer)
                elif sources & results:
                    yield stmt.target

    def unsafe_for_tma(self, warps: int) -> set[Load]:
        """Triton 3.6 miscompiles a loop with descriptor loads whose product has a fixed left operand in registers."""
        computed = {s.target.buffer for s in self.stmts if isinstance(s, Store) and not _is_copy(s.value)}
        computed |= {gemm.c.target.buffer for gemm in self.gemms}
        unsafe: set[Load] = set()
        for loop in self.stmts:
            if isinstance(loop, For):
                inside, changed = list(visit.walk(loop.body)), visit.written(loop.body)
                for left in (stmt.a.element for stmt in inside if isinstance(stmt, Gemm)):
                    held = {load.buffer for load in left.loads}
                    part = isinstance(left, Op) or any(
                        self.lanes.get((g, x), 0) != _elements(x.buffer)
                        for g in inside
                        if isinstance(g, Gemm) and g.a.element is left
                        for x in left.loads
                        if x.buffer.on_chip
                    )
                    if not held & changed and (held & computed or part):
                        unsafe.update(load for stmt in inside for load in visit.loads_of(stmt))
        return unsafe

    def staged_bytes(self, body: Block) -> int:
        """The bytes that one iteration loads from global memory."""
        loads = ((stmt, load) for stmt in visit.walk(body) for load in visit.loads_of(stmt) if not load.buffer.on_chip)
        return sum(self.lanes[stmt, load] * load.dtype.bits // 8 for stmt, load in loads)

    def stages(self, loop: For, plan: Plan) -> int:
        inside = list(visit.walk(loop.body))
        has_product = any(isinstance(stmt, Gemm) for stmt in inside)
        if loop.kind != "pipelined" and not has_product:
            return 1
        stages, reason = self.fitting_stages(loop, inside, has_product)
        by_tma = any(load in plan.through_tma for stmt in inside for load in visit.loads_of(stmt))
        kind = "TMA pipeline" if by_tma else "cp.async pipeline" if self.target.has_async_copy else "pipeline"
        decision = f"{kind}, {stages} stages" if stages > 1 else "basic, not pipelined"
        self.context.note("loop", loop.var.name, decision, reason, loop.loc)
        return stages

    def fitting_stages(self, loop: For, inside: list[Stmt], has_product: bool) -> tuple[int, str]:
        staged = self.staged_bytes(loop.body)
        if any(isinstance(stmt, Fence | Sync) for stmt in inside):
            return 1, "it may write memory that it later reads"
        if not staged or any(isinstance(stmt, For) and self.staged_bytes(stmt.body) for stmt in inside):
            return 1, "it has no loads of its own to run ahead"
        literal = self.options.schedule == "literal" or not has_product
        wanted = self.options.num_stages or (loop.stages if literal else max(min(loop.stages, 4), 3))
        wanted = min(wanted, (wanted, max(wanted - 1, 2), 2, 1)[self.options.step_down], constant_trips(loop) or wanted)
        filled = {
            stmt.target.buffer
            for stmt in inside
            if isinstance(stmt, Store) and stmt.value.loads and not stmt.value.loads[-1].buffer.on_chip
        }
        in_registers = {g.a.element.loads[-1].buffer for g in self.gemms if g.a.element.loads} & visit.written(
            loop.body
        )
        resident = sum(_elements(b) * b.dtype.bits // 8 for b in self.operands - filled - in_registers if b.on_chip)
        room = (self.target.shared_bytes - _RESERVED_SHARED_BYTES - resident) // staged
        if room < wanted:
            return max(room, 1), "more stages do not fit in shared memory"
        return max(wanted, 1), "as written" if wanted == loop.stages else "chosen to hide the latency of its loads"

"""Plans a kernel for the device: warps, pipeline stages, and which accesses go through TMA."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Buffer, Expr, Load, Var
from tl2triton.ir.program import Kernel, Program, Swizzle
from tl2triton.ir.stmt import Atomic, Block, Fence, For, Gemm, Parallel, Stmt, Store, Sync, While
from tl2triton.passes.context import Context, Facts, Options
from tl2triton.passes.loops import constant_trips
from tl2triton.passes.rewriting import own_loads
from tl2triton.passes.storage import tile_shape
from tl2triton.passes.variation import Variation, sites

PLAN_STEPS = 3
"""Each step down asks less of the device: one stage fewer; two stages without TMA; the basic, unpipelined form."""

_ACCUMULATOR_REGISTERS = 192
"""Of a thread's 255 registers, how many the accumulators may fill before the rest spills."""
_RESERVED_SHARED_BYTES = 1024
_PANEL = 8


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
    never_tma: Collection[Load] = ()
    """Accesses for which even `access="descriptor"` gives way, since the result would be wrong."""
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


def make_plan(
    kernel: Kernel, context: Context, scratch: Collection[Buffer], ordered: Collection[Buffer], tma_in_loops: bool
) -> Plan:
    return _Planner(kernel, context, scratch, ordered).plan(tma_in_loops)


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

    def plan(self, tma_in_loops: bool) -> Plan:
        cooperative = any(isinstance(stmt, Sync) for stmt in self.stmts)
        plan = Plan(self.warps(), scratch=self.scratch, ordered=self.ordered, cooperative=cooperative)
        plan.swizzle = self.kernel.swizzle or self.swizzle()
        plan.product_traffic = set(self.product_traffic())
        allowed = self.target.has_tma and self.options.step_down < 2 and not cooperative and self.options.access is None
        plan.through_tma = plan.product_traffic if allowed else ()
        if not tma_in_loops:
            loops = [stmt for stmt in self.stmts if isinstance(stmt, For | While)]
            plan.never_tma = {load for stmt in visit.walk(loops) for load in own_loads(stmt)}
            plan.through_tma = set(plan.through_tma) - plan.never_tma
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
            words = sum(_elements(buffer) * buffer.dtype.bits // 32 for buffer in self.accumulators())
            words += 2 * max(self.computed_words(gemm) for gemm in self.gemms)
            return min(max(padded(math.ceil(words / (32 * _ACCUMULATOR_REGISTERS))), 4), 16)
        if self.kernel.thread in visit.variables(self.kernel.body):
            self.warps_reason = "one lane for each thread"
            return min(written, most)
        self.warps_reason = "by the size of the largest tile"
        largest = max(self.lanes.values(), default=1)
        return min(max(min(written, largest // 32), largest // (32 * 32), 1), 16)

    def accumulators(self) -> set[Buffer]:
        """The results of products, and the tiles that a loop with a product updates."""
        loops = [s for s in self.stmts if isinstance(s, For) and any(isinstance(g, Gemm) for g in visit.walk(s.body))]
        updates = (s.target for s in visit.walk(loops) if isinstance(s, Store) and s.target in s.value.loads)
        tiles = {
            target.buffer for target in updates if len(tile_shape(target.buffer) if target.buffer.on_chip else ()) > 1
        }
        return tiles | {gemm.c.target.buffer for gemm in self.gemms if gemm.c.target.buffer.on_chip}

    def computed_words(self, gemm: Gemm) -> int:
        """The registers for a left operand that is worked out from loaded tiles."""
        held = {load.buffer for load in gemm.a.element.loads}
        values = [stmt.value for stmt in self.stmts if isinstance(stmt, Store) and stmt.target.buffer in held]
        copied = all(isinstance(value, Load) for value in values) or len(self.gemms) > 1
        return 0 if copied else math.prod(gemm.a.extents) * gemm.a.element.dtype.bits // 32

    def swizzle(self) -> Swizzle | None:
        """Panels for a product whose blocks would otherwise each sweep a whole operand through L2."""
        along, across = (build.as_int(extent) or _PANEL * 4 for extent in self.kernel.grid[:2])
        waits = any(isinstance(s, While | Sync) or (isinstance(s, Atomic) and s.result) for s in self.stmts)
        free = self.options.schedule == "auto" and self.target.backend != "portable" and not waits
        return Swizzle(_PANEL) if free and len(self.gemms) == 1 and along > 2 * _PANEL and across > 2 else None

    def blocks_per_sm(self) -> float:
        """How many blocks the grid has for each multiprocessor; a size that is not known counts as large."""
        return math.prod(build.as_int(extent) or 1024 for extent in self.kernel.grid) / self.target.multiprocessors

    def product_traffic(self) -> Iterator[Load]:
        """The global accesses whose values go, through any on-chip copies, into operands or come from results."""
        yield from (tile.element for g in self.gemms for tile in (g.a, g.b) if isinstance(tile.element, Load))
        results, feeding = {gemm.c.target.buffer for gemm in self.gemms}, set(self.operands)
        for stmt in self.stmts:
            if isinstance(stmt, Store | Atomic) and any(load.buffer in results for load in stmt.value.loads):
                yield stmt.target
                results |= {stmt.target.buffer} if stmt.target.buffer.on_chip else set()
        for stmt in reversed(self.stmts):
            if isinstance(stmt, Parallel) and visit.written(stmt.body) & feeding:
                loads = [load for inner in visit.walk(stmt.body) for load in visit.loads_of(inner)]
                if not any(load.buffer in results for load in loads):
                    yield from loads
                    feeding.update(load.buffer for load in loads if load.buffer.on_chip)

    def staged_bytes(self, body: Block) -> int:
        """The bytes that one iteration loads from global memory."""
        loads = ((stmt, load) for stmt in visit.walk(body) for load in visit.loads_of(stmt) if not load.buffer.on_chip)
        return sum(self.lanes[stmt, load] * load.dtype.bits // 8 for stmt, load in loads)

    def stages(self, loop: For, plan: Plan) -> int:
        inside = list(visit.walk(loop.body))
        has_product = any(isinstance(stmt, Gemm) for stmt in inside)
        if loop.kind != "pipelined" and not has_product:
            return 1
        stages, reason = self.fitting_stages(loop, inside, has_product, plan.num_warps)
        by_tma = any(load in plan.through_tma for stmt in inside for load in visit.loads_of(stmt))
        kind = "TMA pipeline" if by_tma else "cp.async pipeline" if self.target.has_async_copy else "pipeline"
        decision = f"{kind}, {stages} stages" if stages > 1 else "basic, not pipelined"
        self.context.note("loop", loop.var.name, decision, reason, loop.loc)
        return stages

    def fitting_stages(self, loop: For, inside: list[Stmt], has_product: bool, warps: int) -> tuple[int, str]:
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
        paired = (self.target.shared_bytes // 2 - _RESERVED_SHARED_BYTES - resident) // staged
        chosen = not literal and not self.options.num_stages
        if chosen and warps <= 4 and self.blocks_per_sm() > 1 and (2 if len(self.gemms) > 1 else 3) <= paired < wanted:
            return paired, "two blocks then share a multiprocessor"
        if room < wanted:
            return max(room, 1), "more stages do not fit in shared memory"
        return max(wanted, 1), "as written" if wanted == loop.stages else "chosen to hide the latency of its loads"

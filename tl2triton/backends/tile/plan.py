"""Plans a kernel for the device: warps, pipeline stages, and which accesses go through TMA."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tl2triton.backends.emit.grid import sweeping
from tl2triton.hardware.target import RESERVED_SHARED_BYTES
from tl2triton.ir import visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Buffer, Load, Var
from tl2triton.ir.program import Kernel, Program, Swizzle
from tl2triton.ir.stmt import Atomic, Fence, For, If, Store, Sync, While
from tl2triton.passes.analysis.footprint import (
    WORDS_IN_FOUR_WARPS,
    Footprint,
    blocks_per_sm,
    has_product,
    tile_bytes,
    warps_for_tile,
)
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context, Facts, Options

PLAN_STEPS = 3
"""Each fallback asks less of the device: one stage fewer; two stages without TMA; the basic, unpipelined form."""

_BYTES_IN_HALF_THE_REGISTERS = 64 << 10
"""The accumulators that leave eight warps enough of half the register file."""
_STAGES = 3
_BYTES_IN_FLIGHT = 96 << 10


@dataclass
class Plan:
    num_warps: int = 4
    num_stages: int = 1
    scratch: Collection[Buffer] = ()
    ordered: Collection[Buffer] = ()
    """Buffers whose accesses need barriers, which do not order TMA."""
    loop_options: dict[Var, dict[str, int | bool]] = field(default_factory=dict)
    matmul_traffic: Collection[Load] = ()
    """Global accesses that fill a matmul's operands or take its results."""
    through_tma: Collection[Load] = ()
    never_tma: Collection[Load] = ()
    """Accesses for which even `access="descriptor"` gives way, since the result would be wrong."""
    orders: Mapping[Load, tuple[int, ...]] = field(default_factory=dict)
    swizzle: Swizzle | None = None
    persistent: bool = False
    cooperative: bool = False
    programs_per_sm: int = 1
    max_registers: int | None = None
    stage_bytes: tuple[int, int] = (0, 0)


def candidates(program: Program, facts: Facts, options: Options) -> list[Options]:
    """The schedules worth measuring for a program, the planner's own first."""
    changes: list[dict[str, Any]] = [{"num_warps": warps} for warps in (1, 2, 4, 8, 16)]
    if any(has_product(kernel.body) for kernel in program.kernels):
        changes = [{"num_warps": warps, "num_stages": stages} for warps in (4, 8) for stages in (2, 3, 4)]
        changes += [{name: factor} for name in ("fuse_steps", "merge_blocks") for factor in (1, 2, 4)]
        changes += [{name: wanted} for name in ("persistent", "overlap") for wanted in (True, False)]
        changes.append({"access": "pointers"})
    free = [change for change in changes if all(getattr(options, name) is None for name in change)]
    return [options, *(replace(options, **change) for change in free)]


def make_plan(
    kernel: Kernel, context: Context, scratch: Collection[Buffer], ordered: Collection[Buffer], tma_in_loops: bool
) -> Plan:
    planner = _Planner(kernel, context, Plan(scratch=scratch, ordered=ordered))
    planner.choose_warps()
    planner.choose_accesses(tma_in_loops)
    planner.choose_order()
    planner.choose_stages()
    return planner.plan


class _Planner:
    def __init__(self, kernel: Kernel, context: Context, plan: Plan) -> None:
        self.kernel, self.context, self.plan = kernel, context, plan
        self.options, self.target = context.options, context.facts.target
        self.device = context.planned_for
        self.use = Footprint(kernel, context)
        self.stmts, self.gemms = self.use.stmts, self.use.gemms
        self.free = self.options.schedule == "auto"
        plan.cooperative = any(isinstance(stmt, Sync) for stmt in self.stmts)

    def choose_warps(self) -> None:
        written = max(padded(self.kernel.threads) // self.target.warp_size, 1)
        if self.options.num_warps or not self.free:
            warps, reason = self.options.num_warps or written, "as asked"
        elif self.gemms:
            # Eight warps can already use every register of a multiprocessor.
            warps = 4 if self.use.register_words() <= WORDS_IN_FOUR_WARPS else 8
            reason = "the fewest that keep the accumulators in registers"
        elif self.kernel.thread in visit.variables(self.kernel.body):
            warps, reason = written, "one lane for each thread"
        else:
            warps = warps_for_tile(max(self.use.lanes.values(), default=1), self.kernel.threads, self.target.warp_size)
            reason = "by the size of the largest tile"
        self.plan.num_warps = warps = min(warps, 1024 // self.target.warp_size)
        self.context.note("launch", self.kernel.name, f"{warps} warps", reason, self.kernel.loc)

    def choose_accesses(self, tma_in_loops: bool) -> None:
        plan = self.plan
        plan.matmul_traffic = set(self.use.product_traffic())
        if not tma_in_loops:
            loops = [stmt for stmt in self.stmts if isinstance(stmt, For | While)]
            plan.never_tma = {load for stmt in visit.walk(loops) for load in own_loads(stmt)}
        if self.target.has_tma and self.options.step_down < 2 and not plan.cooperative and not self.options.access:
            # Triton gives an accumulator that TMA stores unconverted its own shared memory, beside the stages.
            widest = max((gemm.c.element.dtype.bits for gemm in self.gemms), default=0)
            unconverted = [target for target in self.use.final_stores() if target.dtype.bits >= widest]
            plan.through_tma = set(plan.matmul_traffic).difference(plan.never_tma, unconverted)
        orders = self.kernel.orders
        copies = (stmt for stmt in self.stmts if isinstance(stmt, Store) and stmt.target.buffer in orders)
        plan.orders = {stmt.value: orders[stmt.target.buffer] for stmt in copies if isinstance(stmt.value, Load)}

    def choose_order(self) -> None:
        """Which blocks run together, and whether a program runs more than one."""
        plan = self.plan
        waits = any(isinstance(s, While | Sync) or (isinstance(s, Atomic) and s.result) for s in self.stmts)
        one_matmul = self.free and len(self.gemms) == 1 and not waits and self.device.backend != "portable"
        plan.swizzle = self.kernel.swizzle or (sweeping(self.kernel) if one_matmul else None)
        wanted = self.options.persistent
        if wanted is None:
            wanted = one_matmul and self.target.has_wgmma and self._gains_by_persisting()
        # Triton cannot flatten a chain of matmuls into the loop over blocks.
        can_flatten = len(self.gemms) <= 1 and not plan.cooperative and not plan.ordered
        plan.persistent = wanted and can_flatten and not self.options.step_down
        plan.programs_per_sm = 1 if plan.persistent else max(1, min(8, 32 // plan.num_warps))

    def _gains_by_persisting(self) -> bool:
        """Whether a block has a multiprocessor to itself, and is a plain loop of TMA loads and one TMA store."""
        loops = [stmt for stmt in self.stmts if isinstance(stmt, For)]
        if len(loops) != 1 or loops[0] not in self.kernel.body or (constant_trips(loops[0]) or 0) < _STAGES:
            return False
        stores = [stmt for stmt in visit.walk(loops) if isinstance(stmt, Store)]
        moved = [x for _, x in self.use.lanes if not x.buffer.on_chip]
        by_tma = all(x in self.plan.through_tma and not x.loads[:-1] for x in moved)
        plain = by_tma and all(isinstance(s.value, Load) and len(s.value.indices) <= 3 for s in stores)
        needed = _STAGES * self.use.staged_bytes(loops[0].body) + sum(self.use.final_stores().values())
        fits = needed <= self.target.shared_bytes - RESERVED_SHARED_BYTES
        return plain and fits and self.plan.num_warps == 8 and blocks_per_sm(self.kernel, self.context) > 1

    def choose_stages(self) -> None:
        for loop in self.stmts:
            if isinstance(loop, For) and (loop.kind == "pipelined" or loop in self.use.product_loops):
                stages, reason = self._stages(loop)
                loads = (load for stmt in visit.walk(loop.body) for load in visit.loads_of(stmt))
                by_tma = any(load in self.plan.through_tma for load in loads)
                kind = "TMA pipeline" if by_tma else "cp.async pipeline" if self.target.has_async_copy else "pipeline"
                decision = f"{kind}, {stages} stages" if stages > 1 else "basic, not pipelined"
                self.context.note("loop", loop.var.name, decision, reason, loop.loc)
                if stages > 1:
                    self.plan.loop_options[loop.var] = {"num_stages": stages}
                    self.plan.num_stages = max(self.plan.num_stages, stages if self.plan.persistent else 1)

    def _stages(self, loop: For) -> tuple[int, str]:
        inside, staged = list(visit.walk(loop.body)), self.use.staged_bytes(loop.body)
        if any(isinstance(stmt, Fence | Sync) for stmt in inside):
            return 1, "it may write memory that it later reads"
        if not staged or any(isinstance(stmt, For) and self.use.staged_bytes(stmt.body) for stmt in inside):
            return 1, "it has no loads of its own to run ahead"
        unconditional = tuple(stmt for stmt in loop.body if not isinstance(stmt, If))
        if loop in self.use.product_loops and self.use.staged_bytes(unconditional) * 8 < staged:
            return 1, "its loads stand in a branch, where Triton does not run them ahead"
        taken = RESERVED_SHARED_BYTES + self.use.resident_bytes(loop)
        taken += sum(self.use.final_stores().values()) if self.plan.persistent else 0
        room, paired = ((self.device.shared_bytes // share - taken) // staged for share in (1, 2))
        small = (
            self.plan.num_warps <= 4 or sum(map(tile_bytes, self.use.accumulators())) <= _BYTES_IN_HALF_THE_REGISTERS
        )
        shares = small and blocks_per_sm(self.kernel, self.context) > 1
        if self.options.num_stages or not self.free or loop not in self.use.product_loops:
            wanted, reason = self.options.num_stages or loop.stages, "as written"
        elif shares and paired >= (2 if self.use.waits() else _STAGES):
            wanted, reason = min(paired, max(min(loop.stages, 4), _STAGES)), "two blocks then share a multiprocessor"
        else:
            wanted = min(max(_BYTES_IN_FLIGHT // staged, _STAGES + 1), 2 * _STAGES) if self.device.has_tma else _STAGES
            reason = "enough to hide the latency of its loads"
        if room < wanted:
            wanted, reason = room, "more stages do not fit in shared memory"
        wanted = min(wanted, (wanted, max(wanted - 1, 2), 2, 1)[self.options.step_down], constant_trips(loop) or wanted)
        if wanted > 1:
            self.plan.stage_bytes = max(self.plan.stage_bytes[0], staged), max(self.plan.stage_bytes[1], taken)
        return max(wanted, 1), "a faster plan did not fit" if self.options.step_down else reason

"""The Gluon back end: its passes on tile IR in order, and then the steps to lowered IR."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper

from tl2triton.backends.gluon.accumulation import gather_over_loops
from tl2triton.backends.gluon.barriers import insert_barriers
from tl2triton.backends.gluon.bulk import use_tma
from tl2triton.backends.gluon.externs import compile_externs
from tl2triton.backends.gluon.fills import isolate_fills
from tl2triton.backends.gluon.fragments import assign_layouts
from tl2triton.backends.gluon.groups import choose_groups, reshape_products
from tl2triton.backends.gluon.launch import assemble
from tl2triton.backends.gluon.masked import drop_bounds_tests
from tl2triton.backends.gluon.mbarriers import has_mbarriers, track_copies
from tl2triton.backends.gluon.normalize import (
    check_expressible,
    cut_strips,
    keep_copies,
    name_clears,
    name_scalars,
    shape_loops,
)
from tl2triton.backends.gluon.overlap import follow_pipelines, overlap_products
from tl2triton.backends.gluon.ownership import settle_owners, update_once
from tl2triton.backends.gluon.prefetch import fetch_in_roles, prefetch_loads
from tl2triton.backends.gluon.products import plan_products
from tl2triton.backends.gluon.promotion import stage_in_registers
from tl2triton.backends.gluon.reductions import split_reductions
from tl2triton.backends.gluon.refusal import Crowded, Inexpressible
from tl2triton.backends.gluon.registers import divide_registers, fit_grid
from tl2triton.backends.gluon.roles import (
    as_written,
    must_run_as_written,
    must_take_turns,
    plain_barriers,
    side_by_side,
)
from tl2triton.backends.gluon.scalars_ahead import load_scalars_ahead, prefetch_scalars
from tl2triton.backends.gluon.scans import expand_scans
from tl2triton.backends.gluon.schedule import schedule_blocks
from tl2triton.backends.gluon.shared import place_shared
from tl2triton.backends.gluon.short_blocks import merge_short_blocks
from tl2triton.backends.gluon.specialize import may_specialize, specialize
from tl2triton.backends.gluon.staging import stage_results
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.backends.gluon.threads import add_threads
from tl2triton.backends.gluon.transposition import transpose_products
from tl2triton.backends.gluon.unrolling import place_locals
from tl2triton.backends.gluon.waits import defer_waits, unroll_running
from tl2triton.errors import located
from tl2triton.ir.program import Kernel
from tl2triton.lir.nodes import LoweredKernel
from tl2triton.lir.printer import show
from tl2triton.lir.verify import verify
from tl2triton.passes.canonicalize.fma import fuse_multiply_adds
from tl2triton.passes.canonicalize.loops import bound_parallel_loops
from tl2triton.passes.canonicalize.prints import lay_out_prints
from tl2triton.passes.canonicalize.reductions import find_reductions
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.canonicalize.subnormals import flush_subnormals
from tl2triton.passes.canonicalize.views import resolve_views
from tl2triton.passes.context import Context, Pass
from tl2triton.passes.legalize import LEGALIZE
from tl2triton.passes.optimize.strength import share_reciprocals
from tl2triton.passes.run import Runner
from tl2triton.passes.serialize.guards import lift_guards
from tl2triton.passes.serialize.sequence import sequence_roles, switch_unproved
from tl2triton.passes.serialize.transactions import arrive_after_copies
from tl2triton.passes.strip_schedule import strip_schedule

Passes = tuple[Pass | Callable[[Kernel, Context, Plan], Kernel], ...]

SERIALIZE: Passes = (arrive_after_copies, strip_schedule)
"""For roles that run one after another."""
CONCURRENT: Passes = (arrive_after_copies, side_by_side, track_copies)

AS_WRITTEN: Passes = (arrive_after_copies, as_written, track_copies)
# fmt: off
PREPARE: Passes = (keep_copies, *LEGALIZE, bound_parallel_loops, name_clears, name_scalars, simplify)
# Leave parallel loops of constant extents, products, and per-thread code.
NORMALIZE: Passes = (settle_owners, find_reductions, shape_loops, update_once, simplify)
ARITHMETIC: Passes = (share_reciprocals, fuse_multiply_adds, flush_subnormals)
TOGETHER: Passes = (
    add_threads, unroll_running, *NORMALIZE, merge_short_blocks, gather_over_loops, transpose_products, *ARITHMETIC,
    prefetch_loads, prefetch_scalars, stage_in_registers, fetch_in_roles, use_tma,
)
"""For threads that load their own tiles."""
SPECIALIZE: Passes = (
    follow_pipelines, *NORMALIZE, reshape_products, transpose_products, choose_groups, *ARITHMETIC, drop_bounds_tests,
    isolate_fills, stage_results, overlap_products, use_tma, schedule_blocks, load_scalars_ahead, specialize,
)
"""For threads that a producer serves."""
SPLIT: Passes = (cut_strips, simplify, expand_scans, split_reductions)
PLACE: Passes = (
    # Decide which thread has what, and where. From here on the IR holds the statements of `stmts.py`.
    plan_products, assign_layouts, place_locals, place_shared, insert_barriers, defer_waits, fit_grid, divide_registers,
)
# fmt: on
PRODUCER: Passes = (cut_strips, assign_layouts)


def lower_kernel(kernel: Kernel, context: Context, frugal: bool = False) -> LoweredKernel:
    """Raises `Inexpressible` where the back end has no form for the kernel. A `frugal` plan asks less of the device."""
    bold = Plan()
    if must_run_as_written(kernel, context):
        return _lower(kernel, context, Plan(frugal, is_as_written=True))
    if context.facts.target.has_wgmma and not frugal:
        notes, has_roles = list(context.notes), has_mbarriers(kernel)
        try:
            if has_roles or may_specialize(kernel, context):
                return _lower(kernel, context, bold, concurrent=has_roles, specialized=not has_roles)
        except Inexpressible as refusal:
            context.notes[:] = notes
            decision = ("roles", "do not run side by side") if has_roles else (kernel.name, "has no producer warp")
            context.note("loop", *decision, refusal.message, refusal.loc)
    return _lower(kernel, context, Plan(frugal, is_unproved=bold.is_unproved))


def lower_specialized(kernel: Kernel, context: Context) -> LoweredKernel:
    """With a producer. Without only if registers are too few for one, since whole tiles would then spill."""
    notes = list(context.notes)
    try:
        return _lower(kernel, context, Plan(), specialized=True)
    except Crowded as refusal:
        context.notes[:] = notes
        context.note("loop", kernel.name, "has no producer warp", refusal.message, refusal.loc)
        return _lower(kernel, context, Plan())


def _lower(
    kernel: Kernel, context: Context, plan: Plan, concurrent: bool = False, specialized: bool = False
) -> LoweredKernel:
    def run(runner: Runner, kernel: Kernel, passes: Passes) -> Kernel:
        def bound(step: Callable[..., Kernel]) -> Pass:
            return (
                update_wrapper(partial(step, plan=plan), step) if "plan" in inspect.signature(step).parameters else step
            )

        return runner.run(kernel, map(bound, passes))

    with located(kernel.loc):
        runner = Runner(kernel, context)
        kernel = run(runner, kernel, (check_expressible, lay_out_prints, compile_externs, plain_barriers))
        if plan.is_as_written:
            kernel = run(runner, kernel, AS_WRITTEN)
        elif concurrent:
            kernel = run(runner, kernel, CONCURRENT)
        elif must_take_turns(kernel, context, plan.frugal):
            in_turn = switch_unproved if plan.is_unproved else sequence_roles
            kernel = run(runner, kernel, (*SERIALIZE, in_turn, *LEGALIZE, lift_guards))
            runner.allow(strip_schedule)
        kernel = run(runner, kernel, (*PREPARE, *(SPECIALIZE if specialized else TOGETHER), *SPLIT))
        runner.allow(resolve_views)
        kernel = run(runner, kernel, PLACE)
        if plan.producer:
            plan.producer = run(Runner(plan.producer, context), plan.producer, PRODUCER)
        lowered = runner.run_lowered(assemble(kernel, context, plan), (), show, verify)
    for race in plan.races:
        race.warn(context)
    return lowered
